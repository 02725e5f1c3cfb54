"""QHM and QHAdam, from Ma and Yarats, arXiv 1810.06801."""

import math
from dataclasses import dataclass
from typing import Self

from talweg._config import NonNegative
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average, decay_scalars, with_l2
from talweg.schedules.base import Beta, Rate, Schedule, Share


@dataclass(frozen=True)
class QHM(Rule):
    """Quasi-hyperbolic momentum: a blend of plain SGD (ν = 0) and momentum (ν = 1).

        g ← g + λθ;   m ← β·m + (1 − β)g;   θ ← θ − lr·((1 − ν)g + ν·m)

    Several other methods are special cases of it, and the `from_*` methods convert their settings.

    Args:
        lr: The learning rate.
        momentum: β, how much of the average m is kept at each step.
        nu: ν, the share of m in the step. The conversions can give one outside [0, 1].
        weight_decay: λ, which is added to the gradient unless `decoupled` is set.
        decoupled: Apply the decay to the weights, as θ ← θ(1 − lr·λ), and not to the gradient.

    Examples:
        >>> descend(tw.QHM(lr=0.1, momentum=0.9, nu=0.5))
        [[0.78, 1.0], [1.0, 1.055]]
    """

    lr: Rate = 0.1
    momentum: Beta = 0.999
    nu: float | Schedule = 0.7
    weight_decay: Rate = 0.0
    decoupled: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape, kind="signed")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        return Scalars(lr=c.lr, beta=c.momentum, nu=c.nu, **decay_scalars(c, self.decoupled))

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        m = average(state["m"], grad, c.beta)
        return -c.lr * average(m, grad, c.nu) - c.shrink * param, {"m": m}

    @classmethod
    def from_pid(cls, kp: float, ki: float, kd: float) -> Self:
        """The QHM that takes the same steps as a PID controller on the gradient.

        Args:
            kp: The proportional gain.
            ki: The integral gain.
            kd: The derivative gain.
        """
        nu = _divide(kp * kp, ki * kd, "ki·kd")
        return cls(lr=ki, momentum=_divide(kd, kd - kp, "kd − kp"), nu=nu)

    @classmethod
    def from_synthesized_nesterov(cls, alpha: float, beta1: float, beta2: float) -> Self:
        """The QHM that equals the synthesized Nesterov variant of Lessard et al. (2016).

        Args:
            alpha: That method's step size.
            beta1: Its momentum.
            beta2: How far it looks ahead along the last step when it takes the gradient.
        """
        nu = 1 - _divide(beta2 * (1 - beta1), beta1, "beta1")
        return cls(lr=_divide(alpha, 1 - beta1, "1 − beta1"), momentum=beta1, nu=nu)

    @classmethod
    def from_robust_momentum(cls, l: float, kappa: float, rho: float | None = None) -> Self:  # noqa: E741
        """The QHM that equals the robust momentum method of Cyrus et al. (2018).

        Args:
            l: The Lipschitz constant of the gradient.
            kappa: The condition number κ, which is above 1.
            rho: The rate of convergence to aim for. By default it is 1 − 1/√κ.
        """
        if kappa <= 1:
            raise ValueError(f"QHM: kappa is a condition number and must be above 1, got {kappa}")
        rho = 1 - 1 / math.sqrt(kappa) if rho is None else rho
        gain = (1 - rho) ** 2 * (1 + rho)
        return cls.from_synthesized_nesterov(
            alpha=_divide(kappa * gain, l, "l"),
            beta1=kappa * rho**3 / (kappa - 1),
            beta2=_divide(rho**3, (kappa - 1) * gain, "1 − rho²"),
        )

    @classmethod
    def from_accsgd(cls, delta: float, kappa: float, xi: float, eps: float = 0.7) -> Self:
        """The QHM that equals AccSGD (Kidambi et al., 2018).

        Args:
            delta: The short step δ.
            kappa: The long step κ.
            xi: The statistical advantage ξ.
            eps: The method's small constant ε.
        """
        return cls(
            lr=_divide(delta * eps * (1 + xi), 1 + eps, "1 + eps"),
            momentum=_divide(kappa - eps * eps * xi, kappa + eps * xi, "kappa + eps·xi"),
            nu=_divide(eps * xi - 1, eps * (1 + xi), "eps·(1 + xi)"),
        )

    @classmethod
    def from_two_state_optimizer(
        cls,
        h: float,
        k: float,
        l: float,  # noqa: E741
        m: float,
        q: float,
        z: float,
    ) -> Self:
        """The QHM that equals a linear optimiser with one buffer a beside the weights θ.

            a′ = h·a + k·θ + l·g;   θ′ = m·a + q·θ + z·g

        It needs k·m = (1 − h)(1 − q). The package qhoptim gives another ν, which follows this
        recurrence only if q = 1 or l·m = h·z.

        Args:
            h: The factor on the buffer in the new buffer.
            k: The factor on the weights in the new buffer.
            l: The factor on the gradient in the new buffer.
            m: The factor on the buffer in the new weights.
            q: The factor on the weights in the new weights.
            z: The factor on the gradient in the new weights.
        """
        if not math.isclose(k * m, (1 - h) * (1 - q), abs_tol=1e-12):
            raise ValueError(
                "QHM: a two-state optimiser needs k·m = (1 − h)(1 − q), "
                f"got {k * m:g} and {(1 - h) * (1 - q):g}"
            )
        beta = h + q - 1
        lr = -_divide(l * m + (1 - h) * z, 1 - beta, "2 − h − q")
        nu = _divide(1 + _divide(z, lr, "l·m + (1 − h)z"), beta, "h + q − 1")
        return cls(lr=lr, momentum=beta, nu=nu)


