"""Stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, decay_scalars, is_zero, with_l2
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent with momentum, as in `torch.optim.SGD`.

        g ← g + λθ;   m ← μ·m + g;   θ ← θ − lr·m,   or lr·(g + μ·m) if `nesterov`

    With `decoupled` the decay is θ ← θ(1 − lr·λ). With `rate_in_momentum`, as in Keras, m sums
    lr·g, so a change of rate reaches the step gradually.
    """

    lr: Rate = 1e-3
    momentum: Beta = 0.0
    nesterov: bool = False
    weight_decay: Rate = 0.0
    _: KW_ONLY
    decoupled: bool = False
    rate_in_momentum: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {} if is_zero(self.momentum) else {"m": Slot(shape, kind="signed")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        inner, outer = (c.lr, 1.0) if self.rate_in_momentum else (1.0, c.lr)
        return Scalars(
            inner=inner, outer=outer, momentum=c.momentum, **decay_scalars(c, self.decoupled)
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        direction = c.inner * with_l2(grad, param, c)
        if "m" in state:
            state = {"m": c.momentum * state["m"] + direction}
            direction = direction + c.momentum * state["m"] if self.nesterov else state["m"]
        return -c.outer * direction - c.shrink * param, state
