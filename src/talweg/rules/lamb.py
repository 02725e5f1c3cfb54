"""LAMB, from You et al., arXiv 1904.00962."""

from dataclasses import KW_ONLY, dataclass

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.adam import AdamW
from talweg.rules.base import Rule, Scalars, Slot, State
from talweg.schedules.base import Beta, Rate

_ADAM = AdamW(lr=1.0, weight_decay=0.0)


@dataclass(frozen=True)
class LAMB(Rule):
    """Adam's step, scaled so that it moves each parameter by the share `lr` of its norm.

        u = m̂/(√v̂ + ε) + λθ;   θ ← θ − lr·u·‖θ‖/‖u‖,   or lr·u if either norm is 0

    m̂ and v̂ are Adam's corrected averages of g and g².

    Args:
        lr: The length of a step, as a share of the parameter's norm.
        betas: β1 and β2, how much of the two averages is kept at each step.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ, the strength of the decay within u.
        eps_root: Added to v̂ under the root, so that the steps can be differentiated.
        decay_first: As in Keras, apply θ ← θ(1 − lr·λ) first, and leave λθ out of u.

    Examples:
        The weights have the norm 2, so the step has the norm 0.2.

        >>> descend(tw.LAMB(lr=0.1))
        [[0.859, 1.0], [1.0, 1.141]]
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-6
    weight_decay: Rate = 0.0
    _: KW_ONLY
    eps_root: NonNegative = 0.0
    decay_first: bool = False

    @property
    def reads_param(self) -> bool:
        return True

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return _ADAM.slots(shape)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        adam = _ADAM.with_settings(betas=c.betas, eps=c.eps, eps_root=c.eps_root)
        return Scalars(**vars(adam.scalars(xp, step)), lr=c.lr, decay=c.weight_decay)

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        direction, new = _ADAM.update(xp, grad, 0.0, state, c)
        decay = -c.decay * param
        weight, step = (
            (param + c.lr * decay, direction) if self.decay_first else (param, direction + decay)
        )
        weight, step = xp.totals(weight * weight, step * step)
        either_zero = (weight == 0) | (step == 0)
        weight, step = (xp.sqrt(xp.where(either_zero, 1.0, x)) for x in (weight, step))
        rate = c.lr * (weight / step)
        return rate * direction, (c.lr if self.decay_first else rate) * decay, new
