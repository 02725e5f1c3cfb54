"""A whole step as a pure function of arrays, for the frameworks that compile one."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from talweg.clipping import global_norm
from talweg.engine import phases
from talweg.engine.phases import Verdict
from talweg.engine.plan import FORMAT_VERSION, Bucket, Entry, Plan
from talweg.engine.report import sparsity_stats
from talweg.engine.tally import Tally
from talweg.layout import Shape
from talweg.ops import Array, Ops, host
from talweg.pruning import masks as pruning
from talweg.rules.base import Preconditioner, Scalars, State

Refresh = Callable[[State, Scalars], tuple[State, Array]]


class RunState(NamedTuple):
    """Everything that a run remembers. Its keys name the format, parameters, rules and blocks."""

    format: dict[str, Array]
    tally: Tally
    slots: dict[str, State]
    masks: dict[str, Array]
    carries: dict[str, Array]

    def named(self) -> dict[str, Array]:
        """Every array, under a name that a person can read."""
        return {
            **{f"format {key}": x for key, x in self.format.items()},
            **self.tally._asdict(),
            **{f"{name} {key}": x for name, slots in self.slots.items() for key, x in slots.items()},
            **{f"{name} mask": x for name, x in self.masks.items()},
            **{f"{name} carry": x for name, x in self.carries.items()},
        }

    def map(self, function: Callable[[Array], Any]) -> "RunState":
        def each(table: dict[str, Array]) -> dict[str, Any]:
            return {key: function(x) for key, x in table.items()}

        head = each(self.format), Tally(*map(function, self.tally))
        slots = {name: each(slots) for name, slots in self.slots.items()}
        return RunState(*head, slots, each(self.masks), each(self.carries))

    def kept(self, xp: Ops) -> dict[str, int]:
        """How many weights each mask keeps."""
        return {name: int(xp.sum(xp.astype(mask, "int32"))) for name, mask in self.masks.items()}

    def stats(self, xp: Ops) -> dict[str, Any]:
        sizes = {name: functools.reduce(operator.mul, x.shape, 1) for name, x in self.masks.items()}
        return self.tally.stats() | sparsity_stats(self.kept(xp), sizes)


@dataclass(frozen=True)
class Blank:
    """An array yet to be made. `entry` is the index of the parameter that it belongs to alone."""

    shape: Shape
    dtype: str
    fill: Array
    entry: int | None = None


def blank_state(plan: Plan, real: str) -> RunState:
    """The state before the first step, with counts in int32 and other numbers in `real`."""
    first = Tally(lr=plan.recipe.rate(host, plan.recipe.rule, 0))
    tally = Tally(*(Blank((), "int32" if isinstance(x, int) else real, x) for x in first))
    slots = {}
    for bucket in plan.buckets:
        owner = bucket.members[0].entry if len(bucket.members) == 1 else None
        slots[bucket.name] = {
            key: Blank(slot.shape, bucket.first.dtype, slot.fill, owner)
            for key, slot in bucket.slots.items()
        }
    return RunState(
        format={f"version {FORMAT_VERSION}": Blank((), "int32", FORMAT_VERSION)},
        tally=tally,
        slots={name: state for name, state in slots.items() if state},
        masks={e.name: Blank(e.parameter.shape, "bool", True, i) for i, e in plan.pruned()},
        carries={
            entry.name: Blank(entry.parameter.shape, entry.dtype, 0.0, index)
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
    share: Callable[[Refresh], Refresh] = lambda refresh: refresh,
) -> tuple[list[Array], RunState]:
    """Clip, guard, update and prune: what to add to each parameter, and the next state.

    Args:
        grads: Already reduced over replicas. None leaves a parameter and its state alone.
        scale: Multiplies every rate.
        clipped_norm: The norm to report and guard by, if the gradients were clipped beforehand.
        share: Divides a refresh among devices.
    """
    recipe, count = plan.recipe, state.tally.step
    norm, verdict = _judge(xp, plan, grads, clipped_norm)
    wide = [xp.astype(x, entry.dtype) for x, entry in zip(params, plan.entries, strict=True)]

    @functools.cache
    def scalars(route: Any, dtype: str) -> Scalars:
        rule = route.follow(recipe, recipe.rule)
        c = phases.scalars(xp, rule, recipe.rate(xp, rule, count) * scale, count)
        return Scalars(**{key: _narrow(xp, x, dtype) for key, x in vars(c).items()})

    grad_stacks, param_stacks = [], []
    for entry, grad, param in zip(plan.entries, grads, wide, strict=True):
        seen = param * 0 if grad is None else verdict.clip(xp, grad, entry.dtype)
        grad_stacks.append(_split(xp, entry, seen))
        param_stacks.append(_split(xp, entry, param))

    slots = dict(state.slots)
    pieces: list[dict[int, Array]] = [{} for _ in plan.entries]
    refreshed, failures = count < 0, count * 0
    for bucket in plan.buckets:
        if all(grads[member.entry] is None for member in bucket.members):
            continue
        rule, c = bucket.first.rule, scalars(bucket.first.route, bucket.first.dtype)
        grad, param = (
            xp.concat([stacks[member.entry][member.stack] for member in bucket.members])
            for stacks in (grad_stacks, param_stacks)
        )
        old = slots.get(bucket.name, {})
        new = phases.observe(xp, rule, grad, old, c)
        if isinstance(rule, Preconditioner):
            renewed, failed = _refresh(xp, rule, old | new, c, share)
            new, refreshed, failures = new | renewed, refreshed | c.refresh, failures + failed
        delta, changed = rule.update(xp, grad, param, old | new, c)
        for member in bucket.members:
            alone = len(bucket.members) == 1
            pieces[member.entry][member.stack] = delta if alone else delta[member.blocks]
        for key, value in (new | changed).items():
            value = verdict.keep(xp, _only_present(xp, bucket, grads, value, old[key]), old[key])
            slots[bucket.name] = slots[bucket.name] | {key: value}

    deltas, carries = [], dict(state.carries)
    for entry, grad, param, parts in zip(plan.entries, grads, wide, pieces, strict=True):
        if grad is None or not parts:
            deltas.append(xp.full(entry.parameter.shape, 0.0, entry.dtype))
            continue
        delta = entry.view.merge(xp, [parts[i] for i in sorted(parts)]) if entry.view else parts[0]
        mask, carry = state.masks.get(entry.name), carries.get(entry.name)
        delta, new_carry = phases.finish(xp, delta, param, entry.parameter.dtype, mask, carry)
        deltas.append(verdict.keep(xp, delta, 0.0))
        if carry is not None:
            carries[entry.name] = verdict.keep(xp, new_carry, carry)

    ok = count >= 0 if verdict.ok is None else verdict.ok
    masks = _prune(xp, plan, state, ok, wide, deltas)
    real = xp.dtype(state.tally.lr)
    lr = xp.astype(recipe.rate(xp, recipe.rule, count) * scale, real)
    norm = state.tally.grad_norm if norm is None else xp.astype(norm, real)
    tally = state.tally.after(xp, ok, lr, norm, refreshed, failures)
    deltas = [xp.astype(x, e.parameter.dtype) for x, e in zip(deltas, plan.entries, strict=True)]
    return deltas, RunState(state.format, tally, slots, masks, carries)


def _judge(xp: Ops, plan: Plan, grads: Sequence[Array], norm: Array) -> tuple[Array, Verdict]:
    recipe, factor = plan.recipe, None
    present = [grad for grad in grads if grad is not None]
    if norm is None and present and (recipe.clip or recipe.guarded):
        norm = global_norm(xp, present)
        factor = recipe.clip and recipe.clip.factor(xp, norm)
    guarded = recipe.guarded and norm is not None
    return norm, Verdict(factor, xp.isfinite(norm) if guarded else None)


def _narrow(xp: Ops, scalar: Array, dtype: str) -> Array:
    """A scalar that will not change the type of the arrays it meets."""
    if isinstance(scalar, int | float) or xp.dtype(scalar) == "bool":
        return scalar
    return xp.astype(scalar, dtype)


def _split(xp: Ops, entry: Entry, x: Array) -> list[Array]:
    return entry.view.split(xp, x) if entry.view else [x]


def _refresh(
    xp: Ops, rule: Preconditioner, state: State, c: Scalars, share: Callable[[Refresh], Refresh]
) -> tuple[State, Array]:
    """The refreshed slots, as they are unless a refresh is due, and the number of failures."""

    def run() -> tuple[State, Array]:
        new, failed = share(functools.partial(rule.refresh, xp))(state, c)
        return {key: new[key] for key in rule.refreshed}, _count(failed)

    def _count(failed: Array) -> Array:
        return xp.astype(xp.sum(xp.astype(failed, "int32")), "int32")

    unchanged = {key: state[key] for key in rule.refreshed}
    return xp.cond(c.refresh, run, lambda: (unchanged, xp.full((), 0, "int32")))


def _only_present(xp: Ops, bucket: Bucket, grads: Sequence[Array], new: Array, old: Array) -> Array:
    """`new` for the blocks of parameters that have a gradient, and `old` for the others."""
    if all(grads[member.entry] is not None for member in bucket.members):
        return new
    return xp.concat([(old if grads[m.entry] is None else new)[m.blocks] for m in bucket.members])


def _prune(
    xp: Ops, plan: Plan, state: RunState, ok: Array, params: Sequence[Array], deltas: list[Array]
) -> dict[str, Array]:
    """The masks after this step. The deltas of newly pruned weights are changed in `deltas`."""
    prune, pruned, count = plan.recipe.prune, dict(plan.pruned()), state.tally.step
    if prune is None or not pruned:
        return state.masks

    def choose() -> list[Array]:
        weights = [xp.astype(params[i] + deltas[i], e.parameter.dtype) for i, e in pruned.items()]
        layouts = [entry.parameter.layout for entry in pruned.values()]
        return list(pruning.choose(xp, prune, count, weights, layouts))

    old = [state.masks[entry.name] for entry in pruned.values()]
    masks = xp.cond(ok & pruning.due(xp, prune, count), choose, lambda: old)
    for index, mask in zip(pruned, masks, strict=True):
        deltas[index] = xp.where(mask | ~ok, deltas[index], -params[index])
    return {entry.name: mask for entry, mask in zip(pruned.values(), masks, strict=True)}
