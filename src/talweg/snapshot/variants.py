"""The options of a rule that change what its slots mean, and not only their numbers."""

import re
from typing import TYPE_CHECKING

from talweg.rules.base import Rule

if TYPE_CHECKING:
    from talweg.snapshot.records import Record

RATE_IN_MOMENTUM = "rate_in_momentum"
"""The momentum sums lr·g, as in Keras, and not g."""

CORRECTED_MAXIMUM = "max_of='corrected'"
"""AMSGrad's maximum is that of the corrected v, as in optax, and not of the raw one."""


def variant_of(rule: Rule) -> str:
    """One of the above, or else an empty string."""
    if getattr(rule, "rate_in_momentum", False):
        return RATE_IN_MOMENTUM
    corrected = getattr(rule, "amsgrad", False) and getattr(rule, "max_of", "") == "corrected"
    return CORRECTED_MAXIMUM if corrected else ""


def of_both(source: "Record", target: "Record") -> tuple[str, str]:
    """The variant of each.

    A JAX state without its recipe does not show its variant. If the other side is talweg's too, the
    two are taken to share a recipe. Otherwise the rule is taken to have its defaults.
    """

    def of(record: "Record", other: "Record") -> str:
        if record.variant is not None:
            return record.variant
        return "" if other.is_native else other.variant or ""

    return of(source, target), of(target, source)


def is_in_doubt(source: "Record", target: "Record", has_recipe: bool) -> bool:
    """Whether `of_both` had to assume what matters. A snapshot's recipe serves as the default."""
    sums_steps = "m" in source.slots and re.search(r"\b(sgd|rmsprop)\b", source.rule)
    is_unknown = source.variant is None or (target.variant is None and not has_recipe)
    return is_unknown and bool(sums_steps or "v_max" in source.slots)


def momentum_factor(source: "Record", target: "Record") -> float | None:
    """What keeps the next step the same with the target's momentum. None if nothing can."""
    theirs, ours = (variant == RATE_IN_MOMENTUM for variant in of_both(source, target))
    if theirs == ours or not source.count:
        return 1.0
    if ours:
        return target.rate
    return 1 / source.rate if source.rate else None


def family(rule: str) -> str:
    """Adam and AdamW keep the same moments, so each goes on from the other's."""
    return rule.replace("adamw", "adam")
