"""A whole step as a pure function of arrays, for the frameworks that compile one."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from talweg.clipping import global_norm
from talweg.engine import phases
from talweg.engine.counters import Counters
from talweg.engine.phases import Verdict
from talweg.engine.plan import Bucket, Entry, Plan
from talweg.engine.report import sparsity_stats
from talweg.engine.routing import Route
from talweg.engine.state import FORMAT_VERSION
from talweg.layout import Shape
from talweg.ops import Array, Ops, host
from talweg.pruning import masks as pruning
from talweg.rules.base import Preconditioner, Rule, Scalars, State

Refresh = Callable[[State, Scalars], tuple[State, Array]]
Share = Callable[[Refresh], Refresh]
"""Divides a refresh among devices."""


class RunState(NamedTuple):
    """Everything that a run remembers. Its keys name the format, parameters, rules and blocks.

    The tables are flat: a dict for each parameter would slow every call of a jitted step.
    """

    format: dict[str, Array]
    tally: Counters
    slots: dict[str, Array]
    masks: dict[str, Array]
    carries: dict[str, Array]

    def named(self) -> dict[str, Array]:
        """Every array, under a name that a person can read."""
        return {
            **{f"format {key}": x for key, x in self.format.items()},
            **self.tally._asdict(),
            **self.slots,
            **{f"{name} mask": x for name, x in self.masks.items()},
            **{f"{name} carry": x for name, x in self.carries.items()},
        }

    def map(self, function: Callable[[Array], Any]) -> "RunState":
        def each(table: dict[str, Array]) -> dict[str, Any]:
            return {key: function(x) for key, x in table.items()}

        head = each(self.format), Counters(*map(function, self.tally))
        return RunState(*head, each(self.slots), each(self.masks), each(self.carries))

    def of(self, bucket: Bucket) -> State:
        """A bucket's state, as its rule takes it."""
        return {key: self.slots[_slot_name(bucket, key)] for key in bucket.slots}

    def kept(self, xp: Ops) -> dict[str, int]:
        """How many weights each mask keeps."""
        return {name: int(xp.sum(xp.astype(mask, "int32"))) for name, mask in self.masks.items()}

    def stats(self, xp: Ops) -> dict[str, Any]:
        sizes = {name: functools.reduce(operator.mul, x.shape, 1) for name, x in self.masks.items()}
        return self.tally.stats() | sparsity_stats(self.kept(xp), sizes)


@dataclass(frozen=True)
class Blank:
    """An array yet to be made. `entries` are the indices of the parameters that it serves."""

    shape: Shape
    dtype: str
    fill: Array
    entries: tuple[int, ...] = ()

    @property
    def entry(self) -> int | None:
        """The parameter that it belongs to alone, if there is one."""
        return self.entries[0] if len(self.entries) == 1 else None


def blank_state(plan: Plan, real: str) -> RunState:
    """The state before the first step, with counts in int32 and other numbers in `real`."""
    first = Counters(lr=plan.recipe.rate(host, plan.recipe.rule, 0))
    tally = Counters(*(Blank((), "int32" if isinstance(x, int) else real, x) for x in first))
    slots = {}
    for bucket in plan.buckets:
        owners = tuple(member.entry for member in bucket.members)
        for key, slot in bucket.slots.items():
            blank = Blank(slot.shape, bucket.first.dtype, slot.fill, owners)
            slots[_slot_name(bucket, key)] = blank
    return RunState(
        format={f"version {FORMAT_VERSION}": Blank((), "int32", FORMAT_VERSION)},
        tally=tally,
        slots=slots,
        masks={e.name: Blank(e.parameter.shape, "bool", True, (i,)) for i, e in plan.pruned()},
        carries={
            entry.name: Blank(entry.parameter.shape, entry.dtype, 0.0, (index,))
            for index, entry in enumerate(plan.entries)
            if entry.compensated
        },
    )


