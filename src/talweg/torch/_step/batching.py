"""Sorts the parameters of a plan into jobs, and hands each its tensors."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from talweg.engine.plan import Entry, Member, Plan
from talweg.layout import View
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch._step import tensors
from talweg.torch._step.jobs import ElementwiseJob, Job, StackedJob, Staged, Weights
from talweg.torch._step.tensors import TensorList
from talweg.torch._step.update import Setting

Counts = Sequence[int] | np.ndarray
Settings = Callable[[int], Setting]
"""The setting of an entry, by its index."""

# The reasons for the eager path that the user has chosen.
_NOT_FUSED, _LAZY = "fused=False", "only the rows of a lazy gradient are updated"


class Stepper:
    """Updates the entries whose `slots` are here: one table for each of the plan's buckets.

    The parameters must keep their types, shapes and strides, and the gradients and element-wise
    slots must be laid out like them. Parameters and gradients may move in memory; slots may not.
    `warned` collects the reasons for the eager path that the user has been told of.
    """

    def __init__(self, plan: Plan, slots: Sequence[State], fused: bool, warned: set[str]) -> None:
        self._plan, self._slots, self._fused, self._warned = plan, slots, fused, warned
        self._here = sorted({member.entry for bucket in plan.buckets for member in bucket.members})
        self._programs: dict[Hashable, dict[Any, Any]] = {}
        self._addresses: list[int] = []
        self._shared: set[int] = set()
        self._sorted_for: object = None
        self._jobs: list[Job] = []
        self._rearranged: dict[int, View] = {}

    def stage(
        self, weights: Weights, counts: Counts, settings: Settings, kinds: object
    ) -> Iterator[Staged]:
        """The update, part by part. `kinds` is a new object when other gradients are present."""
        self._check_memory(weights["param"])
        if kinds is not self._sorted_for:
            self._jobs, self._sorted_for = list(self._sort(weights, counts)), kinds
            self._rearranged = {
                index: view
                for job in self._jobs
                if isinstance(job, StackedJob)
                for index, view in zip(job.indices, job.views, strict=True)
                if not _is_arranged(weights["param"][index], view)
            }
        weights, copies = _arrange(weights, self._rearranged)
        for job in self._jobs:
            setting = settings(job.indices[0])
            if job.on_cuda:
                self._warn_if_eager(job, setting)
            yield from job.stage(weights, setting)
        if copies:
            yield Staged(lambda: [own.copy_(copy) for own, copy in copies])

    def paths(self, weights: Weights, settings: Settings) -> dict[int, str]:
        """How each entry would be updated, and why."""
        self._check_memory(weights["param"])
        paths = {}
        for job in self._sort(weights, [0] * len(self._plan.entries)):
            paths.update(dict.fromkeys(job.indices, job.path(settings(job.indices[0]))))
        return paths

    def _warn_if_eager(self, job: Job, setting: Setting) -> None:
        """On CUDA the eager path is several times slower, and nothing else would show it."""
        reason = job.program(setting)
        if isinstance(reason, str) and reason not in (_NOT_FUSED, _LAZY, *self._warned):
            self._warned.add(reason)
            warnings.warn(
                f"talweg updates {job.first.name} without a fused kernel, which is slower: "
                f"{reason}. explain() shows the path of each parameter.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _check_memory(self, params: TensorList) -> None:
        if (addresses := params.addresses()) == self._addresses:
            return
        here = [params[index] for index in self._here]
        for index, param in zip(self._here, here, strict=True):
            if not tensors.is_allocated(param):
                raise ValueError(f"the memory of {self._plan.entries[index].name} has been freed")
        shared = {self._here[position] for position in tensors.overlapping(here)}
        if shared != self._shared:
            self._shared, self._sorted_for = shared, None
        self._addresses = addresses

    def _sort(self, weights: Weights, counts: Counts) -> Iterator[Job]:
        """Members share a job if they have gradients, and agree in count, types and path."""
        entries = self._plan.entries

        def likeness(member: Member) -> Any:
            index = member.entry
            if weights["grad"][index] is None:
                return None
            given = {key: x for key, column in weights.items() if (x := column[index]) is not None}
            types = tuple((key, xp.dtype(x)) for key, x in given.items())
            obstacle = self._obstacle(index, given["param"], given["grad"])
            return entries[index].route, types, given["param"].device, obstacle, counts[index]

        flat: dict[Any, list[tuple[int, State]]] = {}
        for bucket, slots in zip(self._plan.buckets, self._slots, strict=True):
            for key, run in itertools.groupby(bucket.members, likeness):
                members = list(run)
                indices = [member.entry for member in members]
                if key and bucket.first.view:
                    views = [view for index in indices if (view := entries[index].view)]
                    blocks = slice(members[0].blocks.start, members[-1].blocks.stop)
                    part = {name: x[blocks] for name, x in slots.items()}
                    yield StackedJob(*self._job(key, indices, bucket.shape), members, views, part)
                elif key:
                    flat.setdefault(key, []).append((indices[0], slots))
        for key, found in flat.items():
            columns = {name: [slots[name] for _, slots in found] for name in found[0][1]}
            yield ElementwiseJob(*self._job(key, [index for index, _ in found], None), columns)

    def _job(
        self, key: Any, indices: list[int], shape: Hashable
    ) -> tuple[Entry, Any, Any, Any, Any, Any]:
        route, types, device, obstacle, _ = key
        programs = self._programs.setdefault((route, types, device, shape), {})
        return self._plan.entries[indices[0]], indices, dict(types), device, obstacle, programs

    def _obstacle(self, index: int, param: Tensor, grad: Tensor) -> str | None:
        entry = self._plan.entries[index]
        obstacles = {
            _NOT_FUSED: not self._fused,
            _LAZY: grad.is_sparse,
            "it is a tensor subclass": not tensors.is_plain(param),
            "it shares memory with another parameter": index in self._shared,
            "its strides leave gaps": not entry.view and not tensors.is_dense(param),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)


def _arrange(
    weights: Weights, views: Mapping[int, View]
) -> tuple[Weights, list[tuple[Tensor, Tensor]]]:
    """Put these entries in the order of their views. Also gives the copies to write back."""
    arranged, copies = {key: TensorList(x) for key, x in weights.items()} if views else weights, []
    for (index, view), (key, column) in itertools.product(views.items(), arranged.items()):
        if column[index] is not None:
            own = column[index].permute(view.order)
            column[index] = own.contiguous()
            copies += [(own, column[index])] if key in ("param", "carry") else []
    return arranged, copies


def _is_arranged(param: Tensor, view: View) -> bool:
    return param.is_contiguous() and param.permute(view.order).is_contiguous()
