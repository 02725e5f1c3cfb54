"""Adam and AdamW."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average, decay_scalars, with_l2
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma and Ba, arXiv 1412.6980), with the maths and defaults of `torch.optim.Adam`.

        g ← g + λθ;   m ← β1·m + (1 − β1)g;   v ← β2·v + (1 − β2)g²
        θ ← θ − lr·m̂/(√v̂ + ε),   m̂ = m/(1 − β1^t),   v̂ = v/(1 − β2^t)

    Keras and the Transformer paper add ε to √v before its correction: `eps_on="raw"`.
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    _: KW_ONLY
    eps_on: Literal["corrected", "raw"] = "corrected"

    decoupled: ClassVar[bool] = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape, kind="signed"), "v": Slot(shape, kind="nonnegative")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        beta1, beta2 = c.betas
        root = xp.sqrt(xp.one_minus_power(beta2, step + 1))
        return Scalars(
            beta1=beta1,
            beta2=beta2,
            rate=c.lr * root / xp.one_minus_power(beta1, step + 1),
            eps=c.eps if self.eps_on == "raw" else c.eps * root,
            **decay_scalars(c, self.decoupled),
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        m = average(state["m"], grad, c.beta1)
        v = average(state["v"], grad * grad, c.beta2)
        return -c.rate * m / (xp.sqrt(v) + c.eps) - c.shrink * param, {"m": m, "v": v}


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled decay, θ ← θ(1 − lr·λ) (Loshchilov and Hutter, arXiv 1711.05101)."""

    weight_decay: Rate = 0.01

    decoupled: ClassVar[bool] = True
