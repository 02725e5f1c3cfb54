"""Muon, from Jordan et al. (2024), scaled as in Liu et al., arXiv 2502.16982."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from talweg._config import Size
from talweg.layout import Layout, Shape, View
from talweg.linalg.orthogonal import fitted_rounds, orthogonalise
from talweg.ops import Array, Ops
from talweg.rules.adam import AdamW
from talweg.rules.base import MatrixRule, Rule, Scalars, Slot, State, average
from talweg.schedules.base import Beta, Rate

_ROUNDS = ((3.4445, -4.775, 2.0315),) * 5


@dataclass(frozen=True)
class Muon(MatrixRule):
    """Momentum with its singular values pushed to about 1, by five Newton–Schulz rounds.

        m ← β·m + (1 − β)G;   N = β·m + (1 − β)G if `nesterov`, else m
        θ ← θ − lr·(0.2·√max(rows, columns)·orthogonalise(N) + λθ)

    The factor gives the step AdamW's usual size, so that AdamW's rate serves. It is
    `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`.

    With `rounds`, it takes that many in place of the five, each with coefficients fitted to it.
    Three train about as well, for two thirds of the products.

    `precision` is that of the rounds' products: "float32", "half" (float16), or "auto", which is
    float32 on a CPU and half on an accelerator. float64 weights keep float64 unless it is "half".
    """

    lr: Rate = 1e-3
    momentum: Beta = 0.95
    nesterov: bool = True
    weight_decay: Rate = 0.0
    _: KW_ONLY
    rounds: Size | None = None
    precision: Literal["auto", "float32", "half"] = "auto"

    def companion(self) -> Rule:
        return AdamW(self.lr, (self.momentum, 0.99), weight_decay=self.weight_decay)

    def view(self, layout: Layout) -> View:
        return layout.matrices()

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(shape)}

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        automatic = self.precision == "auto" and accelerated and dtype == "float32"
        return "half" if automatic or self.precision == "half" else dtype

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        return Scalars(lr=c.lr, beta=c.momentum, shrink=c.lr * c.weight_decay)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        m = average(state["m"], grad, c.beta)
        ahead = average(m, grad, c.beta) if self.nesterov else m
        unit = ahead * (1 / (xp.norm(ahead) + 1e-7))
        direction = xp.by_device(
            unit,
            cpu=lambda: self._orthogonalise(xp, unit, accelerated=False),
            accelerator=lambda: self._orthogonalise(xp, unit, accelerated=True),
        )
        rate = c.lr * (0.2 * math.sqrt(max(grad.shape[-2:])))
        return -rate * direction - c.shrink * param, {"m": m}

    def _orthogonalise(self, xp: Ops, x: Array, accelerated: bool) -> Array:
        rounds = fitted_rounds(self.rounds) if self.rounds else _ROUNDS
        half = self.precision_for(xp.dtype(x), accelerated) == "half"
        return orthogonalise(xp, x, rounds, stretch=bool(self.rounds), half=half)