def step(
    xp: Ops,
    plan: Plan,
    grads: Sequence[Array],
    params: Sequence[Array],
    state: RunState,
    *,
    scale: Array = 1.0,
    clipped_norm: Array = None,
    share: Share = lambda refresh: refresh,
    narrow: bool = True,
) -> tuple[list[Array], RunState]:
    """Clip, guard, update and prune: what to add to each parameter, and the next state.

    Args:
        grads: Already reduced over replicas. None leaves a parameter and its state alone.
        scale: Multiplies every rate.
        clipped_norm: The norm to report and guard by, if the gradients were clipped beforehand.
        share: Divides a refresh among devices.
        narrow: Give each delta its parameter's type, and not that of the arithmetic.
    """
    norm, verdict = _judge(xp, plan, grads, clipped_norm)
    now = _Step(xp, plan, grads, params, state, scale, verdict, share)
    slots = dict(state.slots)
    for bucket in plan.buckets:
        slots |= {_slot_name(bucket, key): x for key, x in now.run(bucket).items()}
    deltas, carries = now.finish()
    deltas, masks = now.prune(deltas)
    if narrow:
        pairs = zip(deltas, plan.entries, strict=True)
        deltas = [xp.astype(delta, entry.parameter.dtype) for delta, entry in pairs]
    return deltas, RunState(state.format, now.tally(norm), slots, masks, carries)


