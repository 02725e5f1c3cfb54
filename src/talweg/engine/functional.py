"""The pure executor: a whole step as a function of arrays, for the frameworks that compile one."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from talweg.clipping import global_norm
from talweg.engine import merging, narrow, phases, weight_scale
from talweg.engine.batched import Refreshes, Share, make_chunks, update_bucket, varies
from talweg.engine.buckets import Bucket, make_buckets
from talweg.engine.counters import Counters
from talweg.engine.plan import Plan, Sharers
from talweg.engine.report import run_stats, sparsity_stats
from talweg.engine.routing import MAIN, Route
from talweg.engine.state import AVERAGE, OWN_ARRAYS, ArraySpec, codes_of, counter_specs, run_state
from talweg.engine.tally import RunState  # noqa: F401 (old pickles look for it here)
from talweg.ops import Array, Ops
from talweg.pruning import masks as pruning
from talweg.rules.base import Scalars, State


class OptimizerState(NamedTuple):
    """Everything that a run remembers.

    Attributes:
        counts: For each entry of the plan, how many updates it has had, in int32.
        arrays: For each entry, the arrays that `Entry.state` lists.
        run: The slots of the whole run, which `run_state` lists.
    """

    counters: Counters
    counts: Array
    arrays: list[State]
    run: State

    def map(self, function: Callable[[Array], Any]) -> "OptimizerState":
        counters, counts = Counters(*map(function, self.counters)), function(self.counts)
        run, *arrays = ({k: function(x) for k, x in t.items()} for t in (self.run, *self.arrays))
        return OptimizerState(counters, counts, arrays, run)

    def kept(self, xp: Ops, plan: Plan) -> dict[str, int]:
        """How many weights each mask keeps, by the name of its parameter."""
        with xp.wide_types():
            return {entry.name: int(xp.count(self.arrays[i]["mask"])) for i, entry in plan.pruned()}

    def stats(self, xp: Ops, plan: Plan) -> dict[str, Any]:
        sizes = {entry.name: math.prod(entry.parameter.shape) for _, entry in plan.pruned()}
        return (
            self.counters.stats() | run_stats(self.run) | sparsity_stats(self.kept(xp, plan), sizes)
        )


def state_specs(plan: Plan, real: str) -> OptimizerState:
    """An `ArraySpec` for each array of state. The run's floats are in `real`."""
    counts = ArraySpec((len(plan.entries),), "int32", 0)
    arrays = [dict(entry.state) for entry in plan.entries]
    run = dict(run_state(plan.recipe, real))
    return OptimizerState(counter_specs(plan.recipe, real), counts, arrays, run)


def initial_state(xp: Ops, plan: Plan, params: Sequence[Array]) -> OptimizerState:
    """The state before the first step, wherever `xp` puts new arrays."""
    specs = state_specs(plan, xp.widest_float())
    arrays = [
        {key: spec.initial(xp, param, entry.view) for key, spec in entry.state.items()}
        for entry, param in zip(plan.entries, params, strict=True)
    ]
    return specs._replace(arrays=[]).map(lambda spec: spec.initial(xp))._replace(arrays=arrays)


def step(
    xp: Ops,
    plan: Plan,
    grads: Sequence[Array],
    params: Sequence[Array],
    state: OptimizerState,
    *,
    scale: Array = 1.0,
    clipped_norm: Array = None,
    share: Share = lambda refresh: refresh,
    wide_deltas: bool = False,
    merged: bool = False,
    least_batch: int = 1,
) -> tuple[list[Array], OptimizerState]:
    """Clip, guard, update and prune: what to add to each parameter, and the next state.

    An array of state that this step cannot change is returned as the same object.

    Args:
        grads: Already reduced over replicas. None leaves a parameter, its state and its count.
        scale: Multiplies every rate.
        clipped_norm: The norm to report and guard by, if the gradients were clipped beforehand.
        share: Divides a refresh among devices.
        wide_deltas: Leave each delta in the type of the arithmetic, and not its parameter's.
        merged: The state's arrays come and go as `engine.merging` has them.
        least_batch: Parameters share a bucket only if this many have its shape of block.
    """
    recipe, norm = plan.recipe, clipped_norm
    present = [i for i, grad in enumerate(grads) if grad is not None]
    if norm is None and present and (recipe.clip or recipe.guarded):
        norm = global_norm(xp, [grads[i] for i in present])
    verdict = phases.judge(xp, recipe, norm, clip=clipped_norm is None)
    now = _Step(xp, plan, grads, params, state, scale, verdict, share, merged, least_batch)
    now.measure_weights()
    now.inherit_zeros()
    now.copy_parameters(present)
    for sharers in plan.run_sharers:
        now.advance_run(sharers)
    now.update([i for i in present if plan.entries[i].stacks])
    now.prune()
    if recipe.average:
        now.average()
    deltas = [
        now.delta(i) if wide_deltas else xp.astype(now.delta(i), entry.parameter.dtype)
        for i, entry in enumerate(plan.entries)
    ]
    return deltas, OptimizerState(now.counters(norm), now.counts(), now.arrays, now.run)


