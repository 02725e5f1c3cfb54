"""The arithmetic that surrounds a rule in a step. Every driver runs it, or traces it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from talweg.engine import narrow
from talweg.engine.state import run_key
from talweg.ops import Array, Ops
from talweg.recipe import Recipe
from talweg.rules.base import Rule, Scalars, State


class Verdict(NamedTuple):
    """A step's clipping `factor`, and whether it is `ok` to apply. Either is None if unused."""

    factor: Array = None
    ok: Array = None

    def keep(self, xp: Ops, new: Array, old: Array) -> Array:
        """`new`, unless the step is skipped."""
        return new if self.ok is None else xp.where(self.ok, new, old)

    def clip(self, xp: Ops, grad: Array, dtype: str) -> Array:
        """The gradient as a rule should see it."""
        grad = xp.astype(grad, dtype)
        return grad if self.factor is None else grad * xp.astype(self.factor, dtype)


def judge(xp: Ops, recipe: Recipe, norm: Array, clip: bool) -> Verdict:
    """The verdict on gradients of this norm, which is None if it was not measured.

    `clip` is false for gradients that were clipped beforehand.
    """
    if norm is None:
        return Verdict()
    factor = recipe.clip.factor(xp, norm) if clip and recipe.clip else None
    return Verdict(factor, xp.isfinite(norm) if recipe.guarded else None)


def scalars(xp: Ops, rule: Rule, rate: Array, count: Array, run: State) -> Scalars:
    """A rule's scalars for a parameter that has had `count` updates, or for a vector of such.

    Its slots of the `run` are among them.
    """
    c = rule.with_settings(lr=rate).scalars(xp, count)
    vars(c).update({name: run[run_key(rule, name)] for name in rule.run_slots()})
    return c


def check_shared(rules: Sequence[Rule]) -> None:
    """Raise unless these rules, which share their slots of the run, would advance them alike."""
    for key in rules[0].shared_settings:
        values = [getattr(rule, key) for rule in rules]
        known = {x for x in values if isinstance(x, int | float | None)}
        if len(known) > 1:
            raise ValueError(
                f"all the parameters that take {rules[0].title} share its {key}, and groups or "
                f"overrides give it the values {', '.join(sorted(map(str, known)))}"
            )


def add_up(xp: Ops, rule: Rule, summands: Iterable[State], dtype: str) -> State:
    """Sum these parameters' summands into one number for each of the rule's run slots."""
    sums: State = dict.fromkeys(rule.run_slots(), 0.0)
    for table in summands:
        sums |= {name: sums[name] + xp.astype(xp.sum(x), dtype) for name, x in table.items()}
    return sums


def advance_run(xp: Ops, rule: Rule, sums: State, c: Scalars) -> State:
    """The slots of the run that a rule changes, by key, given its sums over all shards."""
    return {run_key(rule, name): x for name, x in rule.advance_run(xp, sums, c).items()}


def observe(xp: Ops, rule: Rule, grad: Array, state: State, c: Scalars) -> State:
    """The slots that change before a refresh."""
    return rule.observe(xp, grad, state, c) if rule.refreshed else {}


def refresh(xp: Ops, rule: Rule, state: State, c: Scalars) -> tuple[State, Array]:
    """A rule's refresh, in full precision: under TF32 no iterative root converges."""
    with xp.full_precision() as exact:
        return rule.refresh(exact, state, c)


def average(xp: Ops, old: Array, param: Array, delta: Array, stored_as: str, share: Array) -> Array:
    """The average of a parameter, moved by `share` of the way to the weight that will be stored."""
    weight = (
        param + delta if stored_as == xp.dtype(param) else xp.round_to(param + delta, stored_as)
    )
    return old + share * (weight - old)


def finish(
    xp: Ops, delta: Array, arrays: State, stored_as: str, codes: narrow.Codes, seed: Array
) -> tuple[Array, State]:
    """Apply the pruning mask and the Kahan carry to a delta. Return it, and the encoded new carry.

    The mask holds pruned weights at zero, and the carry is what rounding takes from the step.
    `arrays` has the "param" in the working type, and any "mask" and "carry". `stored_as` is the
    type that will round param + delta.
    """
    param = arrays["param"]
    if "carry" in arrays:
        code = codes.get("carry", narrow.Code())
        delta = delta + code.read(xp, arrays, "carry", xp.dtype(param))
    if "mask" in arrays:
        delta = xp.where(arrays["mask"], delta, -param)
    if "carry" not in arrays:
        return delta, {}
    rounded = xp.round_to(delta, stored_as)
    weight = xp.round_to(param + rounded, stored_as)
    carry = {"carry": delta - (weight - param)}
    return rounded, narrow.encode(xp, codes, {"param": weight}, carry, seed)