class _Step:
    """One step under way: `run` each bucket, then `finish`, `prune` and take the `tally`."""

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        grads: Sequence[Array],
        params: Sequence[Array],
        state: RunState,
        scale: Array,
        verdict: Verdict,
        share: Share,
    ) -> None:
        self.xp, self.plan, self.state = xp, plan, state
        self.scale, self.verdict, self.share = scale, verdict, share
        self.count = state.tally.step
        self.ok = self.count >= 0 if verdict.ok is None else verdict.ok
        self.refreshed, self.failures = self.count < 0, self.count * 0
        self.present = [grad is not None for grad in grads]
        self.params, self.param_stacks, self.grad_stacks = [], [], []
        for entry, grad, param in zip(plan.entries, grads, params, strict=True):
            wide = xp.astype(param, entry.dtype)
            seen = wide * 0 if grad is None else verdict.clip(xp, grad, entry.dtype)
            self.params.append(wide)
            self.param_stacks.append(_split(xp, entry, wide))
            self.grad_stacks.append(_split(xp, entry, seen))
        self.delta_stacks: dict[tuple[int, int], Array] = {}
        self._scalars: dict[tuple[Route, str], Scalars] = {}

    def run(self, bucket: Bucket) -> State:
        """Apply a bucket's rule: note its members' deltas, and return the slots that change."""
        xp, members, old = self.xp, bucket.members, self.state.of(bucket)
        if not any(self.present[member.entry] for member in members):
            return {}
        rule, c = bucket.first.rule, self.scalars(bucket.first)
        grad = xp.concat([self.grad_stacks[member.entry][member.stack] for member in members])
        param = xp.concat([self.param_stacks[member.entry][member.stack] for member in members])
        new = phases.observe(xp, rule, grad, old, c)
        if isinstance(rule, Preconditioner):
            new = new | self.refresh(rule, old | new, c)
        delta, changed = rule.update(xp, grad, param, old | new, c)
        for member in members:
            part = delta if len(members) == 1 else delta[member.blocks]
            self.delta_stacks[member.entry, member.stack] = part
        return {key: self.commit(bucket, x, old[key]) for key, x in (new | changed).items()}

    def scalars(self, entry: Entry) -> Scalars:
        """Computed once for all the entries with this one's rule and type."""
        xp, recipe, key = self.xp, self.plan.recipe, (entry.route, entry.dtype)
        if key not in self._scalars:
            rule = entry.route.follow(recipe, recipe.rule)
            c = phases.scalars(xp, rule, self.rate(rule), self.count)
            typed = {name: _typed(xp, x, entry.dtype) for name, x in vars(c).items()}
            self._scalars[key] = Scalars(**typed)
        return self._scalars[key]

    def rate(self, rule: Rule) -> Array:
        return self.plan.recipe.rate(self.xp, rule, self.count) * self.scale

    def refresh(self, rule: Preconditioner, state: State, c: Scalars) -> State:
        """The slots that a refresh renews, which are as they were unless one is due."""
        xp = self.xp

        def renew() -> tuple[State, Array]:
            new, failed = self.share(functools.partial(phases.refresh, xp, rule))(state, c)
            failures = xp.astype(xp.sum(xp.astype(failed, "int32")), "int32")
            return {key: new[key] for key in rule.refreshed}, failures

        def leave() -> tuple[State, Array]:
            return {key: state[key] for key in rule.refreshed}, xp.full((), 0, "int32")

        due = c.refresh & self.ok
        new, failures = xp.cond(due, renew, leave)
        self.refreshed, self.failures = self.refreshed | due, self.failures + failures
        return new

    def commit(self, bucket: Bucket, new: Array, old: Array) -> Array:
        """`new`, but `old` in a skipped step and for the blocks that had no gradient."""
        if not all(self.present[member.entry] for member in bucket.members):
            parts = [(new if self.present[m.entry] else old)[m.blocks] for m in bucket.members]
            new = self.xp.concat(parts)
        return self.verdict.keep(self.xp, new, old)

    def finish(self) -> tuple[list[Array], dict[str, Array]]:
        """Each parameter's delta in its own shape, and the next Kahan carries."""
        xp, deltas, carries = self.xp, [], dict(self.state.carries)
        for index, entry in enumerate(self.plan.entries):
            if not (self.present[index] and entry.stacks):
                deltas.append(xp.full(entry.parameter.shape, 0.0, entry.dtype))
                continue
            stacks = [self.delta_stacks[index, stack] for stack in range(len(entry.stacks))]
            delta = entry.view.merge(xp, stacks) if entry.view else stacks[0]
            param, stored_as = self.params[index], entry.parameter.dtype
            mask, carry = self.state.masks.get(entry.name), carries.get(entry.name)
            delta, new_carry = phases.finish(xp, delta, param, stored_as, mask, carry)
            deltas.append(self.verdict.keep(xp, delta, 0.0))
            if carry is not None:
                carries[entry.name] = self.verdict.keep(xp, new_carry, carry)
        return deltas, carries

    def prune(self, deltas: list[Array]) -> tuple[list[Array], dict[str, Array]]:
        """The deltas that also take newly pruned weights to zero, and the next masks."""
        xp, prune, pruned = self.xp, self.plan.recipe.prune, dict(self.plan.pruned())
        if prune is None or not pruned:
            return deltas, self.state.masks

        def choose() -> list[Array]:
            moved = ((self.params[i] + deltas[i], entry) for i, entry in pruned.items())
            weights = [xp.astype(x, entry.parameter.dtype) for x, entry in moved]
            layouts = [entry.parameter.layout for entry in pruned.values()]
            return pruning.choose(xp, prune, self.count, weights, layouts)

        old = [self.state.masks[entry.name] for entry in pruned.values()]
        due = self.ok & pruning.due(xp, prune, self.count)
        masks = dict(zip(pruned, xp.cond(due, choose, lambda: old), strict=True))
        zeroing = [
            xp.where(masks[i] | ~self.ok, delta, -self.params[i]) if i in masks else delta
            for i, delta in enumerate(deltas)
        ]
        return zeroing, {pruned[i].name: mask for i, mask in masks.items()}

    def tally(self, norm: Array) -> Counters:
        xp, before = self.xp, self.state.tally
        real = xp.dtype(before.lr)
        lr = xp.astype(self.rate(self.plan.recipe.rule), real)
        norm = before.grad_norm if norm is None else xp.astype(norm, real)
        return before.after(xp, self.ok, lr, norm, self.refreshed, self.failures)


def _slot_name(bucket: Bucket, key: str) -> str:
    return f"{bucket.name} {key}"


def _judge(xp: Ops, plan: Plan, grads: Sequence[Array], norm: Array) -> tuple[Array, Verdict]:
    recipe, factor = plan.recipe, None
    present = [grad for grad in grads if grad is not None]
    if norm is None and present and (recipe.clip or recipe.guarded):
        norm = global_norm(xp, present)
        factor = recipe.clip and recipe.clip.factor(xp, norm)
    guarded = recipe.guarded and norm is not None
    return norm, Verdict(factor, xp.isfinite(norm) if guarded else None)


def _typed(xp: Ops, scalar: Array, dtype: str) -> Array:
    """A scalar that will not change the type of the arrays it meets."""
    if isinstance(scalar, int | float) or xp.dtype(scalar) == "bool":
        return scalar
    return xp.astype(scalar, dtype)


def _split(xp: Ops, entry: Entry, x: Array) -> list[Array]:
    return entry.view.split(xp, x) if entry.view else [x]
