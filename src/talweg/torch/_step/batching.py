"""Sorts parameters into jobs, and hands each job its state."""

import itertools
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from talweg.engine.buckets import Bucket, Member, make_buckets
from talweg.engine.narrow import is_scales
from talweg.engine.plan import Entry
from talweg.ops.strips import STRIP
from talweg.ops.torch import xp
from talweg.rules.base import structure
from talweg.torch._step import tensors
from talweg.torch._step.blocks import Blocks, is_arranged
from talweg.torch._step.jobs import ON_META, ElementwiseJob, Job, Likeness, StackedJob
from talweg.torch._step.state import InPlaceState
from talweg.torch._step.tensors import Weights

# The reasons for the eager path that the user has chosen.
NOT_FUSED, LAZY = "fused=False", "only the rows of a lazy gradient are updated"


@dataclass
class Compilation:
    """What outlives an executor: whether to fuse, the programs, and the warnings already given."""

    fused: bool
    programs: dict[Hashable, dict[Any, Any]] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)


class _Sorted(NamedTuple):
    jobs: Sequence[Job] = ()
    kinds: object = None
    shared: object = None

    def are_for(self, kinds: object, shared: object) -> bool:
        return kinds is self.kinds and shared is self.shared


class Batcher:
    """Makes the jobs of the entries at `indices`, in buckets of about `limit` bytes.

    The parameters must keep their types, shapes and strides, and the gradients must be laid out
    like them. Parameters and gradients may move in memory; state may not.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        indices: Sequence[int],
        limits: dict[torch.device, int],
        compilation: Compilation,
    ) -> None:
        self._entries, self._limits, self._compilation = entries, limits, compilation
        by_rule = {id(entries[i].rule): entries[i].rule for i in indices}
        structures = {key: structure(rule) for key, rule in by_rule.items()}
        self._structures = {i: structures[id(entries[i].rule)] for i in indices}
        self._flat = [i for i in indices if entries[i].stacks and not entries[i].view]
        self.buckets: list[Bucket] = []
        for device, limit in limits.items():
            viewed = [i for i in indices if entries[i].view and self._device(i) == device]
            self.buckets += make_buckets(entries, viewed, self._kind, limit)
        self._flat_jobs, self._stacked_jobs = _Sorted(), _Sorted()

    def jobs(
        self, weights: Weights, state: InPlaceState, kinds: object, shared: Container[int]
    ) -> list[Job]:
        """The jobs for the gradients that are present. They are reused for as long as they fit.

        The caller passes a new `kinds` object whenever other gradients are present. It passes a new
        `shared`, the entries whose memory overlaps another's, whenever those change.
        """
        if not self._stacked_jobs.are_for(kinds, shared):
            self._stacked_jobs = _Sorted(
                [*self._sort_stacks(weights, state, shared)], kinds, shared
            )
        return [*self.flat_jobs(weights, state, kinds, shared), *self._stacked_jobs.jobs]

    def flat_jobs(
        self, weights: Weights, state: InPlaceState, kinds: object, shared: Container[int]
    ) -> Sequence[Job]:
        """Like `jobs`, but only those of the element-wise rules."""
        if not self._flat_jobs.are_for(kinds, shared):
            self._flat_jobs = _Sorted([*self._sort_flat(weights, state, shared)], kinds, shared)
        return self._flat_jobs.jobs

    def _device(self, index: int) -> torch.device:
        return torch.device(self._entries[index].parameter.device)

    def _kind(self, index: int) -> Hashable:
        """A key that entries must have in common to share a bucket.

        A refresh takes its settings from one rule, so a preconditioner's bucket keeps to one route.
        """
        entry = self._entries[index]
        group = entry.preconditioned and entry.route.unscaled
        return self._structures[index], entry.dtype, entry.storage, group

    def _sort_flat(
        self, weights: Weights, state: InPlaceState, shared: Container[int]
    ) -> Iterator[Job]:
        flat: dict[Likeness, list[int]] = {}
        for index in self._flat:
            if like := self._likeness(index, weights, shared):
                flat.setdefault(like, []).append(index)
        for like, indices in flat.items():
            sizes = [weights["param"][index].numel() for index in indices]
            keys = self._entries[indices[0]].slots_of(0).items()
            slots = {name: [state.arrays[index][key] for index in indices] for name, key in keys}
            yield ElementwiseJob(*self._common(like, indices, None), sizes, slots)

    def _sort_stacks(
        self, weights: Weights, state: InPlaceState, shared: Container[int]
    ) -> Iterator[Job]:
        """Cut each bucket into jobs. Neighbours share one if they have gradients and are alike."""
        for bucket in self.buckets:
            for like, run in itertools.groupby(
                bucket.members, lambda member: self._likeness(member.entry, weights, shared)
            ):
                for members, blocks in self._cut(bucket, list(run), like) if like else ():
                    common = self._common(like, [x.entry for x in members], bucket.shape[1:])
                    stacks = {name: x[blocks] for name, x in state.stacks[id(bucket)].items()}
                    yield StackedJob(*common, members, stacks)

    def _cut(
        self, bucket: Bucket, run: list[Member], like: Likeness
    ) -> Iterator[tuple[list[Blocks], slice]]:
        """Yield these members' blocks and their place in the bucket, in parts if too large."""

        def blocks(member: Member, start: int, stop: int) -> Blocks:
            view = self._entries[member.entry].view
            assert view is not None
            return Blocks(member.entry, view, member.stack, start, stop)

        limit, length = self._limits[self._device(run[0].entry)], bucket.shape[0]
        if bucket.nbytes <= limit or like.obstacle == ON_META:  # there, size costs nothing
            whole = [blocks(member, 0, member.blocks.stop - member.blocks.start) for member in run]
            yield whole, slice(run[0].blocks.start, run[-1].blocks.stop)
            return
        parts = -(-length // max(length * limit // bucket.nbytes, 1))
        for start, stop in itertools.pairwise(length * i // parts for i in range(parts + 1)):
            yield [blocks(run[0], start, stop)], slice(start, stop)

    def _common(self, like: Any, indices: list[int], block: Hashable) -> tuple[Any, Any, Any, Any]:
        programs = self._compilation.programs.setdefault((like, block), {})
        return like, programs, indices, [self._entries[index].route for index in indices]

    def _likeness(self, index: int, weights: Weights, shared: Container[int]) -> Likeness | None:
        entry, grad, param = self._entries[index], weights["grad"][index], weights["param"][index]
        if grad is None:
            return None
        given = ((key, x) for key, column in weights.items() if (x := column[index]) is not None)
        obstacles = {
            ON_META: param.is_meta,
            NOT_FUSED: not self._compilation.fused,
            LAZY: grad.is_sparse,
            "it is a tensor subclass": not tensors.is_plain(param),
            "it shares memory with another parameter": index in shared,
            "its strides leave gaps": not entry.view and not tensors.is_dense(param),
            "a slot has another shape than the parameter": _has_odd_slot(entry),
            "under lazy=True, its 8-bit strips end with each row": _has_short_rows(entry, param),
        }
        return Likeness(
            self._structures[index],
            tuple([(key, xp.dtype(x)) for key, x in given]),
            entry.dtype,
            param.device,
            next((reason for reason, holds in obstacles.items() if holds), None),
            gathered=bool(entry.view and not is_arranged(param, entry.view)),
            codes=tuple(
                {x.slot or key: x.code for key, x in entry.state.items() if x.code}.items()
            ),
            needs=entry.needs._replace(totals=()) if entry.view else entry.needs,
        )


def _has_odd_slot(entry: Entry) -> bool:
    odd = (x.axes == "other" and not is_scales(key) for key, x in entry.state.items())
    return not entry.view and any(odd)


def _has_short_rows(entry: Entry, param: torch.Tensor) -> bool:
    """Whether its 8-bit strips end with each row, where an element-wise kernel would run on."""
    flat = param.is_contiguous() and not (param.ndim and param.shape[-1] % STRIP)
    return entry.storage.by_row and not entry.view and not flat
