"""Runs a fusion on real tensors."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from talweg.layout import Shape
from talweg.ops import host
from talweg.ops.torch import accumulate_gram, xp
from talweg.torch._kernels.fusion import Call, Fusion
from talweg.torch._kernels.kernel import Backend, Grid, How, Operand, pack

_VIEWS = ("input", "transpose")  # their results may be overwritten before they are copied

Values = dict[int, Any]
Commit = Callable[[], object]
"""Writes what has been computed. It allocates nothing, and has no way to fail."""


class Program:
    """A fusion with its kernels compiled. It serves stacks of any length."""

    def __init__(self, fusion: Fusion, backend: Backend, device: torch.device) -> None:
        self._fusion, nodes = fusion, fusion.nodes
        calls = [step for step in (*fusion.steps, fusion.last) if isinstance(step, Call)]
        self._launchers = {id(call): backend.build(call.kernel, device) for call in calls}
        self._inputs = {nodes[index].static[0]: index for index in fusion.inputs}
        self._functions = {
            step: _function(nodes[step].op, nodes[step].shape is None)
            for step in fusion.steps
            if isinstance(step, int)
        }
        self._finished = self._last_uses()

    def stage(
        self, grid: Grid, arrays: Mapping[Hashable, Any], number: Callable[[Any], Any]
    ) -> Commit:
        """Do all the work that writes to no input, and return the rest.

        An input's key is looked up in `arrays`, or else given to `number`.
        """
        fusion, nodes = self._fusion, self._fusion.nodes
        given = {
            i: arrays[key] if key in arrays else number(key) for key, i in self._inputs.items()
        }
        values = dict(given)  # here a scattered input gives way to its stack, once one is made
        with xp.full_precision() if fusion.trace.needs_full_precision else nullcontext():
            self._compute(grid, given, values)
        products = [[values[arg] for arg in nodes[new].args] for new in fusion.in_place]
        copies = [
            (values[old], values[new].clone() if nodes[new].op in _VIEWS else values[new])
            for old, new in fusion.copies.items()
        ]
        launch, operands = self._bind(fusion.last, grid, given, values)

        def commit(_keep_alive: object = operands) -> None:
            for arguments in products:
                accumulate_gram(*arguments)
            launch()
            for old, new in copies:
                old.copy_(new)

        return commit

    def _compute(self, grid: Grid, given: Values, values: Values) -> None:
        for step, finished in zip(self._fusion.steps, self._finished, strict=True):
            if isinstance(step, Call):
                self._make(step, grid, given, values)
            else:
                _, args, static = self._fusion.nodes[step][:3]
                values[step] = self._functions[step](*map(values.__getitem__, args), *static)
            for index in finished:
                del values[index]

    def _make(self, call: Call, grid: Grid, given: Values, values: Values) -> None:
        made = {i: _output(grid, how, self._fusion.dtype(i)) for i, how in call.makes.items()}
        launch, _operands = self._bind(call, grid, given, values | made)
        launch()
        for index, how in call.makes.items():
            whole = how in ("store", "rows") or made[index].shape[-2] == 1
            values[index] = made[index] if whole else made[index].sum(-2, keepdim=True)

    def _bind(
        self, call: Call, grid: Grid, given: Values, values: Values
    ) -> tuple[Callable[[], object], list[Any]]:
        """The launch, and the operands, which must outlive it."""
        operands = [
            given[index] if operand.kind == "scattered" else _conform(values[index], operand, grid)
            for index, operand in zip(call.operands, call.kernel.operands, strict=True)
        ]
        block = pack(grid, [values[index] for index in call.numbers], operands)
        return self._launchers[id(call)](grid, block), operands

    def _last_uses(self) -> list[list[int]]:
        """For each step, the temporaries that can be freed after it."""
        fusion, nodes = self._fusion, self._fusion.nodes
        last = {
            index: position
            for position, step in enumerate(fusion.steps)
            for index in (step.operands if isinstance(step, Call) else nodes[step].args)
            if nodes[index].shape and nodes[index].op != "input"
        }
        kept = {*fusion.last.operands, *fusion.copies.values()}
        kept.update(arg for new in fusion.in_place for arg in nodes[new].args)
        finished: list[list[int]] = [[] for _ in fusion.steps]
        for index in last.keys() - kept:
            finished[last[index]].append(index)
        return finished


def _function(op: str, on_host: bool) -> Callable[..., Any]:
    special: dict[str, Callable[..., Any]] = {
        "constant": float,
        "eye": lambda like, n: xp.eye(n, like),
        "invert": operator.not_ if on_host else operator.invert,
    }
    return special.get(op) or getattr(operator, op, None) or getattr(host if on_host else xp, op)


def _output(grid: Grid, how: How, dtype: str) -> torch.Tensor:
    *items, rows, columns = grid.shape
    tiles = len(grid.tiles) // math.prod(items)
    shapes = {"store": (rows, columns), "rows": (rows, 1), "columns": (tiles, columns)}
    create = torch.zeros if how == "columns" else torch.empty
    shape = (*items, *shapes.get(how, (tiles, 1)))
    return create(shape, dtype=getattr(torch, dtype), device=grid.device)


def _conform(value: Any, operand: Operand, grid: Grid) -> Any:
    """A tensor with exactly the type and the elements that the kernel will address."""
    if operand.kind == "sums":
        return value
    dtype = getattr(torch, operand.dtype)
    shape: Shape = ()
    if operand.kind != "uniform":
        *items, rows, columns = grid.shape
        rows = rows if operand.kind in ("stack", "row") else 1
        shape = (*items, rows, columns if operand.kind in ("stack", "column") else 1)
    if value.shape != shape or value.dtype != dtype or value.device != grid.device:
        value = value.to(grid.device, dtype).expand(shape)
    return value.contiguous()
