"""Lion, from Chen et al., arXiv 2302.06675."""

from dataclasses import dataclass

from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class Lion(Rule):
    """Moves every weight by the same amount, and needs half of Adam's state.

        θ ← θ − lr·(sign(β1·m + (1 − β1)g) + λθ);   m ← β2·m + (1 − β2)g

    Args:
        lr: The learning rate, which is how far each weight moves in a step.
        betas: β1, the momentum's share in the step, and β2, how much of the momentum is kept.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.

    Examples:
        >>> descend(tw.Lion(lr=0.1), steps=2)
        [[0.8, 1.0], [1.0, 1.2]]
    """

    lr: Rate = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: Rate = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape, kind="signed")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        return Scalars(lr=c.lr, beta1=c.betas[0], beta2=c.betas[1], shrink=c.lr * c.weight_decay)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        direction = xp.sign(average(state["m"], grad, c.beta1))
        return -c.lr * direction - c.shrink * param, {"m": average(state["m"], grad, c.beta2)}
