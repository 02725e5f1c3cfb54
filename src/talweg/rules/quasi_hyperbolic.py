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

    With `decoupled` the decay is θ ← θ(1 − lr·λ). The conversions can give ν outside [0, 1].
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
        """The PID controller with these proportional, integral and derivative gains."""
        nu = _divide(kp * kp, ki * kd, "ki·kd")
        return cls(lr=ki, momentum=_divide(kd, kd - kp, "kd − kp"), nu=nu)

    @classmethod
    def from_synthesized_nesterov(cls, alpha: float, beta1: float, beta2: float) -> Self:
        """The synthesized Nesterov variant of Lessard, Recht and Packard (2016)."""
        nu = 1 - _divide(beta2 * (1 - beta1), beta1, "beta1")
        return cls(lr=_divide(alpha, 1 - beta1, "1 − beta1"), momentum=beta1, nu=nu)

    @classmethod
    def from_robust_momentum(cls, l: float, kappa: float, rho: float | None = None) -> Self:  # noqa: E741
        """Robust momentum (Cyrus et al., 2018): Lipschitz constant `l` and condition `kappa`."""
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
        """AccSGD (Kidambi et al., 2018): short step δ, long step κ, statistical advantage ξ."""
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
        """The optimiser a′ = h·a + k·θ + l·g, θ′ = m·a + q·θ + z·g.

        qhoptim's ν differs, and follows that recurrence only if q = 1 or l·m = h·z.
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

        θ ← θ − lr·(ν1·m̂ + (1 − ν1)g)/(√(ν2·v̂ + (1 − ν2)g²) + ε)

    The state holds the corrected moments m̂ and v̂. Weight decay is as in `QHM`.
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
        """NAdam (Dozat, 2016), without its momentum schedule."""
        return cls(lr=lr, betas=(beta1, beta2), nus=(beta1, 1.0))


def _divide(a: float, b: float, name: str) -> float:
    if b == 0:
        raise ValueError(f"QHM: no equivalent exists when {name} is 0")
    return a / b
