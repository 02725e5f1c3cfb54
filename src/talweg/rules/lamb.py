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

    With `decay_first`, as in Keras, θ ← θ(1 − lr·λ) comes first, and u has no λθ.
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