def moved_average(
    xp: Ops, plan: Plan, old: OptimizerState, index: int, param: Array, delta: Array, mask: Array
) -> Array:
    """An entry's average after a step that adds `delta` to it and leaves it with `mask`."""
    assert plan.recipe.average is not None
    entry = plan.entries[index]
    share = xp.astype(plan.recipe.average.share(xp, old.counters.step), entry.dtype)
    param, delta = xp.astype(param, entry.dtype), xp.astype(delta, entry.dtype)
    before = xp.where(xp.take([old.counts], index)[0] == 0, param, old.arrays[index][AVERAGE])
    new = phases.average(xp, before, param, delta, entry.parameter.dtype, share)
    return new if mask is None else xp.where(mask, new, 0.0)


def choose_masks(xp: Ops, plan: Plan, step: Array, weights: dict[int, Array]) -> list[Array]:
    """The masks of this step for the pruned entries, given their updated weights by index."""
    assert plan.recipe.prune is not None
    parameters = [plan.entries[index].parameter for index in weights]
    stored = [xp.astype(x, p.dtype) for x, p in zip(weights.values(), parameters, strict=True)]
    return pruning.choose(xp, plan.recipe.prune, step, stored, [p.layout for p in parameters])


def inherited_masks(xp: Ops, plan: Plan, weights: dict[int, Array]) -> list[Array]:
    """The masks with which the pruned entries start, given their weights by index."""
    assert plan.recipe.prune is not None
    layouts = [plan.entries[index].parameter.layout for index in weights]
    return pruning.inherit(xp, plan.recipe.prune, list(weights.values()), layouts)


class _Update(NamedTuple):
    """The result of updating some parameters: a delta and new slots for each, by its index."""

    deltas: dict[int, Array]
    slots: dict[int, State]
    refreshes: Refreshes


