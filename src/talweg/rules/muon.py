"""Muon, from Jordan et al. (2024), scaled as in Liu et al., arXiv 2502.16982."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from talweg._config import Size
from talweg.layout import Shape
from talweg.linalg.orthogonal import fitted_rounds, orthogonalise
from talweg.ops import Array, Ops
from talweg.rules.adam import AdamW
from talweg.rules.base import MatrixRule, Rule, Scalars, Slot, State, average
from talweg.schedules.base import Beta, Rate

_ROUNDS = ((3.4445, -4.775, 2.0315),) * 5
_BALANCE_BETA, _BALANCE_DAMPING = 0.95, 0.01
_LARGEST_SUM = 1e28  # an infinite one would turn its matrix into NaN for good


@dataclass(frozen=True)
class Muon(MatrixRule):
    """Momentum with its singular values pushed to about 1, by five Newton–Schulz rounds.

        m ← β·m + (1 − β)G;   N = β·m + (1 − β)G if nesterov, else m
        θ ← θ − lr·(0.2·√max(rows, columns)·orthogonalise(N) + λθ)

    G is the gradient of a hidden matrix. Embeddings, heads and vectors go to AdamW at the same
    rate, with betas of (β, 0.99). The factor 0.2·√max(rows, columns) gives the step AdamW's usual
    size, so that AdamW's rate serves. It is `torch.optim.Muon` with
    `adjust_lr_fn="match_rms_adamw"`.

    A few rounds cannot lift the directions of rows and columns whose gradients are small. With
    `balance`, N is therefore first divided by the gradient's usual size in its row and in its
    column, as in Adafactor (Shazeer and Stern, arXiv 1804.04235). With r and c the moving averages,
    at 0.95, of G² over each row and each column, and μ their mean:

        N ← N/√((r/μ + 0.01)(c/μ + 0.01))

    Args:
        lr: The learning rate.
        momentum: β, how much of the average m is kept at each step.
        nesterov: Blend the present gradient into N once more, as above.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.
        rounds: Take this many rounds in place of the usual five, with coefficients fitted to their
            number. Three train about as well, for two thirds of the matrix products.
        precision: The type of the rounds' products: "float32", "half" (float16), or "auto", which
            is float32 on a CPU and half on an accelerator. float64 weights keep float64 unless it
            is "half".
        balance: Even out the rows and columns of N before the rounds, as above.

    Examples:
        One direction of the gradient is four times the other, yet both get steps of like size.

        >>> descend(tw.Muon(lr=0.1))
        [[0.979, 1.0], [1.0, 1.021]]
    """

    lr: Rate = 1e-3
    momentum: Beta = 0.95
    nesterov: bool = True
    weight_decay: Rate = 0.0
    _: KW_ONLY
    rounds: Size | None = None
    precision: Literal["auto", "float32", "half"] = "auto"
    balance: bool = False

    def companion(self) -> Rule:
        return AdamW(self.lr, (self.momentum, 0.99), weight_decay=self.weight_decay)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        n, rows, columns = shape
        sizes = {"rows": Slot((n, rows, 1)), "columns": Slot((n, 1, columns))}
        return {"m": Slot(shape, kind="signed")} | (sizes if self.balance else {})

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        automatic = self.precision == "auto" and accelerated and dtype == "float32"
        return "half" if automatic or self.precision == "half" else dtype

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        return Scalars(lr=c.lr, beta=c.momentum, shrink=c.lr * c.weight_decay)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        new = {"m": average(state["m"], grad, c.beta)}
        ahead = average(new["m"], grad, c.beta) if self.nesterov else new["m"]
        if self.balance:
            ahead, sizes = _balanced(xp, ahead, grad, state)
            new |= sizes
        unit = ahead * (1 / (xp.norm(ahead) + 1e-7))
        direction = xp.by_device(
            unit,
            cpu=lambda: self._orthogonalise(xp, unit, accelerated=False),
            accelerator=lambda: self._orthogonalise(xp, unit, accelerated=True),
        )
        rate = c.lr * (0.2 * math.sqrt(max(grad.shape[-2:])))
        return -rate * direction - c.shrink * param, new

    def _orthogonalise(self, xp: Ops, x: Array, accelerated: bool) -> Array:
        rounds = fitted_rounds(self.rounds) if self.rounds else _ROUNDS
        half = self.precision_for(xp.dtype(x), accelerated) == "half"
        return orthogonalise(xp, x, rounds, stretch=bool(self.rounds), half=half)


def _balanced(xp: Ops, x: Array, grad: Array, state: State) -> tuple[Array, State]:
    """Divide `x` by the usual size of the gradient in each row and column; see `Muon`.

    The slots hold decaying sums and not averages, since only their ratios matter.
    """
    rows, columns = (
        xp.minimum(_BALANCE_BETA * state[slot] + xp.sum(grad * grad, axis), _LARGEST_SUM)
        for slot, axis in (("rows", -1), ("columns", -2))
    )
    total = xp.sum(rows, -2) + 1e-30
    by_row = 1 / xp.sqrt(rows * x.shape[-2] / total + _BALANCE_DAMPING)
    by_column = 1 / xp.sqrt(columns * x.shape[-1] / total + _BALANCE_DAMPING)
    return x * by_row * by_column, {"rows": rows, "columns": columns}
