"""Jobs: parameters that take the same update, and are therefore updated together."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from talweg.engine import phases
from talweg.engine.plan import Entry, Member
from talweg.layout import Shape, View
from talweg.ops.torch import xp
from talweg.rules.base import Preconditioner, Scalars, State
from talweg.torch import _kernels
from talweg.torch._kernels import threads
from talweg.torch._kernels.kernel import Grid
from talweg.torch._kernels.program import Commit, Program
from talweg.torch._kernels.trace import Unfusable
from talweg.torch._step.tensors import TensorList
from talweg.torch._step.update import WEIGHT_KEYS, Setting, compile_update, update

Weights = Mapping[str, TensorList]
"""A column for each of `WEIGHT_KEYS`."""

_WORTH_THREADS = 8192  # weights in a stack


def columns(grads: TensorList, *others: Sequence[Any]) -> Weights:
    """The weights, from their columns in the order of `WEIGHT_KEYS`."""
    return dict(zip(WEIGHT_KEYS, (grads, *map(TensorList, others)), strict=True))


class Staged(NamedTuple):
    """A part of an update that is computed but not yet written."""

    commit: Commit
    held_bytes: int = 0
    failures: Tensor | None = None


@dataclass
class Job:
    """What the members of a job share. `obstacle` says why it is not fused, if it is not."""

    first: Entry
    indices: list[int]
    types: dict[str, str]
    device: torch.device
    obstacle: str | None
    programs: dict[Hashable, Program | str]

    @cached_property
    def on_cuda(self) -> bool:
        return _kernels.takes_triton(self.device)

    def stage(self, weights: Weights, setting: Setting) -> Iterator[Staged]:
        raise NotImplementedError

    def path(self, setting: Setting) -> str:
        program = self.program(setting)
        if isinstance(program, str):
            return f"eager: {program}"
        return f"fused: {_kernels.backend_for(self.device).NAME}"

    def program(self, setting: Setting) -> Program | str:
        """The program, or the reason why there is none."""
        if self.obstacle:
            return self.obstacle
        if (form := setting.form()) not in self.programs:
            try:
                self.programs[form] = self._compile(setting)
            except Unfusable as reason:
                self.programs[form] = str(reason)
        return self.programs[form]

    def _compile(self, setting: Setting) -> Program:
        raise NotImplementedError

    def _scattered(self, weights: Weights) -> dict[Hashable, Any]:
        return {key: weights[key].scattered(self.indices) for key in self.types}

    def _update(self, setting: Setting, arrays: State) -> State:
        return update(xp, setting, arrays, self.first.dtype, self.types["param"])


@dataclass
class ElementwiseJob(Job):
    """Tensors of any shapes, each with its own `slots`, under one multi-tensor kernel."""

    slots: dict[str, list[Tensor]]
    grid: Grid | None = None

    def stage(self, weights: Weights, setting: Setting) -> Iterator[Staged]:
        program = self.program(setting)
        if isinstance(program, str):
            arrays = {k: [weights[k][i] for i in self.indices] for k in self.types} | self.slots
            for row in zip(*arrays.values(), strict=True):
                yield self._eager(dict(zip(arrays, row, strict=True)), setting)
            return
        if self.grid is None:
            self.grid = Grid.flat([weights["param"][i].numel() for i in self.indices], self.device)
        yield Staged(
            program.stage(self.grid, self._scattered(weights) | self._state, setting.number)
        )

    @cached_property
    def _state(self) -> dict[Hashable, Any]:
        return {key: TensorList(x).scattered(range(len(x))) for key, x in self.slots.items()}

    def _compile(self, setting: Setting) -> Program:
        types = self.types | dict.fromkeys(self.slots, self.first.dtype)
        return compile_update(setting, types, {}, None, self.first.dtype, self.device)

    def _eager(self, arrays: State, setting: Setting) -> Staged:
        grad = arrays["grad"]
        if not grad.is_sparse:
            new = self._update(setting, arrays)
            return _staged(arrays, new, lambda key, x: _write(arrays[key], key, x))
        rows = tuple(grad.indices())
        seen = {key: x[rows] for key, x in arrays.items() if key != "grad"}
        new = self._update(setting, seen | {"grad": grad.values()})
        new["param"] = seen["param"].add_(new["param"])
        return _staged(arrays, new, lambda key, x: arrays[key].index_put_(rows, x))


@dataclass
class StackedJob(Job):
    """A run of a bucket's members, and their part of its `slots`.

    Its weights come arranged: contiguous, in the order of their views.
    """

    members: list[Member]
    views: list[View]
    slots: State
    grid: Grid | None = None

    @property
    def shape(self) -> Shape:
        blocks = self.members[-1].blocks.stop - self.members[0].blocks.start
        return (blocks, *self.views[0].stacks[self.members[0].stack][1:])

    def stage(self, weights: Weights, setting: Setting) -> Iterator[Staged]:
        state = self.slots
        if isinstance(setting.rule, Preconditioner) and setting.c.refresh:
            # The update works on the refreshed slots, which are copied in after it.
            fresh, failures = self._refresh(weights, setting)
            state, setting = state | fresh, setting._replace(observed=True)
        program = self.program(setting)
        if isinstance(program, str):
            yield self._eager(weights, state, setting)
        else:
            yield Staged(
                program.stage(self._grid(), self._scattered(weights) | state, setting.number)
            )
        if setting.observed:
            yield Staged(
                lambda: [self.slots[key].copy_(x) for key, x in fresh.items()], 0, failures
            )

    def _compile(self, setting: Setting) -> Program:
        shapes = {key: tuple(x.shape) for key, x in self.slots.items()}
        return compile_update(
            setting, self.types, shapes, self.shape, self.first.dtype, self.device
        )

    def _grid(self) -> Grid:
        if self.grid is None:
            pairs = zip(self.views, self.members, strict=True)
            places = [(view.origins(member.stack), view.dims[-1]) for view, member in pairs]
            height = _kernels.backend_for(self.device).tile_height(self.shape[-1])
            self.grid = Grid.matrices(places, self.shape, height, self.device)
        return self.grid

    def _blocks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each member's blocks, as a view of its tensor."""
        pairs = zip(self.views, self.members, strict=True)
        return [view.grid(xp, tensors[m.entry].view(view.dims), m.stack) for view, m in pairs]

    def _stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return xp.concat([x.reshape(-1, *self.shape[1:]) for x in self._blocks(tensors)])

    def _refresh(self, weights: Weights, setting: Setting) -> tuple[State, Tensor]:
        rule, c, verdict, _ = setting
        assert isinstance(rule, Preconditioner)
        new: State = {}
        if type(rule).observe is not Preconditioner.observe:
            grad = verdict.clip(xp, self._stack(weights["grad"]), self.first.dtype)
            new = phases.observe(xp, rule, grad, self.slots, c)
        refreshed, failed = _refresh_in_parts(rule, self.slots | new, c, self.shape)
        fresh = {}
        for key, x in (new | refreshed).items():
            x = verdict.keep(xp, xp.astype(x, self.first.dtype), self.slots[key])
            fresh[key] = x.clone() if x is self.slots[key] else x.contiguous()
        return fresh, failed.sum()

    def _eager(self, weights: Weights, state: State, setting: Setting) -> Staged:
        arrays = {key: self._stack(weights[key]) for key in self.types} | state
        new = self._update(setting, arrays)

        def write(key: str, x: Tensor) -> None:
            if key in state:
                state[key].copy_(x)
                return
            sizes = [member.blocks.stop - member.blocks.start for member in self.members]
            for blocks, part in zip(self._blocks(weights[key]), x.split(sizes), strict=True):
                _write(blocks, key, part.view(blocks.shape))

        return _staged(arrays, new, write)


