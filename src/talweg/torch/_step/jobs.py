"""Jobs: parameters that take the same update, and are therefore updated together."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from talweg.engine import narrow
from talweg.engine.routing import Route
from talweg.engine.state import AVERAGE
from talweg.ops import Ops, strips
from talweg.ops.torch import xp
from talweg.recipe.needs import Needs
from talweg.rules.base import State
from talweg.torch import _kernels
from talweg.torch._kernels.kernel import Grid, Kind, Operand, Stack
from talweg.torch._kernels.program import Prepared, Program, Report, Staged
from talweg.torch._kernels.tables import LaunchTable, Words
from talweg.torch._kernels.trace import Unfusable
from talweg.torch._step import refresh
from talweg.torch._step.blocks import Blocks, gather, scatter
from talweg.torch._step.inputs import Inputs, StepInputs
from talweg.torch._step.narrow import pieces
from talweg.torch._step.sums import Sums
from talweg.torch._step.tensors import TensorList, Weights
from talweg.torch._step.update import compile_update, summands, update, with_known_totals

ON_META = "it is on the meta device"
"""Why a parameter without values is not fused. Its path depends on the device that it will get."""

_WRITTEN = ("param", "carry", AVERAGE)


class Likeness(NamedTuple):
    """What the members of a job share.

    `types` has the type of each of their weights, and `work` is that of the arithmetic. `obstacle`
    says why they are not fused, if they are not. Their blocks are `gathered` into a copy if the
    kernels cannot reach them where they are. `codes` has those of the narrow slots and carry.
    """

    structure: Hashable
    types: tuple[tuple[str, str], ...]
    work: str
    device: torch.device
    obstacle: str | None
    gathered: bool
    codes: tuple[tuple[str, narrow.Code], ...]
    needs: Needs


class Task(NamedTuple):
    """A job in one step, compiled and with its `tables` made.

    `run` computes it part by part, and adds the failures of any refresh to the list that it takes.
    `eager` is the reason why it has no program, if it has none.
    """

    job: "Job"
    run: Callable[[list[Tensor]], Iterable[Staged]]
    tables: Iterable[LaunchTable] = ()
    eager: str | None = None

    @property
    def path(self) -> str:
        if self.eager == ON_META:
            return f"none: {ON_META}"
        if self.eager:
            return f"eager: {self.eager}"
        return f"fused: {_kernels.backend_for(self.job.like.device).NAME}"


@dataclass
class Job:
    """Parameters, or blocks of them, that one kernel can update together.

    `indices` and `routes` have the entry and the route of each member.
    """

    like: Likeness
    programs: dict[Hashable, Program | str]
    indices: list[int]
    routes: list[Route]

    def tasks(self, weights: Weights, step: StepInputs, sums: Sums | None = None) -> Iterator[Task]:
        """Yield this job's work for one step, which is usually a single task.

        Only a kernel can take numbers that differ between members, so without one the job is cut
        into runs of members that agree. With `sums`, a task adds to those and updates nothing.
        """
        inputs = step.of(self.indices, self._routes, self.like.device)
        if inputs and self.codes:
            inputs = inputs._replace(seed=self._seeds(step.counts))
        if inputs and (sums or step.totals):
            calls = zip(self.like.needs.totals, step.totals, strict=False)
            totals = tuple(tuple(table[:width, self.indices]) for width, table in calls)
            inputs = inputs._replace(totals=totals, sums=sums)
        task = inputs and self._prepare(weights, inputs)
        if inputs and task and not (task.eager and inputs.varies):
            yield task
            return
        start = 0
        for _, run in itertools.groupby(
            zip(self.routes, map(step.counts.__getitem__, self.indices), strict=True)
        ):
            stop = start + len(list(run))
            yield from self._part(slice(start, stop)).tasks(weights, step, sums)
            start = stop

    @cached_property
    def types(self) -> dict[str, str]:
        return dict(self.like.types)

    @cached_property
    def codes(self) -> narrow.Codes:
        return dict(self.like.codes)

    def _seeds(self, counts: list[int]) -> np.ndarray:
        """Each member's rounding seed, less what the kernel will add for its first index."""
        own = np.array([counts[index] for index in self.indices], np.int64)
        seeds = narrow.seeds(own, np.array(self.indices, np.int64))
        return strips.wrapped(seeds - self._first_indices * strips.BY_INDEX)

    @cached_property
    def _first_indices(self) -> Any:
        """The index that a kernel gives each member's first element."""
        return 0

    def _operand(self, kind: Kind, key: str, x: Tensor) -> Operand:
        return Operand(kind, xp.dtype(x), by_strip=narrow.is_scales(key))

    @cached_property
    def _routes(self) -> list[Route]:
        return self.routes if len(set(self.routes)) > 1 else self.routes[:1]

    @cached_property
    def _distinct(self) -> bool:
        """Whether no entry comes twice. A matrix that is split may have several stacks here."""
        return len(set(self.indices)) == len(self.indices)

    def _program(self, inputs: Inputs) -> Program | str:
        """The program, or the reason why there is none."""
        if self.like.obstacle:
            return self.like.obstacle
        if (form := inputs.form()) not in self.programs:
            try:
                self.programs[form] = self._compile(inputs)
            except Unfusable as reason:
                self.programs[form] = str(reason)
        return self.programs[form]

    def _addresses(self, weights: Weights) -> dict[Hashable, Words]:
        return {key: weights[key].addresses_of(self.indices, self._distinct) for key in self.types}

    def _report(self, inputs: Inputs) -> Report | None:
        collector = inputs.sums or inputs.measurements
        return partial(collector.add_tiles, self.indices) if collector else None

    def _update(self, xp: Ops, inputs: Inputs, arrays: State) -> State:
        """Compute the update in eager operations.

        A result that is one of the old arrays is cloned, since writing the others could change it.
        """
        new = update(xp, inputs, arrays, self.like.work, self.types["param"], self.codes)
        aliases = {id(x) for x in arrays.values()}
        return {key: x.clone() if id(x) in aliases else x for key, x in new.items()}

    def _prepare(self, weights: Weights, inputs: Inputs) -> Task:
        raise NotImplementedError

    def _compile(self, inputs: Inputs) -> Program:
        raise NotImplementedError

    def _part(self, members: slice) -> Self:
        return replace(self, indices=self.indices[members], routes=self.routes[members])


