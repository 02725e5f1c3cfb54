"""Adam and AdamW."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import (
    Rule,
    Scalars,
    Slot,
    State,
    average,
    decay_scalars,
    is_zero,
    option,
    with_l2,
)
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma and Ba, arXiv 1412.6980), with the maths and defaults of `torch.optim.Adam`.

        g ← g + λθ;   m ← β1·m + (1 − β1)g;   v ← β2·v + (1 − β2)g²
        θ ← θ − lr·m̂/(√v̂ + ε),   m̂ = m/(1 − β1^t),   v̂ = v/(1 − β2^t)

    Args:
        lr: The learning rate.
        betas: β1 and β2, how much of the averages m and v is kept at each step.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ. It is added to the gradient; `AdamW` has the decoupled kind.
        eps_on: Whether ε is added to the "corrected" √v̂, as above, or to the "raw" √v, as in Keras
            and the Transformer paper.
        amsgrad: Divide by the largest v so far (Reddi et al., arXiv 1904.09237).
        max_of: Which values `amsgrad` compares: the "raw" v, as torch and Keras do, or the
            "corrected" v̂, as optax does.
        eps_root: Added to v̂ under the root. Set it to differentiate through the steps, since the
            root's derivative is infinite where a gradient is 0.
        nesterov: Look ahead as optax does, with m̂ = β1·m/(1 − β1^(t+1)) + (1 − β1)g/(1 − β1^t).

    Examples:
        The first step moves each weight by the rate, whatever the size of its gradient.

        >>> descend(tw.Adam(lr=0.1))
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    _: KW_ONLY
    eps_on: Literal["corrected", "raw"] = "corrected"
    amsgrad: bool = False
    max_of: Literal["corrected", "raw"] = "raw"
    eps_root: NonNegative = 0.0
    nesterov: bool = False

    decoupled: ClassVar[bool] = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"m": Slot(shape, kind="signed"), "v": Slot(shape, kind="nonnegative")}
        if option(
            self, Adam, "amsgrad"
        ):  # a maximum would keep every peak of a narrow slot's rounding
            slots |= dict.fromkeys(("v", "v_max"), Slot(shape, kind="wide"))
        return slots

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        beta1, beta2 = c.betas
        filled1, filled2 = (xp.one_minus_power(beta, step + 1) for beta in c.betas)
        root, options = xp.sqrt(filled2), {}
        if not is_zero(option(self, Adam, "eps_root")):
            options["eps_root"] = c.eps_root * filled2
        if option(self, Adam, "amsgrad"):
            options["filled"] = filled2 if self.max_of == "corrected" else 1.0
        if option(self, Adam, "nesterov"):
            options["ahead"] = beta1 * filled1 / xp.one_minus_power(beta1, step + 2)
        return Scalars(
            beta1=beta1,
            beta2=beta2,
            rate=c.lr * root / filled1,
            eps=c.eps if self.eps_on == "raw" else c.eps * root,
            **decay_scalars(c, self.decoupled),
            **options,
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        m = average(state["m"], grad, c.beta1)
        v = average(state["v"], grad * grad, c.beta2)
        new = {"m": m, "v": v}
        if hasattr(c, "filled"):
            new["v_max"] = xp.maximum(state["v_max"], v * (1 / c.filled))
            v = new["v_max"] * c.filled
        if hasattr(c, "eps_root"):
            v = v + c.eps_root
        if hasattr(c, "ahead"):
            m = c.ahead * m + (1 - c.beta1) * grad
        return -c.rate * m / (xp.sqrt(v) + c.eps) - c.shrink * param, new


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, arXiv 1711.05101).

        m ← β1·m + (1 − β1)g;   v ← β2·v + (1 − β2)g²
        θ ← θ − lr·(m̂/(√v̂ + ε) + λθ),   m̂ = m/(1 − β1^t),   v̂ = v/(1 − β2^t)

    It has the maths and defaults of `torch.optim.AdamW`.

    Args:
        lr: The learning rate.
        betas: β1 and β2, how much of the averages m and v is kept at each step.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.
        eps_on: Whether ε is added to the "corrected" √v̂, as above, or to the "raw" √v, as in
            Keras.
        amsgrad: Divide by the largest v so far.
        max_of: Which values `amsgrad` compares: the "raw" v, as torch and Keras do, or the
            "corrected" v̂, as optax does.
        eps_root: Added to v̂ under the root, so that the steps can be differentiated.
        nesterov: Look ahead in m̂ as optax does. `Adam` has the formula.

    Examples:
        The weights that have no gradient only decay, by 0.1 × 0.5.

        >>> descend(tw.AdamW(lr=0.1, weight_decay=0.5))
        [[0.85, 0.95], [0.95, 1.05]]
    """

    weight_decay: Rate = 0.01

    decoupled: ClassVar[bool] = True
