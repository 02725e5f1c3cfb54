"""Adafactor, from Shazeer and Stern, arXiv 1804.04235."""

import math
from dataclasses import dataclass, field

from talweg._config import NonNegative, Positive, Size
from talweg.layout import Layout, Shape, View
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average, is_zero
from talweg.schedules import AdafactorPower
from talweg.schedules.base import Beta, Rate, Share


@dataclass(frozen=True)
class Adafactor(Rule):
    """Adafactor as Lingvo has it: second moments kept as one row and one column.

        R, C ← the `decay`-averages of the row and column means of g² + eps[0];   V = R·C/mean(R)
        u = g/√V;   u ← u/max(1, rms(u)/clip_threshold)
        Δ = lr·max(rms(θ), eps[1])·u;   m ← β1·m + (1 − β1)Δ;   θ ← θ − m − lr·λθ

    The two largest axes are factored if both reach `min_dim_to_factor`; otherwise V is kept whole.
    Without `parameter_scale`, Δ = lr·u. Other libraries differ in many details: see `preset`.
    """

    lr: Rate = 1e-2
    decay: Share = field(default_factory=AdafactorPower)
    beta1: Beta = 0.0
    clip_threshold: Positive | None = 1.0
    parameter_scale: bool = True
    min_dim_to_factor: Size = 128
    eps: tuple[Positive, NonNegative] = (1e-30, 1e-3)
    weight_decay: Rate = 0.0

    @property
    def reads_param(self) -> bool:
        return self.parameter_scale or super().reads_param

    def view(self, layout: Layout) -> View:
        """(1, other axes, rows, columns) where factored, and (1, rows, columns) where not."""
        shape = layout.shape
        # Ties go by the canonical order, so that every framework factors the same axes.
        largest = sorted(layout.order, key=lambda axis: -shape[axis])[:2]
        if len(largest) < 2 or shape[largest[1]] < self.min_dim_to_factor:
            rows = shape[0] if len(shape) > 1 else 1
            return View(shape, tuple(range(len(shape))), (1, rows, layout.size // rows))
        others = [axis for axis in range(len(shape)) if axis not in largest]
        first, second = sorted(largest)  # V is the same either way round
        dims = (1, math.prod(shape[axis] for axis in others), shape[first], shape[second])
        return View(shape, (*others, first, second), dims)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {} if is_zero(self.beta1) else {"m": Slot(shape)}
        if len(shape) == 3:
            return slots | {"v": Slot(shape)}
        return slots | {
            "rows": Slot((*shape[:-1], 1)),
            "columns": Slot((*shape[:-2], 1, shape[-1])),
        }

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        return Scalars(
            lr=c.lr,
            decay=c.decay,
            beta1=c.beta1,
            threshold=1.0 if c.clip_threshold is None else c.clip_threshold,
            eps=c.eps[0],
            least_scale=c.eps[1],
            shrink=c.lr * c.weight_decay,
        )

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        u, new = self._normalise(xp, grad, state, c)
        rate = c.lr
        if self.clip_threshold is not None:
            rate = rate / xp.maximum(_rms(xp, u) / c.threshold, 1.0)
        if self.parameter_scale:
            rate = rate * xp.maximum(_rms(xp, param), c.least_scale)
        delta = rate * u
        if "m" in state:
            delta = new["m"] = average(state["m"], delta, c.beta1)
        return -delta - c.shrink * param, new

    def _normalise(self, xp: Ops, grad: Array, state: State, c: Scalars) -> tuple[Array, State]:
        square = grad * grad
        if "v" in state:
            v = average(state["v"], square + c.eps, c.decay)
            return grad / xp.sqrt(v), {"v": v}
        rows = average(state["rows"], xp.mean(square, -1) + c.eps, c.decay)
        columns = average(state["columns"], xp.mean(square, -2) + c.eps, c.decay)
        # Roots first: R·C underflows float32 wherever the gradient is zero.
        by_row = xp.sqrt(xp.mean(rows, -2)) / xp.sqrt(rows)
        return grad * by_row * (1 / xp.sqrt(columns)), {"rows": rows, "columns": columns}


def _rms(xp: Ops, x: Array) -> Array:
    return xp.sqrt(xp.mean(x * x, tuple(range(1, len(x.shape)))))