@dataclass
class ElementwiseJob(Job):
    """Tensors of any shapes and `sizes`, each with its own `slots`, under one kernel."""

    sizes: list[int]
    slots: dict[str, list[Tensor]]

    def _prepare(self, weights: Weights, inputs: Inputs) -> Task:
        program = self._program(inputs)
        if isinstance(program, str):
            return Task(self, lambda _: self._eager(weights, inputs), eager=program)
        addresses, grid = self._addresses(weights) | self._slot_addresses, self._grid
        prepared = program.prepare(len(self.indices), addresses, inputs.number)
        stage = partial(program.stage, prepared, grid, {}, self._report(inputs))
        return Task(self, lambda _: [stage()], prepared.tables.values())

    @cached_property
    def _grid(self) -> Grid:
        return Grid.flat(self.sizes, self.like.device)

    @cached_property
    def _slot_addresses(self) -> dict[Hashable, Words]:
        return {key: TensorList(x).addresses_of(range(len(x))) for key, x in self.slots.items()}

    def _compile(self, inputs: Inputs) -> Program:
        operands = {key: Operand("scattered", dtype) for key, dtype in self.types.items()}
        operands |= {key: self._operand("scattered", key, x[0]) for key, x in self.slots.items()}
        work, device = self.like.work, self.like.device
        return compile_update(inputs, operands, {}, None, work, self.codes, device)

    def _part(self, members: slice) -> Self:
        slots = {key: x[members] for key, x in self.slots.items()}
        return replace(super()._part(members), sizes=self.sizes[members], slots=slots)

    def _eager(self, weights: Weights, inputs: Inputs) -> Iterator[Staged]:
        arrays = {key: [weights[key][i] for i in self.indices] for key in self.types} | self.slots
        for member, (index, *row) in enumerate(zip(self.indices, *arrays.values(), strict=True)):
            own, mine = dict(zip(arrays, row, strict=True)), self._of_member(inputs, member)
            if not self.codes:
                yield self._eager_one(index, own, mine)
                continue
            for start, piece in pieces(own, own[next(iter(self.codes))]):
                seed = strips.wrapped(int(inputs.seed[member]) + start * strips.BY_INDEX)
                yield self._eager_one(index, piece, mine._replace(seed=seed))

    def _of_member(self, inputs: Inputs, member: int) -> Inputs:
        if not inputs.totals:
            return inputs
        own = (tuple(xp.astype(x[member], self.like.work) for x in call) for call in inputs.totals)
        return inputs._replace(totals=tuple(own))

    def _eager_one(self, index: int, arrays: State, inputs: Inputs) -> Staged:
        if inputs.sums:
            inputs.sums.add(index, summands(xp, inputs, arrays, self.like.work, self.codes))
            return joined()
        grad, seen = arrays["grad"], arrays
        if grad.is_sparse:
            rows = tuple(grad.indices())
            seen = {key: x.values() if key == "grad" else x[rows] for key, x in arrays.items()}
        new = self._update(with_known_totals(xp, inputs), inputs, seen)
        if inputs.measurements:
            inputs.measurements.add_update(index, new["param"])
        if not grad.is_sparse:
            write = {key: arrays[key].add_ if key == "param" else arrays[key].copy_ for key in new}
            return _staged(new, write)
        new["param"] = seen["param"].add_(new["param"])
        new = {key: x.to(arrays[key].dtype) for key, x in new.items()}
        return _staged(new, {key: partial(arrays[key].index_put_, rows) for key in new})


