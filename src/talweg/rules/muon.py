"""Muon, from Jordan et al. (2024), scaled as in Liu et al., arXiv 2502.16982."""

import math
from dataclasses import KW_ONLY, dataclass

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
    `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, in float32 where that has bfloat16.

    Args:
        rounds: Takes this many rounds, each with coefficients fitted to it, in place of the five.
        row_beta: Divides each row of the step by its root mean square, averaged over steps with
            this beta, and then scales the step to a root mean square of 0.2 (NorMuon; Li et al.,
            arXiv 2510.05491).
    """

    lr: Rate = 1e-3
    momentum: Beta = 0.95
    nesterov: bool = True
    weight_decay: Rate = 0.0
    _: KW_ONLY
    rounds: Size | None = None
    row_beta: Beta | None = None

    def companion(self) -> Rule:
        return AdamW(self.lr, (self.momentum, 0.99), weight_decay=self.weight_decay)

    def view(self, layout: Layout) -> View:
        return layout.matrices()

    def slots(self, shape: Shape) -> dict[str, Slot]:
        rows = {} if self.row_beta is None else {"rows": Slot((*shape[:-1], 1))}
        return {"m": Slot(shape)} | rows

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        row_beta = 0.0 if c.row_beta is None else c.row_beta
        return Scalars(lr=c.lr, beta=c.momentum, row_beta=row_beta, shrink=c.lr * c.weight_decay)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        new = {"m": average(state["m"], grad, c.beta)}
        ahead = average(new["m"], grad, c.beta) if self.nesterov else new["m"]
        unit = ahead * (1 / (xp.norm(ahead) + 1e-7))
        rounds = fitted_rounds(self.rounds) if self.rounds else _ROUNDS
        direction = orthogonalise(xp, unit, rounds, stretch=bool(self.rounds))
        gain = math.sqrt(max(grad.shape[-2:]))
        if "rows" in state:
            squares = xp.mean(direction * direction, -1)
            new["rows"] = average(state["rows"], squares, c.row_beta)
            gain = 1 / (xp.sqrt(new["rows"]) + 1e-8)
            gain = gain / (xp.sqrt(xp.mean(squares * gain * gain, -2)) + 1e-8)
        return -(c.lr * 0.2 * gain) * direction - c.shrink * param, new