@dataclass
class _Step:
    """One step under way. `step` calls its phases in their order."""

    xp: Ops
    plan: Plan
    grads: Sequence[Array]
    params: Sequence[Array]
    state: OptimizerState
    scale: Array
    verdict: phases.Verdict
    share: Share
    merged: bool
    least_batch: int

    def __post_init__(self) -> None:
        self.step = self.state.counters.step
        self.ok = self.step >= 0 if self.verdict.ok is None else self.verdict.ok
        self.refreshes = Refreshes.none(self.xp)
        self.arrays = [dict(table) for table in self.state.arrays]
        self.run = dict(self.state.run)
        self.deltas: dict[int, Array] = {}
        self.scalars: dict[tuple[Route, str], Scalars] = {}

    def param(self, index: int) -> Array:
        return self.xp.astype(self.params[index], self.plan.entries[index].dtype)

    def grad(self, index: int) -> Array:
        return self.verdict.clip(self.xp, self.grads[index], self.plan.entries[index].dtype)

    def delta(self, index: int) -> Array:
        if index in self.deltas:
            return self.deltas[index]
        entry = self.plan.entries[index]
        return self.xp.full(entry.parameter.shape, 0.0, entry.dtype)

    def rate(self, route: Route) -> Array:
        recipe = self.plan.recipe
        rate = recipe.rate(self.xp, route.follow(recipe, recipe.rule), self.step) * self.scale
        return rate * weight_scale.factor(recipe, route, self.run) if recipe.auto_rate else rate

    def kind(self, index: int) -> tuple[Route, str]:
        """Entries of one kind have one rule, apart from its `lr_scale`, and one working type."""
        return self.plan.entries[index].route.unscaled, self.plan.entries[index].dtype

    def specs(self, index: int) -> merging.Specs:
        entry = self.plan.entries[index]
        return merging.merge_specs(entry.state, entry.view) if self.merged else entry.state

    def stored_slots(self, index: int) -> State:
        return {key: x for key, x in self.arrays[index].items() if key not in OWN_ARRAYS}

    def slots(self, index: int) -> State:
        """An entry's slots as its rule sees them, with narrow ones decoded."""
        codes, work = codes_of(self.specs(index)), self.plan.entries[index].dtype
        return narrow.decode(self.xp, codes, self.stored_slots(index), work)

    def encoded(self, index: int, slots: State) -> State:
        """Encode an entry's new slots for storage, which rounds the narrow ones."""
        codes, arrays = codes_of(self.specs(index)), self.arrays[index]
        return self.stored(index, narrow.encode(self.xp, codes, arrays, slots, self.seed(index)))

    def stored(self, index: int, new: State) -> State:
        """Convert an entry's new arrays to the types of those that they replace."""
        xp, old = self.xp, self.arrays[index]
        if not self.plan.entries[index].codes:
            return new
        return {key: xp.astype(x, xp.dtype(old[key])) for key, x in new.items()}

    def seed(self, index: int) -> Array:
        """The seed for rounding an entry's narrow state, or None if it has no narrow state."""
        xp, counts = self.xp, self.state.counts
        if not self.plan.entries[index].codes:
            return None
        return xp.take([narrow.seeds(counts, xp.arange(len(self.plan.entries), counts))], index)[0]

    def measure_weights(self) -> None:
        """In the first step, measure the rms of the weights that an `auto_rate` follows."""
        if (known := self.run.get(weight_scale.KEY)) is None:
            return
        xp, parameters, real = self.xp, self.plan.parameters, self.xp.dtype(known)
        measure = functools.partial(weight_scale.measure, xp, parameters, self.params, real)
        self.run[weight_scale.KEY] = xp.cond(self.ok & (known == 0), measure, lambda: known)

    def inherit_zeros(self) -> None:
        """Before the first update, mask the weights that came in as zeros."""
        prune, weights = self.plan.recipe.prune, {i: self.params[i] for i, _ in self.plan.pruned()}
        if prune and weights and pruning.inherits(prune):
            inherit = functools.partial(inherited_masks, self.xp, self.plan, weights)
            self.renew_masks(self.step == 0, inherit)

    def copy_parameters(self, indices: Sequence[int]) -> None:
        """At a parameter's first update, fill the slots that start as a copy of it.

        The copy is not taken earlier, since weights may be loaded after the state was made.
        """
        xp, entries = self.xp, self.plan.entries
        for i in indices:
            for key, spec in self.specs(i).items():
                if spec.is_copy and spec.slot:
                    copy = spec.initial(xp, self.params[i], entries[i].view)
                    old = self.arrays[i][key]
                    self.arrays[i][key] = xp.where(self.state.counts[i] == 0, copy, old)

    def renew_masks(self, due: Array, choose: Callable[[], list[Array]]) -> None:
        tables = [self.arrays[i] for i, _ in self.plan.pruned()]
        masks = self.xp.cond(self.ok & due, choose, lambda: [table["mask"] for table in tables])
        for table, mask in zip(tables, masks, strict=True):
            table["mask"] = mask

    def advance_run(self, sharers: Sharers) -> None:
        """Advance the slots of the run that these entries share."""
        xp, entries, first = self.xp, self.plan.entries, sharers.indices[0]
        self.compute_scalars(sharers.indices)

        def summands(i: int) -> State:
            slots, c = {} if entries[i].view else self.slots(i), self.scalars_for([i])
            return entries[i].rule.summands(xp, self.grad(i), self.param(i), slots, c)

        rule, real = entries[first].rule, xp.dtype(self.state.counters.lr)
        present = (i for i in sharers.indices if self.grads[i] is not None)
        sums = phases.add_up(xp, rule, map(summands, present), real)
        rate = functools.reduce(xp.maximum, (xp.real(self.rate(x)) for x in sharers.routes))
        c = _typed(xp, phases.scalars(xp, rule, rate, self.state.counts[first], self.run), real)
        for key, x in phases.advance_run(xp, rule, sums, c).items():
            self.run[key] = self.verdict.keep(xp, xp.astype(x, real), self.run[key])

    def update(self, indices: Sequence[int]) -> None:
        """Apply the rule of each of these entries."""
        xp, entries = self.xp, self.plan.entries
        self.compute_scalars(indices)
        matrices = []
        for i in indices:
            if entries[i].batched:
                matrices.append(i)
            elif entries[i].view:
                self.finish(self.update_chunk([i]))
            else:
                inputs = self.grad(i), self.param(i), self.slots(i), self.scalars_for([i])
                delta, changed = entries[i].rule.update(xp, *inputs)
                self.finish_one(i, delta, self.encoded(i, changed))
        accelerated = any(xp.on_accelerator(self.params[i]) for i in matrices)
        chunks = make_chunks(entries, matrices, accelerated)
        if accelerated or len(chunks) == 1:
            for chunk in chunks:
                self.finish(self.update_chunk(chunk))
        else:
            self.update_in_turn(chunks)

    def update_in_turn(self, chunks: Sequence[Sequence[int]]) -> None:
        """Update the chunks strictly one after another, which bounds the memory on a CPU.

        XLA would start all of them at once, and hold all their temporaries. So each chunk runs in a
        branch whose condition comes out of the branch before. An accelerator would stall at each
        condition, and does not take this path.
        """
        xp, go = self.xp, self.ok

        def take(chunk: Sequence[int]) -> tuple[Array, _Update]:
            return xp.full((), True, "bool"), self.update_chunk(chunk)

        def skip(chunk: Sequence[int]) -> tuple[Array, _Update]:
            deltas = {i: self.delta(i) for i in chunk}
            slots = {i: self.stored_slots(i) for i in chunk}
            return xp.full((), False, "bool"), _Update(deltas, slots, Refreshes.none(xp))

        for chunk in chunks:
            go, update = xp.cond(go, functools.partial(take, chunk), functools.partial(skip, chunk))
            # The branch has guarded these slots, so XLA need not keep the old ones to choose from.
            for i, slots in update.slots.items():
                self.arrays[i] |= slots
            self.finish(update._replace(slots={}))

    def update_chunk(self, chunk: Sequence[int]) -> _Update:
        """Cut these parameters into blocks, update the blocks by bucket, and join the results."""
        xp, entries, refreshes = self.xp, self.plan.entries, Refreshes.none(self.xp)
        views = {i: view for i in chunk if (view := entries[i].view)}
        grads = {i: view.split(xp, self.grad(i)) for i, view in views.items()}
        params = {i: view.split(xp, self.param(i)) for i, view in views.items()}
        slots = {i: self.slots(i) for i in chunk}
        if self.merged:
            slots = {i: merging.split(xp, entries[i].state, views[i], slots[i]) for i in chunk}
        deltas = {i: [None] * len(entries[i].stacks) for i in chunk}
        for bucket in self.buckets(chunk):
            members = bucket.members
            keys = [(i, entries[i].slots_of(stack)) for i, stack, _ in members]
            names = entries[members[0].entry].slots[members[0].stack]
            delta, new, more = update_bucket(
                xp,
                entries[members[0].entry].rule,
                xp.concat([grads[i][stack] for i, stack, _ in members]),
                xp.concat([params[i][stack] for i, stack, _ in members]),
                {slot: xp.concat([slots[i][key[slot]] for i, key in keys]) for slot in names},
                self.scalars_for([i for i, _, at in members for _ in range(at.start, at.stop)]),
                self.ok,
                self.share,
            )
            refreshes = refreshes.plus(more)
            for (i, stack, blocks), (_, key) in zip(members, keys, strict=True):
                deltas[i][stack] = delta[blocks]
                slots[i] |= {key[slot]: x[blocks] for slot, x in new.items()}
        if self.merged:
            slots = {i: merging.merge(xp, entries[i].state, views[i], slots[i]) for i in chunk}
        slots = {i: self.encoded(i, slots[i]) for i in chunk}
        return _Update({i: views[i].merge(xp, deltas[i]) for i in chunk}, slots, refreshes)

    def buckets(self, chunk: Sequence[int]) -> list[Bucket]:
        """Sort a chunk's stacks into buckets. The chunk is bounded, so they need no limit."""
        entries = self.plan.entries
        alike = Counter(entries[i].stacks[0][1:] for i in chunk)

        def kind(i: int) -> Hashable:
            return self.kind(i) if alike[entries[i].stacks[0][1:]] >= self.least_batch else i

        return make_buckets(entries, chunk, kind, sys.maxsize)

    def compute_scalars(self, indices: Sequence[int]) -> None:
        """Compute the scalars of these entries' rules.

        Each rule is called once, on the vector of all counts, so that it is compiled only once.
        """
        xp, recipe = self.xp, self.plan.recipe
        scales = np.array([entry.route.lr_scale for entry in self.plan.entries], float)
        for route, dtype in dict.fromkeys(map(self.kind, indices)):
            rule = route.follow(recipe, recipe.rule)
            rate = self.rate(route)
            rate = xp.real(rate) * xp.real(scales) if (scales != 1).any() else rate
            c = phases.scalars(xp, rule, rate, self.state.counts, self.run)
            self.scalars[route, dtype] = _typed(xp, c, dtype)

    def scalars_for(self, owners: Sequence[int]) -> Scalars:
        """The scalars for a block of each of these entries, as (blocks, 1, 1) if they differ."""
        xp, table = self.xp, vars(self.scalars[self.kind(owners[0])])
        varying = {name: x for name, x in table.items() if varies(x)}
        if len(set(owners)) == 1:
            picked = xp.take(list(varying.values()), owners[0])
        else:
            picked = [xp.reshape(x, (-1, 1, 1)) for x in xp.take(list(varying.values()), owners)]
        return Scalars(**table | dict(zip(varying, picked, strict=True)))

    def finish(self, update: _Update) -> None:
        self.refreshes = self.refreshes.plus(update.refreshes)
        for i, delta in update.deltas.items():
            self.finish_one(i, delta, update.slots.get(i, {}))

    def finish_one(self, index: int, delta: Array, changed: State) -> None:
        """Note a parameter's delta and its changed arrays, unless the step is skipped."""
        xp, arrays, entry = self.xp, self.arrays[index], self.plan.entries[index]
        weights, stored_as = arrays | {"param": self.param(index)}, entry.parameter.dtype
        delta, carry = phases.finish(xp, delta, weights, stored_as, entry.codes, self.seed(index))
        changed = changed | self.stored(index, carry)
        self.deltas[index] = self.verdict.keep(xp, delta, 0.0)
        arrays |= {key: self.verdict.keep(xp, x, arrays[key]) for key, x in changed.items()}

    def prune(self) -> None:
        """Choose new masks if they are due, and have the deltas take pruned weights to zero."""
        xp, prune, pruned = self.xp, self.plan.recipe.prune, dict(self.plan.pruned())
        if prune is None or not pruned:
            return

        def choose() -> list[Array]:
            moved = {i: self.param(i) + self.delta(i) for i in pruned}
            return choose_masks(xp, self.plan, self.step, moved)

        self.renew_masks(pruning.due(xp, prune, self.step), choose)
        for i in pruned:
            stays = self.arrays[i]["mask"] | ~self.ok
            self.deltas[i] = xp.where(stays, self.delta(i), -self.param(i))

    def average(self) -> None:
        """Move each parameter's average, including those that had no gradient in this step."""
        xp, plan = self.xp, self.plan
        for i, arrays in enumerate(self.arrays):
            weights = self.params[i], self.delta(i), arrays.get("mask")
            new = moved_average(xp, plan, self.state, i, *weights)
            arrays[AVERAGE] = self.verdict.keep(xp, new, arrays[AVERAGE])

    def counters(self, norm: Array) -> Counters:
        xp, before = self.xp, self.state.counters
        real = xp.dtype(before.lr)
        lr = xp.astype(self.rate(MAIN), real)
        norm = before.grad_norm if norm is None else xp.astype(norm, real)
        return before.after(xp, self.ok, lr, norm, *self.refreshes)

    def counts(self) -> Array:
        xp, before = self.xp, self.state.counts
        present = xp.astype(np.array([grad is not None for grad in self.grads], float), "int32")
        return self.verdict.keep(xp, before + present, before)


def _typed(xp: Ops, c: Scalars, dtype: str) -> Scalars:
    """Cast the scalars to `dtype`, so that they do not widen the arrays that they meet."""

    def typed(x: Array) -> Array:
        weak = isinstance(x, float) or not hasattr(x, "dtype") or xp.dtype(x) == "bool"
        return x if weak else xp.astype(x, dtype)

    return Scalars(**{name: typed(x) for name, x in vars(c).items()})