@dataclass
class StackedJob(Job):
    """Blocks of one shape, and their part of a bucket's `slots`."""

    members: list[Blocks]
    slots: State

    @cached_property
    def _stack(self) -> Stack:
        first, lengths = self.members[0], [member.length for member in self.members]
        shape = (sum(lengths), *first.view.stacks[first.stack][1:])
        return Stack(shape, self.like.device, np.repeat(np.arange(len(lengths)), lengths))

    @cached_property
    def _first_indices(self) -> Any:
        """How far a kernel's index of each member's elements is from their index in its own stack.

        A kernel counts through the job's whole stack, and a member may start partway into its own.
        """
        places = np.cumsum([0, *(member.length for member in self.members[:-1])])
        blocks = places - [member.start for member in self.members]
        return strips.wrapped(blocks * math.prod(self._stack.shape[1:]))

    def _prepare(self, weights: Weights, inputs: Inputs) -> Task:
        program = self._program(inputs)
        if isinstance(program, str):
            return Task(self, partial(self._run, weights, inputs, self._eager), eager=program)
        addresses = {} if self.like.gathered else self._addresses(weights)
        prepared = program.prepare(len(self.indices), addresses, inputs.number)
        run = partial(self._run, weights, inputs, partial(self._fused, program, prepared))
        return Task(self, run, prepared.tables.values())

    def _run(
        self, weights: Weights, inputs: Inputs, stage: Callable[..., Staged], failures: list[Tensor]
    ) -> list[Staged]:
        """Stage the update, after a refresh if one is due.

        The update must read the refreshed slots, but nothing may change until the step is written.
        So they are put in place while it is computed, and the old ones are then put back.
        """
        if not _refreshes(inputs):
            return [stage(weights, inputs)]
        new, old = [], []
        for blocks, slots, failed in self._refresh(weights, inputs):
            failures.append(failed)
            for key, x in slots.items():
                before, write = self.slots[key][blocks].clone(), self.slots[key].__setitem__
                x = inputs.verdict.keep(xp, x.to(before.dtype), before)
                new.append(Staged(partial(write, blocks, x), x.nbytes))
                old.append(Staged(partial(write, blocks, before)))
        try:
            joined(*new).commit()
            return [joined(*new, stage(weights, inputs))]
        finally:
            joined(*old).commit()

    def _refresh(self, weights: Weights, inputs: Inputs) -> Iterator[refresh.Renewal]:
        rule, c, verdict = inputs[:3]

        def gradients(members: Iterable[int]) -> Tensor:
            stack = gather([self.members[i] for i in members], weights["grad"])
            return verdict.clip(xp, stack, self.like.work)

        work, observed = self.like.work, gradients if self.like.needs.observes else None
        return refresh.refresh(rule, self.slots, self.codes, observed, c, self._stack, work)

    def _fused(
        self, program: Program, prepared: Prepared, weights: Weights, inputs: Inputs
    ) -> Staged:
        if not self.like.gathered:
            return program.stage(prepared, self._grid, self.slots, self._report(inputs))
        stacks = {key: gather(self.members, weights[key]).contiguous() for key in self.types}
        staged = program.stage(prepared, self._grid, stacks | self.slots, self._report(inputs))
        written = {key: stacks[key] for key in _WRITTEN if key in stacks}
        back = _staged(written, {k: partial(scatter, self.members, weights[k]) for k in written})
        return joined(staged, back._replace(held_bytes=sum(x.nbytes for x in stacks.values())))

    def _eager(self, weights: Weights, inputs: Inputs) -> Staged:
        stacks = {key: gather(self.members, weights[key]) for key in self.types}
        if self.codes:
            inputs = inputs._replace(seed=self._stack.spread(inputs.seed, "int32"))
        new = self._update(xp.on_stacks, inputs, stacks | self.slots)
        if "carry" in new:
            new["carry"] = new["carry"].to(stacks["carry"].dtype)

        def add(delta: Tensor) -> None:
            """Add the delta to one member at a time, since two of them may share their memory."""
            parts = delta.split([member.length for member in self.members])
            for member, part in zip(self.members, parts, strict=True):
                param = weights["param"][member.entry]
                member.write(param, (member.read(param) + part).to(param.dtype))
                if inputs.measurements:
                    inputs.measurements.add_update(member.entry, part)

        write: dict[str, Any] = {key: x.copy_ for key, x in self.slots.items()}
        write |= {key: partial(scatter, self.members, weights[key]) for key in _WRITTEN}
        write["param"] = add
        return _staged(new, write)

    def _compile(self, inputs: Inputs) -> Program:
        kind: Any = "gathered" if self.like.gathered else "scattered"
        operands = {key: Operand(kind, dtype) for key, dtype in self.types.items()}
        shapes = {}
        for key, x in self.slots.items():
            if key in self.codes or narrow.is_scales(key):  # only a kernel can read these
                operands[key] = self._operand("gathered", key, x)
            else:
                shapes[key] = tuple(x.shape)
        shape, device = self._stack[:2]
        return compile_update(inputs, operands, shapes, shape, self.like.work, self.codes, device)

    @cached_property
    def _grid(self) -> Grid:
        places = [(member.origins(), member.view.dims[-1]) for member in self.members]
        if self.like.gathered:  # no kernel reads these, and zeros keep every tile aligned
            places = [(0 * origins, 0) for origins, _ in places]
        height = _kernels.backend_for(self.like.device).tile_height(self._stack.shape[-1])
        return Grid.matrices(places, self._stack, height)

    def _part(self, members: slice) -> Self:
        start, stop = (
            sum(x.length for x in self.members[:i]) for i in (members.start, members.stop)
        )
        slots = {key: x[start:stop] for key, x in self.slots.items()}
        return replace(super()._part(members), members=self.members[members], slots=slots)


def joined(*parts: Staged) -> Staged:
    return Staged(lambda: [part.commit() for part in parts], sum(x.held_bytes for x in parts))


def _staged(new: State, write: Mapping[str, Callable[[Tensor], object]]) -> Staged:
    held = sum(x.nbytes for x in new.values())
    return Staged(lambda: [write[key](x) for key, x in new.items()], held)


def _refreshes(inputs: Inputs) -> bool:
    """Whether any member is due for a refresh."""
    due = inputs.rule.refreshed and inputs.c.refresh
    return bool(due.any() if type(due) is np.ndarray else due)
