"""Stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

from talweg._config import Fraction
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, decay_scalars, is_zero, option, with_l2
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent with momentum, as in `torch.optim.SGD`.

        g ← g + λθ;   m ← μ·m + g;   θ ← θ − lr·m

    Args:
        lr: The learning rate.
        momentum: μ, how much of m is kept at each step. At 0 the rule has no state.
        nesterov: Step by lr·(g + μ·m) in place of lr·m.
        weight_decay: λ, which is added to the gradient unless `decoupled` is set.
        decoupled: Apply the decay to the weights, as θ ← θ(1 − lr·λ), and not to the gradient.
        rate_in_momentum: Have m sum lr·g, as in Keras, so that a change of rate reaches the step
            gradually.
        dampening: From the second step on, m takes (1 − dampening)·g in place of g.

    Examples:
        The first weight has the gradient 4, so it moves by 0.4 and then by 0.4 × 1.9.

        >>> descend(tw.SGD(lr=0.1, momentum=0.9), steps=2)
        [[-0.16, 1.0], [1.0, 1.29]]
    """

    lr: Rate = 1e-3
    momentum: Beta = 0.0
    nesterov: bool = False
    weight_decay: Rate = 0.0
    _: KW_ONLY
    decoupled: bool = False
    rate_in_momentum: bool = False
    dampening: Fraction = 0.0

    def _check(self) -> None:
        dampening = option(self, SGD, "dampening")
        if self.nesterov and isinstance(dampening, float) and dampening:
            raise ValueError("SGD: nesterov needs a dampening of 0")

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {} if is_zero(self.momentum) else {"m": Slot(shape, kind="signed")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        inner, outer = (c.lr, 1.0) if self.rate_in_momentum else (1.0, c.lr)
        if not (is_zero(option(self, SGD, "dampening")) or is_zero(self.momentum)):
            inner = inner * (1 - c.dampening * xp.real(step > 0))
        return Scalars(
            inner=inner, outer=outer, momentum=c.momentum, **decay_scalars(c, self.decoupled)
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        return self.descend(with_l2(grad, param, c), param, state, c)

    def descend(self, grad: Array, param: Array, state: State, c: Scalars) -> tuple[Array, State]:
        """The update, given a gradient that has any coupled decay in it already."""
        direction, new = c.inner * grad, {}
        if "m" in state:
            new["m"] = c.momentum * state["m"] + direction
            direction = direction + c.momentum * new["m"] if self.nesterov else new["m"]
        return -c.outer * direction - c.shrink * param, new
