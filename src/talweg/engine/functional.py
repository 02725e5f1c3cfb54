"""The pure executor: a whole step as a function of arrays, for the frameworks that compile one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from talweg.clipping import global_norm
from talweg.engine import phases
from talweg.engine.buckets import Bucket, make_buckets
from talweg.engine.counters import Counters
from talweg.engine.plan import Plan
from talweg.engine.report import sparsity_stats
from talweg.engine.routing import Route
from talweg.engine.state import ArraySpec, run_state
from talweg.ops import Array, Ops
from talweg.pruning import masks as pruning
from talweg.rules.base import MatrixRule, Preconditioner, Rule, Scalars, State

Refresh = Callable[[State], tuple[State, Array]]
"""Takes and returns arrays whose first axis runs over the blocks of a bucket."""

Share = Callable[[Refresh], Refresh]
"""Divides a refresh among devices."""

_BUCKET_BYTES = 2**24


class OptimizerState(NamedTuple):
    """Everything that a run remembers.

    Attributes:
        counts: For each entry of the plan, how many updates it has had, in int32.
        arrays: For each entry, the arrays that `Entry.state` lists.
    """

    counters: Counters
    counts: Array
    arrays: list[State]

    def map(self, function: Callable[[Array], Any]) -> "OptimizerState":
        counters, counts = Counters(*map(function, self.counters)), function(self.counts)
        arrays = [{key: function(x) for key, x in table.items()} for table in self.arrays]
        return OptimizerState(counters, counts, arrays)

    def kept(self, xp: Ops, plan: Plan) -> dict[str, int]:
        """How many weights each mask keeps, by the name of its parameter."""
        with xp.wide_types():
            return {entry.name: int(xp.count(self.arrays[i]["mask"])) for i, entry in plan.pruned()}

    def stats(self, xp: Ops, plan: Plan) -> dict[str, Any]:
        sizes = {entry.name: math.prod(entry.parameter.shape) for _, entry in plan.pruned()}
        return self.counters.stats() | sparsity_stats(self.kept(xp, plan), sizes)


def state_specs(plan: Plan, real: str) -> OptimizerState:
    """An `ArraySpec` for each array of state. The counters that are not int32 are in `real`."""
    counts = ArraySpec((len(plan.entries),), "int32", 0)
    arrays = [dict(entry.state) for entry in plan.entries]
    return OptimizerState(Counters(**run_state(plan.recipe, real)), counts, arrays)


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
    narrow: bool = True,
) -> tuple[list[Array], OptimizerState]:
    """Clip, guard, update and prune: what to add to each parameter, and the next state.

    An array of state that this step cannot change is returned as the same object.

    Args:
        grads: Already reduced over replicas. None leaves a parameter, its state and its count.
        scale: Multiplies every rate.
        clipped_norm: The norm to report and guard by, if the gradients were clipped beforehand.
        share: Divides a refresh among devices.
        narrow: Give each delta its parameter's type, and not that of the arithmetic.
    """
    recipe, norm = plan.recipe, clipped_norm
    present = [i for i, grad in enumerate(grads) if grad is not None]
    if norm is None and present and (recipe.clip or recipe.guarded):
        norm = global_norm(xp, [grads[i] for i in present])
    verdict = phases.judge(xp, recipe, norm, clip=clipped_norm is None)
    now = _Step(xp, plan, grads, params, state, scale, verdict, share)
    now.update([i for i in present if plan.entries[i].stacks])
    now.prune()
    deltas = [
        xp.astype(now.delta(i), entry.parameter.dtype) if narrow else now.delta(i)
        for i, entry in enumerate(plan.entries)
    ]
    return deltas, OptimizerState(now.counters(norm), now.counts(), now.arrays)


def choose_masks(xp: Ops, plan: Plan, step: Array, weights: dict[int, Array]) -> list[Array]:
    """The masks of this step for the pruned entries, given their updated weights by index."""
    assert plan.recipe.prune is not None
    parameters = [plan.entries[index].parameter for index in weights]
    stored = [xp.astype(x, p.dtype) for x, p in zip(weights.values(), parameters, strict=True)]
    return pruning.choose(xp, plan.recipe.prune, step, stored, [p.layout for p in parameters])


class _Step:
    """One step under way: `update`, then `prune`, then take the `counters` and `counts`."""

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        grads: Sequence[Array],
        params: Sequence[Array],
        state: OptimizerState,
        scale: Array,
        verdict: phases.Verdict,
        share: Share,
    ) -> None:
        self.xp, self.plan, self.grads, self.params, self.state = xp, plan, grads, params, state
        self.scale, self.verdict, self.share = scale, verdict, share
        self.step = state.counters.step
        self.ok = self.step >= 0 if verdict.ok is None else verdict.ok
        self.refreshed, self.failures = self.step < 0, self.step * 0
        self.arrays = [dict(table) for table in state.arrays]
        self.deltas: dict[int, Array] = {}
        self._scalars: dict[tuple[Route, str], Scalars] = {}

    def param(self, index: int) -> Array:
        return self.xp.astype(self.params[index], self.plan.entries[index].dtype)

    def grad(self, index: int) -> Array:
        return self.verdict.clip(self.xp, self.grads[index], self.plan.entries[index].dtype)

    def delta(self, index: int) -> Array:
        if index in self.deltas:
            return self.deltas[index]
        entry = self.plan.entries[index]
        return self.xp.full(entry.parameter.shape, 0.0, entry.dtype)

    def rate(self, rule: Rule) -> Array:
        return self.plan.recipe.rate(self.xp, rule, self.step) * self.scale

    def scalars(self, indices: Sequence[int]) -> Scalars:
        """The scalars of one entry, or arrays (blocks, 1, 1) for the entries that own the blocks.

        A rule computes its scalars once, for the counts of all the entries together.
        """
        xp, recipe, entry = self.xp, self.plan.recipe, self.plan.entries[indices[0]]
        key = (entry.route, entry.dtype)
        if key not in self._scalars:
            rule = entry.route.follow(recipe, recipe.rule)
            c = phases.scalars(xp, rule, self.rate(rule), self.state.counts)
            self._scalars[key] = Scalars(**{k: _typed(xp, x, key[1]) for k, x in vars(c).items()})

        def pick(x: Array) -> Array:
            if len(set(indices)) == 1:
                return x[indices[0]]
            return xp.reshape(xp.take(x, indices), (-1, 1, 1))

        table = vars(self._scalars[key])
        return Scalars(**{name: pick(x) if _varies(x) else x for name, x in table.items()})

    def update(self, indices: Sequence[int]) -> None:
        xp, entries = self.xp, self.plan.entries
        views = {i: view for i in indices if (view := entries[i].view)}
        for i in (i for i in indices if i not in views):
            slots = {slot: self.arrays[i][key] for slot, key in entries[i].slots_of(0).items()}
            c = self.scalars([i])
            self.finish(i, *entries[i].rule.update(xp, self.grad(i), self.param(i), slots, c))

        def kind(i: int) -> Any:
            batched = isinstance(entries[i].rule, MatrixRule)
            return (entries[i].route, entries[i].dtype) if batched else i

        grads = {i: view.split(xp, self.grad(i)) for i, view in views.items()}
        params = {i: view.split(xp, self.param(i)) for i, view in views.items()}
        deltas: dict[int, list[Array]] = {i: [None] * len(grads[i]) for i in views}
        changed: dict[int, State] = {i: {} for i in views}
        for bucket in make_buckets(entries, views, kind, _BUCKET_BYTES):
            grad = xp.concat([grads[m.entry][m.stack] for m in bucket.members])
            param = xp.concat([params[m.entry][m.stack] for m in bucket.members])
            delta, slots = self.run(bucket, grad, param)
            for i, stack, blocks in bucket.members:
                deltas[i][stack], keys = delta[blocks], entries[i].slots_of(stack)
                changed[i] |= {keys[slot]: x[blocks] for slot, x in slots.items()}
        for i, view in views.items():
            self.finish(i, view.merge(xp, deltas[i]), changed[i])

    def run(self, bucket: Bucket, grad: Array, param: Array) -> tuple[Array, State]:
        """Apply a bucket's rule: the delta of its blocks, and the slots that change."""
        xp, entries = self.xp, self.plan.entries
        rule = entries[bucket.members[0].entry].rule
        tables = [
            {slot: self.arrays[i][key] for slot, key in entries[i].slots_of(stack).items()}
            for i, stack, _ in bucket.members
        ]
        old = {slot: xp.concat([table[slot] for table in tables]) for slot in tables[0]}
        c = self.scalars([i for i, _, span in bucket.members for _ in range(span.start, span.stop)])
        new = phases.observe(xp, rule, grad, old, c)
        if isinstance(rule, Preconditioner):
            for flags, due in _cases(c):
                new |= self.refresh(rule, old | new, Scalars(**vars(c) | flags), due & self.ok)
        delta, changed = rule.update(xp, grad, param, old | new, c)
        return delta, new | changed

    def refresh(self, rule: Preconditioner, state: State, c: Scalars, due: Array) -> State:
        """The slots that a refresh renews, which are as they were in the blocks not `due`."""
        xp, old = self.xp, {key: state[key] for key in rule.refreshed}
        # Scalars that differ by block travel with the slots, so that devices divide both alike.
        by_block = {f"scalar {name}": x for name, x in vars(c).items() if _varies(x)}

        def refresh(blocks: State) -> tuple[State, Array]:
            own = Scalars(**{name: blocks.get(f"scalar {name}", x) for name, x in vars(c).items()})
            return phases.refresh(xp, rule, {key: blocks[key] for key in state}, own)

        def renew() -> tuple[State, Array]:
            new, failed = self.share(refresh)(state | by_block)
            failures = xp.astype(xp.sum(xp.astype(failed & due, "int32")), "int32")
            return {key: xp.where(due, new[key], x) for key, x in old.items()}, failures

        wanted = ~xp.all(~due)
        new, failures = xp.cond(wanted, renew, lambda: (old, xp.full((), 0, "int32")))
        self.refreshed, self.failures = self.refreshed | wanted, self.failures + failures
        return new

    def finish(self, index: int, delta: Array, changed: State) -> None:
        """Note a parameter's delta and its changed arrays, unless the step is skipped."""
        xp, old = self.xp, self.arrays[index]
        stored_as = self.plan.entries[index].parameter.dtype
        delta, carry = phases.finish(
            xp, delta, self.param(index), stored_as, old.get("mask"), old.get("carry")
        )
        changed = changed if carry is None else changed | {"carry": carry}
        self.deltas[index] = self.verdict.keep(xp, delta, 0.0)
        old |= {key: self.verdict.keep(xp, x, old[key]) for key, x in changed.items()}

    def prune(self) -> None:
        """Choose new masks if they are due, and have the deltas take pruned weights to zero."""
        xp, prune, pruned = self.xp, self.plan.recipe.prune, dict(self.plan.pruned())
        if prune is None or not pruned:
            return

        def choose() -> list[Array]:
            moved = {i: self.param(i) + self.delta(i) for i in pruned}
            return choose_masks(xp, self.plan, self.step, moved)

        old = [self.arrays[i]["mask"] for i in pruned]
        due = self.ok & pruning.due(xp, prune, self.step)
        for i, mask in zip(pruned, xp.cond(due, choose, lambda: old), strict=True):
            self.arrays[i]["mask"] = mask
            self.deltas[i] = xp.where(mask | ~self.ok, self.delta(i), -self.param(i))

    def counters(self, norm: Array) -> Counters:
        xp, before = self.xp, self.state.counters
        real = xp.dtype(before.lr)
        lr = xp.astype(self.rate(self.plan.recipe.rule), real)
        norm = before.grad_norm if norm is None else xp.astype(norm, real)
        return before.after(xp, self.ok, lr, norm, self.refreshed, self.failures)

    def counts(self) -> Array:
        xp, before = self.xp, self.state.counts
        present = xp.astype(np.array([grad is not None for grad in self.grads], float), "int32")
        return self.verdict.keep(xp, before + present, before)


def _cases(c: Scalars) -> Iterator[tuple[dict[str, bool], Array]]:
    """Each way that a rule's flags can be set in a refresh, and the blocks that are due so.

    A rule branches on its flags, and the blocks of one bucket may need different branches.
    """
    names = [name for name, x in vars(c).items() if name != "refresh" and _is_flag(x)]
    for values in itertools.product((True, False), repeat=len(names)):
        flags, due = dict(zip(names, values, strict=True)), c.refresh
        for name, value in flags.items():
            due = due & (getattr(c, name) if value else ~getattr(c, name))
        yield flags | {"refresh": True}, due


def _varies(scalar: Array) -> bool:
    return len(getattr(scalar, "shape", ())) > 0


def _is_flag(scalar: Array) -> bool:
    return hasattr(scalar, "dtype") and scalar.dtype.name == "bool"


def _typed(xp: Ops, scalar: Array, dtype: str) -> Array:
    """A scalar that will not change the type of the arrays it meets."""
    plain = not hasattr(scalar, "dtype") or isinstance(scalar, float) or _is_flag(scalar)
    return scalar if plain else xp.astype(scalar, dtype)
