"""Runs a fusion on real tensors."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from talweg.layout import Shape
from talweg.ops import host
from talweg.ops.torch import accumulate_gram, xp
from talweg.torch._kernels import cpu
from talweg.torch._kernels.fusion import Call, Fusion
from talweg.torch._kernels.kernel import Backend, Grid, How, Operand
from talweg.torch._kernels.small_blocks import SmallBlocks
from talweg.torch._kernels.tables import LaunchTable, Words

_VIEWS = ("input", "transpose")  # their results may be overwritten before they are copied

Values = dict[int, Any]

Report = Callable[[np.ndarray, torch.Tensor], object]
"""Takes the tensor of each tile, and a row of sums by tile for each node that is measured."""


class Staged(NamedTuple):
    """A part of an update that is computed, and that `commit` writes."""

    commit: Callable[[], object]
    held_bytes: int = 0


class Prepared(NamedTuple):
    """What the host knows of a run before any launch: the numbers, and each call's table."""

    numbers: Values
    tables: dict[int, LaunchTable]


class Program:
    """A fusion with its kernels compiled. It serves stacks of any length."""

    def __init__(self, fusion: Fusion, backend: Backend, device: torch.device) -> None:
        self._fusion, self._device, nodes = fusion, device, fusion.nodes
        self._small = SmallBlocks.of(fusion) if backend is cpu else None
        before = [] if self._small else [step for step in fusion.steps if isinstance(step, Call)]
        calls = [*before, fusion.last]
        self._launchers = {id(call): backend.build(call.kernel, device) for call in calls}
        self._calls: list[Call | SmallBlocks] = [*calls, self._small] if self._small else [*calls]
        keys = {index: nodes[index].static[0] for index in fusion.inputs}
        self._numbers = {i: key for i, key in keys.items() if not nodes[i].shape}
        self._arrays = {i: key for i, key in keys.items() if nodes[i].shape}
        plain = [step for step in fusion.steps if isinstance(step, int)]
        self._functions = {i: _function(nodes[i].op, nodes[i].shape is None) for i in plain}
        self._on_host = [index for index in plain if nodes[index].shape is None]
        self._steps = [step for step in fusion.steps if step not in self._on_host]
        self._finished = self._last_uses()

    def prepare(
        self, count: int, addresses: Mapping[Hashable, Words], number: Callable[[Any], Any]
    ) -> Prepared:
        """Compute the numbers and build the launch tables for `count` tensors.

        `addresses` has those of the scattered inputs, and `number` gives each input number by its
        key.
        """
        values = {index: number(key) for index, key in self._numbers.items()}
        for index in self._on_host:
            _, args, static = self._fusion.nodes[index][:3]
            values[index] = self._functions[index](*map(values.__getitem__, args), *static)
        tables = {
            id(call): LaunchTable(
                count,
                [addresses[self._arrays[index]] for index in call.scattered],
                [values[index] for index in call.numbers],
                self._device,
            )
            for call in self._calls
        }
        return Prepared(values, tables)

    def stage(
        self,
        prepared: Prepared,
        grid: Grid,
        arrays: Mapping[str, Any],
        report: Report | None,
    ) -> Staged:
        """Do all the work that writes to no input. `arrays` has the inputs that are in no table.

        The commit calls `report` with the sums of what is measured, if anything is.
        """
        fusion, nodes = self._fusion, self._fusion.nodes
        given = {index: arrays[key] for index, key in self._arrays.items() if key in arrays}
        values = prepared.numbers | given  # a weight gives way to its stack here, once one is made
        if self._small:
            values |= self._small.compute(prepared.tables[id(self._small)], grid, given)
        elif self._steps:
            with xp.full_precision() if fusion.trace.needs_full_precision else nullcontext():
                self._compute(prepared, grid, given, values)
        products = [self._arguments(new, grid, values) for new in fusion.in_place]
        copies = [
            (values[old], values[new].clone() if nodes[new].op in _VIEWS else values[new])
            for old, new in fusion.copies.items()
        ]
        if report:
            shape, dtype = (
                (len(fusion.measured), len(grid.tiles)),
                getattr(torch, fusion.trace.work),
            )
            sums = torch.empty(shape, dtype=dtype, device=self._device)
            given |= {~place: row for place, row in enumerate(sums)}
        operands = _operands(fusion.last, grid, given, given | values)

        def commit() -> None:
            for arguments in products:
                accumulate_gram(*arguments)
            self._launch(fusion.last, prepared, grid, operands)
            for old, new in copies:
                old.copy_(new)
            if report:
                report(grid.tiles[:, 0], sums)

        made = (x for i, x in values.items() if x is not given.get(i) and nodes[i].shape)
        return Staged(commit, sum(x.nbytes for x in made))

    def _compute(self, prepared: Prepared, grid: Grid, given: Values, values: Values) -> None:
        for step, finished in zip(self._steps, self._finished, strict=True):
            if isinstance(step, Call):
                self._make(step, prepared, grid, given, values)
            else:
                arguments = self._arguments(step, grid, values)
                values[step] = self._functions[step](*arguments, *self._fusion.nodes[step].static)
            for index in finished:
                del values[index]

    def _arguments(self, index: int, grid: Grid, values: Values) -> list[Any]:
        found = (values[arg] for arg in self._fusion.nodes[index].args)
        work = self._fusion.trace.work
        return [grid.stack.spread(x, work) if type(x) is np.ndarray else x for x in found]

    def _make(
        self, call: Call, prepared: Prepared, grid: Grid, given: Values, values: Values
    ) -> None:
        made = {i: _output(grid, how, self._fusion.dtype(i)) for i, how in call.makes.items()}
        self._launch(call, prepared, grid, _operands(call, grid, given, values | made))
        for index, how in call.makes.items():
            whole = how in ("store", "rows") or made[index].shape[-2] == 1
            values[index] = made[index] if whole else made[index].sum(-2, keepdim=True)

    def _launch(self, call: Call, prepared: Prepared, grid: Grid, operands: list[Any]) -> None:
        addresses = [x.data_ptr() for x in operands]
        self._launchers[id(call)](grid, prepared.tables[id(call)].address, addresses)

    def _last_uses(self) -> list[list[int]]:
        """For each step, the temporaries that can be freed after it."""
        fusion, nodes = self._fusion, self._fusion.nodes
        last = {
            index: position
            for position, step in enumerate(self._steps)
            for index in (step.operands if isinstance(step, Call) else nodes[step].args)
            if nodes[index].shape and nodes[index].op != "input"
        }
        kept = {*fusion.last.operands, *fusion.copies.values()}
        kept.update(arg for new in fusion.in_place for arg in nodes[new].args)
        finished: list[list[int]] = [[] for _ in self._steps]
        for index in last.keys() - kept:
            finished[last[index]].append(index)
        return finished