@dataclass(frozen=True)
class QHAdam(Rule):
    """Adam with both moments blended with the present gradient; Adam itself at ν = (1, 1).

        g ← g + λθ;   θ ← θ − lr·(ν1·m̂ + (1 − ν1)g)/(√(ν2·v̂ + (1 − ν2)g²) + ε)

    m̂ and v̂ are Adam's corrected averages of g and g², and the state holds them in that form.

    Args:
        lr: The learning rate.
        betas: β1 and β2, how much of the two averages is kept at each step.
        nus: ν1 and ν2, the shares of m̂ and v̂ in their blends with the present gradient.
        eps: ε, which keeps the divisor away from zero.
        weight_decay: λ, which is added to the gradient unless `decoupled` is set.
        decoupled: Apply the decay to the weights, as θ ← θ(1 − lr·λ), and not to the gradient.

    Examples:
        >>> descend(tw.QHAdam(lr=0.1, betas=(0.995, 0.999), nus=(0.7, 1.0)))
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    nus: tuple[Share, Share] = (1.0, 1.0)
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    decoupled: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape, kind="signed"), "v": Slot(shape, kind="nonnegative")}

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        new1, new2 = ((1 - beta) / xp.one_minus_power(beta, step + 1) for beta in c.betas)
        nu1, nu2 = c.nus
        decay = decay_scalars(c, self.decoupled)
        return Scalars(lr=c.lr, new1=new1, new2=new2, nu1=nu1, nu2=nu2, eps=c.eps, **decay)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        grad = with_l2(grad, param, c)
        square = grad * grad
        m = average(grad, state["m"], c.new1)
        v = average(square, state["v"], c.new2)
        direction = average(m, grad, c.nu1) / (xp.sqrt(average(v, square, c.nu2)) + c.eps)
        return -c.lr * direction - c.shrink * param, {"m": m, "v": v}

    @classmethod
    def from_nadam(cls, lr: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999) -> Self:
        """The QHAdam that equals NAdam (Dozat, 2016) without its momentum schedule.

        Args:
            lr: The learning rate.
            beta1: β1, which also becomes ν1.
            beta2: β2.
        """
        return cls(lr=lr, betas=(beta1, beta2), nus=(beta1, 1.0))


def _divide(a: float, b: float, name: str) -> float:
    if b == 0:
        raise ValueError(f"QHM: no equivalent exists when {name} is 0")
    return a / b
