"""PowerSign and AddSign, from Bello et al., arXiv 1709.07417."""

import math
from dataclasses import KW_ONLY, dataclass

from talweg._config import Positive
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average
from talweg.schedules.base import Beta, Rate, Schedule


class _SignRule(Rule, abstract=True):
    """Steps further where the gradient agrees in sign with its average, and less where not."""

    def gain(self, xp: Ops, c: Scalars, agreement: Array) -> Array:
        """The factor on the gradient, where d·sign(g)·sign(m) equals `agreement`."""
        raise NotImplementedError

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape, kind="signed")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        decay = 1.0 if c.sign_decay is None else c.sign_decay
        opposed, neutral, agreed = (c.lr * self.gain(xp, c, sign * decay) for sign in (-1, 0, 1))
        shrink = c.lr * c.weight_decay
        return Scalars(beta=c.beta, opposed=opposed, neutral=neutral, agreed=agreed, shrink=shrink)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        m = average(state["m"], grad, c.beta)
        agreement = xp.sign(grad) * m
        rate = xp.where(agreement > 0, c.agreed, xp.where(agreement < 0, c.opposed, c.neutral))
        return -rate * grad - c.shrink * param, {"m": m}


@dataclass(frozen=True)
class PowerSign(_SignRule):
    """Multiplies the gradient by `base` where it agrees in sign with its average, or divides it.

        m ← β·m + (1 − β)g;   θ ← θ − lr·base^(d·sign(g)·sign(m))·g − lr·λθ

    Args:
        lr: The learning rate.
        base: The base of the power, which is the factor on a gradient that agrees with m.
        beta: β, how much of the average m is kept at each step.
        sign_decay: d, how much the agreement counts, usually a falling schedule. None stands for 1.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.

    Examples:
        >>> descend(tw.PowerSign(lr=0.1, base=2.0))
        [[0.2, 1.0], [1.0, 1.2]]
    """

    lr: Rate = 0.1
    base: Positive = math.e
    beta: Beta = 0.9
    sign_decay: float | Schedule | None = None
    _: KW_ONLY
    weight_decay: Rate = 0.0

    def gain(self, xp: Ops, c: Scalars, agreement: Array) -> Array:
        return xp.exp(xp.log(c.base) * agreement)


@dataclass(frozen=True)
class AddSign(_SignRule):
    """Takes a longer step where the gradient agrees in sign with its average, else a shorter one.

        m ← β·m + (1 − β)g;   θ ← θ − lr·(α + d·sign(g)·sign(m))·g − lr·λθ

    Args:
        lr: The learning rate.
        alpha: α, the factor on the gradient before the agreement is added to it.
        beta: β, how much of the average m is kept at each step.
        sign_decay: d, how much the agreement counts, usually a falling schedule. None stands for 1.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.

    Examples:
        >>> descend(tw.AddSign(lr=0.1, sign_decay=tw.schedules.LinearDecay(1000)))
        [[0.2, 1.0], [1.0, 1.2]]
    """

    lr: Rate = 0.1
    alpha: Rate = 1.0
    beta: Beta = 0.9
    sign_decay: float | Schedule | None = None
    _: KW_ONLY
    weight_decay: Rate = 0.0

    def gain(self, xp: Ops, c: Scalars, agreement: Array) -> Array:
        return c.alpha + agreement
