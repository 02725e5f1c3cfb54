"""The options of a rule that change what its slots mean, and not only their numbers."""

from talweg.rules.base import Rule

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


def family(rule: str) -> str:
    """Adam and AdamW keep the same moments, so each goes on from the other's."""
    return rule.replace("adamw", "adam")
