"""One step from end to end: clip, guard, update, exchange, prune."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.engine import phases
from talweg.engine.phases import Verdict
from talweg.engine.plan import Entry, Plan
from talweg.engine.routing import Route
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.pruning import masks as pruning
from talweg.torch import kernels, shards, tensors
from talweg.torch.books import Books
from talweg.torch.division import Division
from talweg.torch.gradients import Gradients
from talweg.torch.groups import Groups
from talweg.torch.interrupts import Uninterrupted
from talweg.torch.jobs import Staged, columns
from talweg.torch.ledger import Found, Ledger
from talweg.torch.masking import count_kept, renew_masks
from talweg.torch.stepper import Settings, Stepper
from talweg.torch.team import Team
from talweg.torch.tensors import Column
from talweg.torch.update import Setting

MAIN = Route(group=0, override=None, companion=False)

_GRAD = operator.attrgetter("grad")
_STAGE_BYTES = 2**30  # of the eager path's results, which wait until all of them are computed


class Run:
    """Steps these very tensors. When they or their rules change, a new run takes over the state."""

    def __init__(
        self,
        groups: Groups,
        entries: Sequence[Entry],
        params: Sequence[Tensor],
        found: Sequence[Found],
        *,
        team: Team | None,
        owners: Mapping[str, int],
        fused: bool,
        copy: bool,
        warned: set[str],
    ) -> None:
        self.params, self._groups, self._recipe = params, groups, groups.recipe
        self.division = Division(team, entries, params, owners) if team and params else None
        elsewhere = self.division.elsewhere if self.division else frozenset()
        self.plan = Plan(self._recipe, entries, batch_all=True, elsewhere=elsewhere)
        self.owners = self.division.owners if self.division else {}
        self.ledger = Ledger(self.plan, params, found, copy=copy, whole=self.owners)
        self._stepper = Stepper(self.plan, self.ledger.slots, fused, warned)
        self._locals = self._local(params)
        self.device_types = {x.device.type for x in self._locals}
        self._forms = tensors.Forms(self._locals)
        self._gradients = Gradients(entries, self._locals, self._recipe.lazy, fused)
        self._kept = count_kept(self.ledger.masks, self.division)

    def suits(self, state: Mapping[Tensor, Found]) -> bool:
        """Whether the parameters still have their forms, and the state is still this run's."""
        if self.division:
            self._locals[:] = self._local(self.params)
        return self._forms.match(self._locals) and self.ledger.is_shown_in(state)

    def step(
        self, books: Books, measure: bool, clipped_norm: Tensor | None, overflowed: Any
    ) -> Any:
        """Apply the parameters' gradients, and return their norm if it was measured.

        `clipped_norm` stands in for that of gradients that have been clipped already. `overflowed`
        is the verdict of a `GradScaler`, as a tensor, or None.
        """
        grads = self._gradients.take(self._local(map(_GRAD, self.params)))
        present, counts, step = self._gradients.present, self.ledger.counts, books.settle().step
        if not present and not self.division:
            return None
        norm, verdict = self._judge(grads, measure, clipped_norm)
        if overflowed is not None:
            overflowed = overflowed.to(getattr(norm, "device", self._locals[0].device))
            verdict = _unless(overflowed, verdict)
        book = functools.partial(books.enter, counts, present, self._groups.rate(MAIN, step), norm)
        if verdict.ok is False:
            book(0, 0, overflowed)
            return norm
        weights = columns(grads, self._locals, self.ledger.masks, self.ledger.carries)
        if self.division:
            weights = self.division.assemble(weights)
        parts = self._stepper.stage(
            weights, counts, self._settings(step, verdict), self._gradients.kinds
        )
        staged, failures = _hold(parts)
        changed = self.params if len(present) == len(grads) else [self.params[i] for i in present]
        with Uninterrupted():
            for part in staged:
                part.commit()
            torch.autograd.graph.increment_version(changed)
            if self.division:
                self.division.share(weights["param"], self._locals)
            book(*self._refreshes(failures), overflowed)
            prune = self._recipe.prune
            if prune and pruning.due(host, prune, step) and (verdict.ok is None or verdict.ok):
                renew_masks(self.plan, step, self._locals, self.ledger.masks, self.division)
                self._kept = count_kept(self.ledger.masks, self.division)
        return norm

    def paths(self, step: int) -> list[str]:
        """How each entry is updated, given a gradient like its last one."""
        params = [
            x.new_empty(entry.parameter.shape) if self._is_assembled(index) else x
            for index, (entry, x) in enumerate(zip(self.plan.entries, self._locals, strict=True))
        ]
        grads = list(params)
        for index, (_, is_sparse) in self._gradients.kinds.items():
            if is_sparse:
                grads[index] = params[index].new_zeros(1).to_sparse()
        factor = 1.0 if self._recipe.clip else None
        settings = self._settings(step, Verdict(factor))
        paths = self._stepper.paths(
            columns(Column(grads), params, self.ledger.masks, self.ledger.carries), settings
        )
        for index, owner in self.owners.items():
            paths[index] = f"{paths.get(index, 'elsewhere')}, on rank {owner}"
        return [paths.get(index, "none: it is empty") for index in range(len(params))]

    def kept(self) -> dict[str, int]:
        """How many weights each mask keeps. It needs no other rank."""
        return {entry.name: int(self._kept[index]) for index, entry in self.plan.pruned()}

    def held_bytes(self) -> list[int]:
        """The state of each entry that is in this rank's memory."""
        return [
            sum(shards.local(x, x).nbytes for key, x in table.items() if key != "step")
            for table in self.ledger.tables
        ]

    def owners_by_name(self) -> dict[str, int]:
        return {self.plan.entries[index].name: owner for index, owner in self.owners.items()}

    def _is_assembled(self, index: int) -> bool:
        mine = index in self.owners and index not in self.plan.elsewhere
        return mine and shards.is_sharded(self.params[index])

    def _local(self, arrays: Iterable[Any]) -> list[Any]:
        found = list(arrays)
        for index in self.division.sharded if self.division else ():
            if found[index] is not None:
                found[index] = shards.local(found[index], self.params[index])
        return found

    def _judge(self, grads: Column, measure: bool, norm: Any) -> tuple[Any, Verdict]:
        """The norm, and the verdict: Python values on the CPU, and tensors on an accelerator."""
        clip, guarded = self._recipe.clip if norm is None else None, self._recipe.guarded
        if norm is None and (clip or guarded or measure):
            shares = self.division.weights if self.division else [1.0] * len(grads)
            squares = self._gradients.sum_of_squares(grads, shares)
            if self.division:
                squares = self.division.total(0.0 if squares is None else squares)[0]
            norm = xp.sqrt(squares)
        if norm is None:
            return None, Verdict()
        if kernels.on_host(norm.device):
            norm = norm.tolist()
            skip = guarded and not math.isfinite(norm)
            return norm, Verdict(clip and float(clip.factor(host, norm)), False if skip else None)
        return norm, Verdict(clip and clip.factor(xp, norm), norm.isfinite() if guarded else None)

    def _settings(self, step: int, verdict: Verdict) -> Settings:
        known: dict[object, Setting] = {}

        def setting(index: int) -> Setting:
            route, count = self.plan.entries[index].route, int(self.ledger.counts[index])
            device = self._locals[index].device
            if (key := (route, count, device)) not in known:
                rule = self._groups.rule(route)
                c = phases.scalars(host, rule, self._groups.rate(route, step), count)
                there = [x.to(device) if type(x) is Tensor else x for x in verdict]
                known[key] = Setting(rule, c, Verdict(*there))
            return known[key]

        return setting

    def _refreshes(self, failures: list[Tensor]) -> tuple[Any, Any]:
        """How many refreshes this step had on all ranks, and how many blocks failed in them."""
        failed = sum(x.to(failures[0].device) for x in failures)
        if self.division and any(self.plan.entries[i].preconditioned for i in self.owners):
            refreshes, failed = self.division.total(len(failures), failed)
            return refreshes, failed
        return len(failures), failed


def _unless(overflowed: Tensor, verdict: Verdict) -> Verdict:
    """The verdict, which also skips the step if its gradients overflowed."""
    if verdict.ok is False or kernels.on_host(overflowed.device):
        return verdict._replace(ok=False) if overflowed else verdict
    return verdict._replace(ok=~overflowed if verdict.ok is None else verdict.ok & ~overflowed)


def _hold(parts: Iterator[Staged]) -> tuple[list[Staged], list[Tensor]]:
    """The parts to commit, and the failures of each refresh.

    Nothing is written until everything is computed, unless holding it would take too much memory.
    """
    staged, failures, held = [], [], 0
    for part in parts:
        staged.append(part)
        failures += [] if part.failures is None else [part.failures]
        if (held := held + part.held_bytes) > _STAGE_BYTES:
            for each in staged:
                each.commit()
            staged, held = [], 0
    return staged, failures
