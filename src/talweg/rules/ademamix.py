"""AdEMAMix, from Pagliardini et al., arXiv 2409.03137."""

from dataclasses import KW_ONLY, dataclass

from talweg._config import NonNegative, Size
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class AdEMAMix(Rule):
    """AdamW with a second, much slower momentum, which remembers thousands of steps.

        slow ← β3·slow + (1 − β3)g;   θ ← θ − lr·((m̂ + α·slow)/(√v̂ + ε) + λθ)

    m̂ and v̂ are Adam's corrected averages of g and g².

    Args:
        lr: The learning rate.
        betas: β1, β2 and β3, how much of m, v and the slow momentum is kept at each step.
        alpha: α, the weight of the slow momentum in the step.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.
        t_alpha_beta3: The length of a warm-up in which α rises in a line from 0, and the half-life
            of the slow momentum from that of m. The authors set it to the length of the run.
        eps_root: Added to v̂ under the root, so that the steps can be differentiated.

    Examples:
        Adam would have moved the weights by 1. The slow momentum has begun to add to that.

        >>> descend(tw.AdEMAMix(lr=0.1, betas=(0.9, 0.999, 0.999)), steps=10)
        [[-0.027, 1.0], [1.0, 2.027]]
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    alpha: Rate = 5.0
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    _: KW_ONLY
    t_alpha_beta3: Size | None = None
    eps_root: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"m": Slot(shape, kind="signed"), "v": Slot(shape, kind="nonnegative")}
        return slots | {"m_slow": Slot(shape, kind="wide")}  # rounding noise would pile up in it

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c, t = self.at(xp, step), step + 1
        beta1, beta2, beta3 = c.betas
        risen = xp.minimum(xp.real(t) / self.t_alpha_beta3, 1.0) if self.t_alpha_beta3 else 1.0
        log_beta3 = 1 / ((1 - risen) / xp.log_of_beta(beta1) + risen / xp.log_of_beta(beta3))
        return Scalars(
            beta1=beta1,
            beta2=beta2,
            slow_weight=-xp.expm1(xp.real(log_beta3)),
            fast_rate=c.lr / xp.one_minus_power(beta1, t),
            slow_rate=c.lr * c.alpha * risen,
            debias=1 / xp.one_minus_power(beta2, t),
            eps=c.eps,
            eps_root=c.eps_root,
            shrink=c.lr * c.weight_decay,
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        m = average(state["m"], grad, c.beta1)
        v = average(state["v"], grad * grad, c.beta2)
        slow = state["m_slow"] + c.slow_weight * (grad - state["m_slow"])
        size = xp.sqrt(v * c.debias + c.eps_root) + c.eps
        delta = -(c.fast_rate * m + c.slow_rate * slow) / size - c.shrink * param
        return delta, {"m": m, "v": v, "m_slow": slow}
