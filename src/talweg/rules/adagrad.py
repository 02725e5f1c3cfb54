"""Adagrad, from Duchi et al. (2011)."""

from dataclasses import KW_ONLY, dataclass

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, decay_scalars, with_l2
from talweg.schedules.base import Rate


@dataclass(frozen=True)
class Adagrad(Rule):
    """Divides by the root of all squared gradients so far, with the maths and defaults of torch's.

        g ← g + λθ;   v ← v + g²;   θ ← θ − lr/(1 + s·lr_decay)·g/(√(v₀ + v) + ε)

    Args:
        lr: The learning rate.
        lr_decay: How fast the rate falls with s, the number of updates so far.
        weight_decay: λ, which is added to the gradient unless `decoupled` is set.
        initial_accumulator_value: v₀, what the sum of squares starts from.
        eps: ε, which keeps the divisor away from zero.
        eps_in_sqrt: Divide by √(v₀ + v + ε), as optax and Keras do.
        decoupled: Apply the decay to the weights, as θ ← θ(1 − lr·λ), and not to the gradient.

    Examples:
        Under a constant gradient, the steps are 0.1 and then 0.1/√2.

        >>> descend(tw.Adagrad(lr=0.1), steps=2)
        [[0.829, 1.0], [1.0, 1.171]]
    """

    lr: Rate = 1e-2
    lr_decay: NonNegative = 0.0
    weight_decay: Rate = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    _: KW_ONLY
    eps_in_sqrt: bool = False
    decoupled: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"v": Slot(shape, kind="nonnegative")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        inside, outside = (c.eps, 0.0) if self.eps_in_sqrt else (0.0, c.eps)
        return Scalars(
            rate=c.lr / (1 + xp.real(step) * c.lr_decay),
            inside=c.initial_accumulator_value + inside,
            outside=outside,
            **decay_scalars(c, self.decoupled),
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        v = state["v"] + grad * grad
        size = xp.sqrt(v + c.inside) + c.outside
        return -c.rate * grad / xp.where(size == 0, 1.0, size) - c.shrink * param, {"v": v}
