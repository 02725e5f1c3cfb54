"""Prodigy, from Mishchenko and Defazio, arXiv 2306.06101."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar

from talweg._config import NonNegative, Positive, Range
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, with_l2
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class Prodigy(Rule):
    """Adam that finds its own rate d, from how far the weights have come. Leave `lr` at 1.

        m, v ← the averages of d·g and (d·g)²;   w = lr·d²/d0
        r ← β3·r + w·⟨g, θ₀ − θ⟩;   s ← β3·s + w·g;   d' = max(d, d_coef·r/‖s‖₁)
        θ ← θ − lr·d·(m/(√v + d'·ε) + λθ)

    θ₀ are the first weights, and d' is the next step's d. All of the rule's parameters share r and
    d. The arguments are named as in the authors' package, `prodigyopt`.

    Args:
        lr: A factor on the rate that the rule finds.
        betas: β1 and β2, how much of the averages m and v is kept at each step.
        beta3: β3, how much of r and s is kept at each step. None stands for √β2.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ, the strength of the weight decay.
        decouple: Apply the decay to the weights, as above. If False, λθ is added to the gradient.
        use_bias_correction: Multiply lr by Adam's correction, √(1 − β2^t)/(1 − β1^t).
        safeguard_warmup: Leave lr out of s, so that a warm-up does not inflate d.
        d0: The first value of d.
        d_coef: A factor on the estimate of d. This is the one to tune, if any.
        growth_rate: After its first rise, d grows by at most this factor a step. None sets no
            limit.
        rests_at_zero: A step at a rate of 0 leaves the state alone, as in `prodigyopt`. Set it to
            False to follow optax.

    Examples:
        It starts with tiny steps, and they grow for as long as the gradient keeps its direction.

        >>> descend(tw.Prodigy(), steps=10)
        [[0.989, 1.0], [1.0, 1.011]]
    """

    lr: Rate = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    beta3: Beta | None = None
    eps: Positive = 1e-8
    weight_decay: Rate = 0.0
    _: KW_ONLY
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: NonNegative = 1.0
    growth_rate: Annotated[float, Range(1)] | None = None
    rests_at_zero: bool = True

    shared_settings: ClassVar = ("beta3", "d0", "d_coef", "growth_rate")

    def __post_init__(self) -> None:
        if isinstance(self.growth_rate, float) and self.growth_rate == math.inf:
            object.__setattr__(self, "growth_rate", None)
        super().__post_init__()

    @property
    def decoupled(self) -> bool:
        return self.decouple

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"m": Slot(shape, kind="signed"), "v": Slot(shape, kind="nonnegative")}
        return slots | {"s": Slot(shape, kind="wide"), "start": Slot(shape, "param")}

    def run_slots(self) -> dict[str, float]:
        """The rate d and the sums behind it. Before the first step, d = 0 stands for d0."""
        return dict.fromkeys(("d", "d_before", "d_max", "numerator", "denominator"), 0.0)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        beta1, beta2 = c.betas
        debias = xp.sqrt(xp.one_minus_power(beta2, step + 1)) / xp.one_minus_power(beta1, step + 1)
        rate = c.lr * debias if self.use_bias_correction else c.lr
        awake = xp.real(c.lr > 0) if self.rests_at_zero else 1.0
        beta3 = beta2**0.5 if c.beta3 is None else c.beta3
        return Scalars(
            rate=rate,
            weight1=awake * (1 - beta1),
            weight2=awake * (1 - beta2),
            beta3=1 - awake * (1 - beta3),
            s_rate=awake if self.safeguard_warmup else rate,
            eps=c.eps,
            d0=c.d0,
            decay=c.weight_decay if self.decouple else 0.0,
            l2=0.0 if self.decouple else c.weight_decay,
        )

    def summands(self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars) -> State:
        d, grad = xp.maximum(c.d, c.d0), with_l2(grad, param, c)
        progress = c.rate * d * (d / c.d0) * (grad * (state["start"] - param))
        return {"numerator": progress, "denominator": abs(_next_s(grad, state, d, c))}

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        before, denominator = xp.maximum(c.d, c.d0), sums["denominator"]
        numerator = c.beta3 * c.numerator + sums["numerator"]
        estimate = self.d_coef * numerator / xp.where(denominator > 0, denominator, math.inf)
        d = d_max = xp.maximum(xp.maximum(c.d_max, before), estimate)
        if self.growth_rate is not None:  # its first rise is not held back
            d = xp.where(before == c.d0, d_max, xp.minimum(d_max, before * self.growth_rate))
        found = {"numerator": numerator, "denominator": denominator}
        return found | {"d": d, "d_before": before, "d_max": d_max}

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        grad, d = with_l2(grad, param, c), c.d_before
        m = state["m"] + c.weight1 * (d * grad - state["m"])
        v = state["v"] + c.weight2 * ((d * grad) ** 2 - state["v"])
        direction = -c.rate * d * m / (xp.sqrt(v) + c.d * c.eps)
        new = {"m": m, "v": v, "s": _next_s(grad, state, d, c)}
        return direction, -c.rate * d * c.decay * param, new


def _next_s(grad: Array, state: State, d: Array, c: Scalars) -> Array:
    return c.beta3 * state["s"] + c.s_rate * d * (d / c.d0) * grad