def _function(op: str, on_host: bool) -> Callable[..., Any]:
    special: dict[str, Callable[..., Any]] = {
        "constant": float,
        "eye": lambda like, n: xp.eye(n, like),
        "invert": np.logical_not if on_host else operator.invert,
    }
    return special.get(op) or getattr(operator, op, None) or getattr(host if on_host else xp, op)


def _operands(call: Call, grid: Grid, given: Values, values: Values) -> list[Any]:
    """The tensors whose addresses a launch is given directly."""
    return [
        given[index] if operand.kind == "gathered" else _conform(values[index], operand, grid)
        for index, operand in zip(call.operands, call.kernel.operands, strict=True)
        if operand.kind != "scattered"
    ]


def _output(grid: Grid, how: How, dtype: str) -> torch.Tensor:
    *items, rows, columns = grid.stack.shape
    tiles = len(grid.tiles) // math.prod(items)
    shapes = {"store": (rows, columns), "rows": (rows, 1), "columns": (tiles, columns)}
    create = torch.zeros if how == "columns" else torch.empty
    shape = (*items, *shapes.get(how, (tiles, 1)))
    return create(shape, dtype=getattr(torch, dtype), device=grid.stack.device)


def _conform(value: Any, operand: Operand, grid: Grid) -> Any:
    """A tensor with exactly the type and the elements that the kernel will address."""
    if operand.kind == "sums":
        return value
    dtype = getattr(torch, operand.dtype)
    shape: Shape = ()
    if operand.kind != "uniform":
        *items, rows, columns = grid.stack.shape
        rows = rows if operand.kind in ("stack", "row") else 1
        shape = (*items, rows, columns if operand.kind in ("stack", "column") else 1)
    if value.shape != shape or value.dtype != dtype or value.device != grid.stack.device:
        value = value.to(grid.stack.device, dtype).expand(shape)
    return value.contiguous()
