"""One step in place, from end to end: check, judge, update, exchange, prune, count."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from talweg.engine import phases, weight_scale
from talweg.engine.phases import Verdict
from talweg.engine.plan import Plan
from talweg.engine.routing import MAIN
from talweg.engine.state import AVERAGE, OWN_ARRAYS
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch import _kernels, _modes
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import Collectives
from talweg.torch._distributed.ownership import Ownership
from talweg.torch._kernels.tables import upload_tables
from talweg.torch._sparsity import NonzeroCounts
from talweg.torch._step import averages, tensors
from talweg.torch._step.batching import LAZY, NOT_FUSED, Batcher, Compilation
from talweg.torch._step.gradients import Gradients
from talweg.torch._step.inputs import Rules, StepInputs
from talweg.torch._step.interrupts import Uninterrupted
from talweg.torch._step.jobs import Task
from talweg.torch._step.masks import Masks
from talweg.torch._step.measurements import Measurements
from talweg.torch._step.parts import Part, Progress, Subset
from talweg.torch._step.passes import Passes, widths_of_totals
from talweg.torch._step.run_slots import advance_run, with_weight_scale
from talweg.torch._step.state import InPlaceState, ParameterState
from talweg.torch._step.step_counter import Outcome, StepCounter
from talweg.torch._step.tensors import TensorList, Weights
from talweg.torch._step.workspace import Workspace, Writer

# How many sets of gradients keep their jobs. That is enough for a few steps that differ.
_SUBSETS = 128


class Executor:
    """Runs the steps of a plan on one set of tensors, which it updates in place.

    If the tensors are replaced or converted, a new executor is built and takes over the state.

    `step` takes all the gradients at once. Where nothing in a step depends on all of them, and no
    other rank takes part, it may instead be taken in parts: `begin`, `update` for each, `finish`.

    Args:
        plan: The recipe, and an entry for each parameter.
        params: The parameters, in the order of the entries.
        tables: Each parameter's state, which is completed here: see `InPlaceState`.
        compilation: The compiled programs, which pass from one executor to the next.
        collectives: The ranks that train these parameters together, if there are several.
        owners: By name, the ranks that already hold the state of some of them.
        borrowed: The ids of the tensors in `tables` that must be copied, and not written to.
    """

    def __init__(
        self,
        plan: Plan,
        params: Sequence[Tensor],
        tables: Sequence[ParameterState],
        compilation: Compilation,
        *,
        collectives: Collectives | None = None,
        owners: Mapping[str, int] | None = None,
        borrowed: Container[int] = (),
    ) -> None:
        self.plan, self.params, self._compilation = plan, params, compilation
        entries, everyone = plan.entries, range(len(params))
        self.ownership = ownership = (
            Ownership(collectives, entries, params, owners or {})
            if collectives and params
            else None
        )
        self.owners = ownership.owners if ownership else {}
        elsewhere = ownership.elsewhere if ownership else frozenset()
        self.workspace = Workspace(
            plan, params, [i for i in everyone if i not in elsewhere], compilation.fused
        )
        # The entries that single ranks own are updated and exchanged in rounds of bounded size.
        limit = max(self.workspace.limits.values(), default=0)
        rounds = ownership.rounds(limit) if ownership else [[]]
        self._rounds: list[tuple[list[int], Batcher]] = []
        for owned in rounds:
            mine = [] if self._rounds else [index for index in everyone if index not in self.owners]
            mine = sorted(mine + [index for index in owned if index not in elsewhere])
            self._rounds.append((owned, Batcher(entries, mine, self.workspace.limits, compilation)))
        buckets = [bucket for _, batcher in self._rounds for bucket in batcher.buckets]
        self.state = InPlaceState(
            entries,
            params,
            tables,
            buckets,
            elsewhere=elsewhere,
            whole=self.owners,
            borrowed=borrowed,
        )
        self._masks = Masks(plan, self.state, ownership, limit) if any(plan.pruned()) else None
        self.pruned = {entry.name: params[index] for index, entry in plan.pruned()}
        self.nonzero = NonzeroCounts(self.pruned, collectives)
        self._extras = {k: TensorList(x.get(k) for x in self.state.arrays) for k in OWN_ARRAYS}
        for index in self.owners:  # each rank averages its own part, once the owner has sent it
            self._extras[AVERAGE][index] = None
        self._widths = widths_of_totals(plan)
        self._locals = self._local(params)
        self._device_types = {x.device.type for x in self._locals}
        self._signatures = tensors.Signatures(self._locals)
        self._gradients = Gradients(entries, self._locals, plan.recipe.lazy, compilation.fused)
        self._memory: object = None
        self._subsets: dict[tuple[int, ...], Subset] = {}
        self.shared: set[int] = set()
        """The entries whose memory reaches into another's."""

    def from_owner(self, index: int, key: str) -> Tensor:
        """One array of an entry whose state a single rank holds. Every rank must call this."""
        assert self.ownership is not None
        spec, x = self.plan.entries[index].state[key], self.state.own[index].get(key)
        if x is None:
            dtype, device = getattr(torch, spec.dtype), self.params[index].device
            x = torch.empty(spec.shape, dtype=dtype, device=device)
        return self.ownership.collectives.broadcast(x.contiguous(), self.owners[index])

    def still_fits(self) -> bool:
        """Whether no parameter has changed its type, shape or strides, and no state has moved."""
        if self.ownership:
            self._locals[:] = self._local(self.params)
        return self._signatures.match(self._locals) and not self.state.has_moved()

    def step(
        self,
        grads: Iterable[Tensor | None],
        rules: Rules,
        counter: StepCounter,
        *,
        measure: bool = False,
        diagnose: bool = False,
        clipped_norm: Tensor | None = None,
        overflowed: Tensor | None = None,
    ) -> Any:
        """Apply the gradients, and return their norm if it was measured.

        Args:
            measure: Measure the norm even if the recipe has no use for it.
            diagnose: Leave the step's `Measurements` with the `counter`.
            clipped_norm: Stands in for the norm of gradients that have been clipped already.
            overflowed: A `GradScaler`'s verdict.
        """
        counter.check_whole()
        gradients = self._gradients
        weights = self._weights(gradients.take(self._local(grads)))
        counter.settle()  # before more work is queued on the device
        if not gradients.present and not self.ownership:
            return None
        part = Part(weights, gradients.present, gradients.kinds, self._rounds)
        with _modes.without_autocast(self._device_types):
            norm, verdict = self._judge(weights["grad"], measure, clipped_norm, overflowed)
            with Uninterrupted():
                progress = self._begin(rules, counter, diagnose, verdict, part)
                self._update(progress, part, more_to_come=progress.prunes)
                self._finish(progress, norm, overflowed)
        return norm

    def begin(self, rules: Rules, counter: StepCounter, *, diagnose: bool) -> Progress:
        """Begin a step in parts. No weight changes yet, so the step may still be abandoned."""
        counter.check_whole()
        with _modes.without_autocast(self._device_types):
            nothing = Part(self._weights(TensorList()), [], None, ())
            return self._begin(rules, counter, diagnose, Verdict(), nothing)

    def update(self, progress: Progress, grads: Mapping[int, Tensor], *, measure: bool) -> None:
        """Apply the gradients of these entries, which have had none in this step."""
        indices = tuple(sorted(grads))
        with _modes.without_autocast(self._device_types), progress:
            subset = self._subset(indices)
            part = subset.take([grads[index] for index in indices], self._extras)
            if measure:
                squares, before = subset.sum_of_squares(part), progress.squares
                progress.squares = squares if before is None else before + squares.to(before)
            self._update(progress, part, more_to_come=True)

    def finish(self, progress: Progress) -> Any:
        """End a step in parts, and return the norm of the gradients that were measured."""
        norm = None if progress.squares is None else xp.sqrt(progress.squares)
        with _modes.without_autocast(self._device_types):
            self._finish(progress, norm, None)
        return norm

    def paths(self, rules: Rules, counter: StepCounter) -> list[str]:
        """How each entry is updated, given a gradient like its last one."""
        verdict = Verdict(1.0 if self.plan.recipe.clip else None)
        run = counter.run | {weight_scale.KEY: 1.0}  # no path depends on it
        inputs = self._inputs(rules, counter.settle().step, run, verdict, None)
        inputs.totals = [np.ones((width, len(self.params))) for width in self._widths]
        paths = {}
        for owned, batcher in self._rounds:
            weights = self._weights(TensorList(self._locals))
            for index in self.ownership.assembled_here(owned) if self.ownership else ():
                whole = self._locals[index].new_empty(self.plan.entries[index].parameter.shape)
                weights["grad"][index] = weights["param"][index] = whole
            for index, (_, is_sparse) in self._gradients.kinds.items():
                if is_sparse:
                    weights["grad"][index] = self._locals[index].new_zeros(1).to_sparse()
            for job in batcher.jobs(weights, self.state, object(), self.shared):
                for task in job.tasks(weights, inputs):
                    paths.update(dict.fromkeys(task.job.indices, task.path))
        for index, owner in self.owners.items():
            paths[index] = f"{paths.get(index, 'elsewhere')}, on rank {owner}"
        return [paths.get(index, "none: it is empty") for index in range(len(self.params))]

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the parameters have their averages. Every rank must enter it."""
        return averages.swapped_in(self.plan, self.state, self._locals, self.params, self.ownership)

    def held_bytes(self) -> list[int]:
        """For each entry, how many bytes of its state are in this rank's memory."""
        return [
            sum(shards.local(x, x).nbytes for key, x in own.items() if key != "step")
            for own in self.state.own
        ]

    def _inputs(
        self, rules: Rules, step: int, run: State, verdict: Verdict, found: Measurements | None
    ) -> StepInputs:
        counts = self.state.counts.tolist()
        return StepInputs(self.plan.recipe, rules, step, counts, run, verdict, found)

    def _local(self, arrays: Iterable[Any]) -> list[Any]:
        found = list(arrays)
        for index in self.ownership.sharded if self.ownership else ():
            if found[index] is not None:
                found[index] = shards.local(found[index], self.params[index])
        return found

    def _weights(self, grads: TensorList) -> Weights:
        """Gather the tensors of this step, and check that no parameter's memory was freed."""
        params = TensorList(self._locals)
        if (memory := (params.addresses(), tensors.storage_sizes(params))) != self._memory:
            for entry, param in zip(self.plan.entries, params, strict=True):
                if not tensors.is_allocated(param):
                    raise ValueError(f"the memory of {entry.name} has been freed")
            if (shared := tensors.overlapping(params)) != self.shared:
                self.shared = shared
            self._memory = memory
        return {"grad": grads, "param": params, **self._extras}

    def _subset(self, indices: tuple[int, ...]) -> Subset:
        """The `Subset` for these entries, which is reused if they came together recently."""
        subset = self._subsets.pop(indices, None)
        if not (subset or self).still_fits():
            raise RuntimeError("the parameters were converted, moved or freed during the step")
        if subset is None:
            ((_, batcher),) = self._rounds
            subset = Subset(indices, self.plan, self._locals, batcher, self._compilation.fused)
        self._subsets[indices] = subset
        if len(self._subsets) > _SUBSETS:
            del self._subsets[next(iter(self._subsets))]
        return subset

    def _judge(
        self, grads: TensorList, measure: bool, norm: Any, overflowed: Tensor | None
    ) -> tuple[Any, Verdict]:
        """The norm, and the verdict: Python values on the CPU, and tensors on an accelerator."""
        recipe, clip = self.plan.recipe, norm is None
        if norm is None and (recipe.clip or recipe.guarded or measure):
            shares = self.ownership.shares if self.ownership else [1.0] * len(grads)
            squares = self._gradients.sum_of_squares(grads, shares)
            if self.ownership:
                squares = self.ownership.total(0.0 if squares is None else squares)[0]
            norm = xp.sqrt(squares)
        if norm is None and overflowed is None:
            return None, Verdict()
        device = (self._locals[0] if norm is None else norm).device
        if _kernels.on_host(device):
            norm = None if norm is None else norm.tolist()
            factor, ok = phases.judge(host, recipe, norm, clip)
            skip = (ok is not None and not ok) or bool(overflowed)
            return norm, Verdict(None if factor is None else float(factor), False if skip else None)
        factor, ok = phases.judge(xp, recipe, norm, clip)
        if overflowed is not None:
            ok = ~overflowed.to(device) if ok is None else ok & ~overflowed.to(device)
        return norm, Verdict(factor, ok)

    def _begin(
        self, rules: Rules, counter: StepCounter, diagnose: bool, verdict: Verdict, part: Part
    ) -> Progress:
        """Start a step by reading all that depends on the weights, before any of them changes."""
        step = counter.settle().step
        progress = Progress(rules, counter, step, Writer(self.workspace))
        found = Measurements(self.plan.entries, self._locals[0]) if diagnose else None
        progress.measurements = found
        if verdict.ok is False:
            return progress
        self.state.copy_parameters()
        run = with_weight_scale(self.plan, self._locals, counter.run, self.ownership)
        progress.inputs = self._inputs(rules, step, run, verdict, found)
        if self.plan.run_sharers:
            run = advance_run(self.plan, part.weights, progress.inputs, self._passes(part))
            progress.inputs = self._inputs(rules, step, run, verdict, found)
        if self._masks:
            self._masks.prepare(step, self._locals)
            progress.prunes = self._masks.is_due(step)
        return progress

    def _update(self, progress: Progress, part: Part, more_to_come: bool) -> None:
        present, params = part.present, self.params
        progress.present += present
        if inputs := progress.inputs:
            with progress:
                if self._masks:  # an owner writes to weights for which this rank has no gradient
                    self._masks.enforce(self._locals, None if self.ownership else present)
                if self._widths:
                    self._passes(part).find_totals(self._widths, inputs)
                for owned, batcher in part.rounds:
                    self._round(owned, batcher, part, inputs, progress, more_to_come)
                changed = params if len(present) == len(params) else [params[i] for i in present]
                torch.autograd.graph.increment_version(changed)
        if progress.measurements:
            progress.measurements.add_gradients(present, part.weights["grad"], self.owners)

    def _finish(self, progress: Progress, norm: Any, overflowed: Tensor | None) -> None:
        """Prune and count."""
        counter, step, recipe = progress.counter, progress.step, self.plan.recipe
        refreshes = failed = 0
        if inputs := progress.inputs:
            with progress:
                if recipe.average:
                    fused = set(progress.present) - self.owners.keys()
                    averages.move_the_rest(self.state, self._locals, fused, inputs)
                if masks := self._masks:
                    masks.enforce(self._locals, None)
                    if progress.prunes and (inputs.verdict.ok is None or inputs.verdict.ok):
                        masks.renew(step, self._locals)
                self.nonzero.count_shards()
                refreshes, failed = self._total(progress.failures)
            counter.run = inputs.run
        if progress.measurements:
            progress.measurements.complete(self._locals, self.ownership)
        counter.measurements = progress.measurements
        rate = float(recipe.rate(host, progress.rules(MAIN), step))
        rate *= weight_scale.factor(recipe, MAIN, counter.run)
        outcome = Outcome(norm, overflowed, refreshes, failed)
        counter.count(self.state.counts, progress.present, rate, outcome)

    def _passes(self, part: Part) -> Passes:
        known = part.weights, self.state, part.kinds, self.shared
        jobs = [job for _, batcher in part.rounds[:1] for job in batcher.flat_jobs(*known)]
        return Passes(jobs, part.weights, self.ownership, self._ready)

    def _round(
        self,
        owned: list[int],
        batcher: Batcher,
        part: Part,
        inputs: StepInputs,
        progress: Progress,
        more_to_come: bool,
    ) -> None:
        weights, writer = part.weights, progress.writer
        if self.ownership and owned:
            weights = self.ownership.assemble(weights, owned)
        jobs = batcher.jobs(weights, self.state, part.kinds, self.shared)
        tasks = [task for job in jobs for task in job.tasks(weights, inputs)]
        self._ready(tasks)
        for task in tasks:
            for staged in task.run(progress.failures):
                writer.add(staged)
                del staged  # or it would stay in memory while the next is computed
        writer.flush(more_to_come=more_to_come or bool(owned))
        if self.ownership and owned:
            self.ownership.share(weights["param"], self._locals, owned)

    def _ready(self, tasks: Sequence[Task]) -> None:
        """Upload the tables of an accelerator's tasks, and warn of those that are slow on CUDA."""
        remote = [task for task in tasks if not _kernels.on_host(task.job.like.device)]
        if not remote:
            return
        upload_tables([table for task in remote for table in task.tables])
        warned = self._compilation.warned
        for job, *_, reason in remote:
            if reason not in (None, NOT_FUSED, LAZY, *warned) and _kernels.takes_triton(
                job.like.device
            ):
                warned.add(str(reason))
                warnings.warn(
                    f"talweg updates {self.plan.entries[job.indices[0]].name} without a fused "
                    f"kernel, which is slower: {reason}. explain() shows each parameter's path.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _total(self, failures: list[Tensor]) -> tuple[Any, Any]:
        """The number of refreshes on all ranks, and of failed blocks."""
        failed = sum(x.to(failures[0].device) for x in failures)
        if self.ownership and any(self.plan.entries[i].preconditioned for i in self.owners):
            refreshes, failed = self.ownership.total(len(failures), failed)
            return refreshes, failed
        return len(failures), failed