def _refresh_in_parts(
    rule: Preconditioner, state: State, c: Scalars, shape: Shape
) -> tuple[State, Tensor]:
    """On a CPU, a decomposition hardly gains from threads, so each takes some of the blocks."""
    refresh = partial(phases.refresh, xp, rule)
    count = threads.spare() if all(x.is_cpu for x in state.values()) else 1
    if count == 1 or shape[0] <= max(count // 2, 1) or math.prod(shape) < _WORTH_THREADS:
        return refresh(state, c)
    pieces = [x.tensor_split(min(count, shape[0])) for x in state.values()]
    parts = [dict(zip(state, part, strict=True)) for part in zip(*pieces, strict=True)]
    news, failed = zip(*threads.each([partial(refresh, x, c) for x in parts]), strict=True)
    return {key: torch.cat([new[key] for new in news]) for key in news[0]}, torch.cat(failed)


def _write(old: Tensor, key: str, new: Tensor) -> None:
    (old.add_ if key == "param" else old.copy_)(new)


def _staged(old: State, new: State, write: Callable[[str, Tensor], object]) -> Staged:
    # A new value may be an old array itself, which an earlier write would change under it.
    aliases = {id(x) for x in old.values()}
    new = {key: x.clone() if id(x) in aliases else x for key, x in new.items()}
    held = sum(x.nbytes for x in new.values())
    return Staged(lambda: [write(*pair) for pair in new.items()], held)
