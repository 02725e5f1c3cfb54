"""RMSprop (Tieleman and Hinton, 2012), and its centred form (Graves, arXiv 1308.0850)."""

from dataclasses import KW_ONLY, dataclass

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average, with_l2
from talweg.rules.sgd import SGD
from talweg.schedules.base import Beta, Rate

_SGD = SGD()


@dataclass(frozen=True)
class RMSprop(Rule):
    """Divides the gradient by its recent size, with the maths and defaults of torch's.

        g ← g + λθ;   v ← α·v + (1 − α)g²;   u = g/(√v + ε)
        m ← μ·m + u;   θ ← θ − lr·m

    The keyword-only arguments give the variants of optax and Keras.

    Args:
        lr: The learning rate.
        alpha: α, how much of the average v is kept at each step.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ, which is added to the gradient unless `decoupled` is set.
        momentum: μ, how much of m is kept at each step. At 0, m is not stored.
        centered: Subtract the square of g's own α-average from v, which leaves its variance.
        eps_in_sqrt: Divide by √(v + ε).
        initial_scale: The value that v starts from.
        bias_correction: Divide the averages by 1 − α^t, as Adam does.
        nesterov: Step by lr·(u + μ·m) in place of lr·m.
        decoupled: Apply the decay to the weights, as θ ← θ(1 − lr·λ), and not to the gradient.
        rate_in_momentum: Have m sum lr·u, so that a change of rate reaches the step gradually.

    Examples:
        v starts at 0, so the first step is lr/√(1 − α), ten times the rate.

        >>> descend(tw.RMSprop(lr=0.01))
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate = 1e-2
    alpha: Beta = 0.99
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    momentum: Beta = 0.0
    centered: bool = False
    _: KW_ONLY
    eps_in_sqrt: bool = False
    initial_scale: NonNegative = 0.0
    bias_correction: bool = False
    nesterov: bool = False
    decoupled: bool = False
    rate_in_momentum: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"v": Slot(shape, kind="nonnegative")}
        if self.centered:  # in 8 bits, their difference would be noise
            slots = dict.fromkeys(("v", "mean"), Slot(shape, kind="wide"))
        return slots | self._sgd().slots(shape)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        filled = xp.one_minus_power(c.alpha, step + 1)
        return Scalars(
            **vars(self._sgd().scalars(xp, step)),
            alpha=c.alpha,
            eps=c.eps,
            initial=c.initial_scale * (1 - filled),
            debias=1 / filled if self.bias_correction else 1.0,
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        new = {"v": average(state["v"], grad * grad, c.alpha)}
        variance = (new["v"] + c.initial) * c.debias
        if self.centered:
            new["mean"] = average(state["mean"], grad, c.alpha)
            variance = xp.maximum(variance - (new["mean"] * c.debias) ** 2, 0.0)
        size = xp.sqrt(variance + c.eps) if self.eps_in_sqrt else xp.sqrt(variance) + c.eps
        delta, momentum = self._sgd().descend(grad / size, param, state, c)
        return delta, new | momentum

    def _sgd(self) -> SGD:
        shared = self.setting_types().keys() & _SGD.setting_types().keys()
        return _SGD.with_settings(**{key: getattr(self, key) for key in shared})
