"""Adafactor, from Shazeer and Stern, arXiv 1804.04235."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from talweg._config import NonNegative, Positive, Size
from talweg.layout import Layout, Shape, View
from talweg.linalg.products import epsilon
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State, average, is_zero
from talweg.schedules import AdafactorPower
from talweg.schedules.base import Beta, Rate, Share


@dataclass(frozen=True)
class Adafactor(Rule):
    """Adafactor as Lingvo has it: second moments kept as one row and one column.

        R, C ← the decay-averages of the row and column means of g² + eps[0];   V = R·C/mean(R)
        u = g/√V;   u ← u/max(1, rms(u)/clip_threshold)
        Δ = lr·max(rms(θ), eps[1])·u;   m ← β1·m + (1 − β1)Δ;   θ ← θ − m − lr·λθ

    The keyword-only arguments give other libraries' variants, and `talweg.preset` sets them.

    Args:
        lr: The learning rate. With `parameter_scale` it is a share of the weights' size.
        decay: How much of R and C is kept at each step. By default it rises from 0 towards 1.
        beta1: β1, how much of the momentum m is kept at each step. At 0, m is not stored.
        clip_threshold: The largest rms that u may have, or None for no limit.
        parameter_scale: Scale the step by the weights' rms. Without it, Δ = lr·u.
        min_dim_to_factor: Two axes are factored only if both are at least this long. Otherwise V is
            kept for each weight, as in Adam.
        eps: What is added to g², and the least value that rms(θ) counts for. None for the first
            stands for the machine epsilon of the state's type.
        weight_decay: λ, the strength of the decoupled weight decay.
        factor: Which two axes to factor: the "largest"; the "channels", which come last in Keras;
            those that are "trailing" in torch, which for a convolution are spatial; or None.
        relative_step: Δ takes min(lr, 1/√t) in place of lr.
        eps_floors: Add nothing to g², and hold mean(R) and √V at eps[0] or above instead.
        shrink_by: What multiplies λθ: "lr"; "lr_first", which is lr with rms(θ) taken after the
            decay; "scaled_lr", the factor on u in Δ; or None for nothing.

    Examples:
        A matrix of 65,536 weights needs only 512 numbers of state.

        >>> layer = nn.Linear(256, 256, bias=False)
        >>> state = tw.torch.Optimizer(layer, tw.Adafactor()).state[layer.weight]
        >>> state["rows"].numel(), state["columns"].numel()
        (256, 256)
    """

    lr: Rate = 1e-2
    decay: Share = field(default_factory=AdafactorPower)
    beta1: Beta = 0.0
    clip_threshold: Positive | None = 1.0
    parameter_scale: bool = True
    min_dim_to_factor: Size = 128
    eps: tuple[Positive | None, NonNegative] = (1e-30, 1e-3)
    weight_decay: Rate = 0.0
    _: KW_ONLY
    factor: Literal["largest", "channels", "trailing"] | None = "largest"
    relative_step: bool = False
    eps_floors: bool = False
    shrink_by: Literal["lr", "lr_first", "scaled_lr"] | None = "lr"

    @property
    def reads_param(self) -> bool:
        return self.parameter_scale or super().reads_param

    def view(self, layout: Layout) -> View:
        """(1, other axes, rows, columns) where factored, and (1, rows, columns) where not."""
        shape = layout.shape
        pair = sorted(_CANDIDATES[self.factor](layout)[-2:]) if self.factor else []
        if len(pair) < 2 or min(shape[axis] for axis in pair) < self.min_dim_to_factor:
            rows = shape[0] if len(shape) > 1 else 1
            return View(shape, tuple(range(len(shape))), (1, rows, layout.size // rows))
        others = [axis for axis in range(len(shape)) if axis not in pair]
        first, second = pair  # V is the same either way round
        dims = (1, math.prod(shape[axis] for axis in others), shape[first], shape[second])
        return View(shape, (*others, first, second), dims)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {} if is_zero(self.beta1) else {"m": Slot(shape, kind="signed")}
        if len(shape) == 3:
            return slots | {"v": Slot(shape, kind="nonnegative")}
        return slots | {
            "rows": Slot((*shape[:-1], 1)),
            "columns": Slot((*shape[:-2], 1, shape[-1])),
        }

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        rate = xp.minimum(c.lr, 1 / xp.sqrt(xp.real(step) + 1)) if self.relative_step else c.lr
        shrink = c.weight_decay * {"scaled_lr": rate, None: 1.0}.get(self.shrink_by, c.lr)
        return Scalars(
            rate=rate,
            decay=c.decay,
            beta1=c.beta1,
            threshold=1.0 if c.clip_threshold is None else c.clip_threshold,
            eps=0.0 if c.eps[0] is None else c.eps[0],
            least_scale=c.eps[1],
            shrink=shrink,
            shrunk=abs(1 - shrink) if self.shrink_by == "lr_first" else 1.0,
        )

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        u, new = self._normalise(xp, grad, state, c)
        rate, shrink = c.rate, c.shrink
        if self.clip_threshold is not None:
            rate = rate / xp.maximum(_rms(xp, u) / c.threshold, 1.0)
        if self.parameter_scale:
            scale = xp.maximum(c.shrunk * _rms(xp, param), c.least_scale)
            rate, shrink = rate * scale, shrink * scale if self.shrink_by == "scaled_lr" else shrink
        delta = rate * u
        if "m" in state:
            delta = new["m"] = average(state["m"], delta, c.beta1)
        return -delta, -shrink * param, new

    def _normalise(self, xp: Ops, grad: Array, state: State, c: Scalars) -> tuple[Array, State]:
        eps = epsilon(xp, grad) if self.eps[0] is None else c.eps

        def renewed(slot: str, square: Array) -> Array:
            return average(state[slot], square if self.eps_floors else square + eps, c.decay)

        def floored(x: Array) -> Array:
            return xp.maximum(x, eps) if self.eps_floors else x

        square = grad * grad
        if "v" in state:
            v = renewed("v", square)
            return grad / floored(xp.sqrt(v)), {"v": v}
        rows = renewed("rows", xp.mean(square, -1))
        columns = renewed("columns", xp.mean(square, -2))
        # Roots first: R·C underflows float32 wherever the gradient is zero.
        by_row, by_column = xp.sqrt(rows) / xp.sqrt(floored(xp.mean(rows, -2))), xp.sqrt(columns)
        if self.eps_floors:
            u = grad / floored(by_row * by_column)
        else:
            u = grad * (1 / by_row) * (1 / by_column)  # no division for each element
        return u, {"rows": rows, "columns": columns}


def _rms(xp: Ops, x: Array) -> Array:
    return xp.sqrt(xp.mean(x * x, tuple(range(1, len(x.shape)))))


# Each of these orders a parameter's axes in the same way in every framework's layout, and the last
# two are factored.


def _by_size(layout: Layout) -> Sequence[int]:
    """Ties go by the order of the axes in JAX, as in optax."""
    rank = [{"b": 0, "i": 2, "o": 3}.get(letter, 1) for letter in layout.axes]
    return sorted(range(len(rank)), key=lambda axis: (layout.shape[axis], rank[axis]))


def _channels(layout: Layout) -> Sequence[int]:
    return [axis for axis, letter in enumerate(layout.axes) if letter in "boi"]


def _spatial_last(layout: Layout) -> Sequence[int]:
    """Where spatial axes come first, the channels are the other way round as well."""
    channels = _channels(layout)
    spatial = [axis for axis in range(len(layout.axes)) if axis not in channels]
    flipped = spatial and spatial[-1] < channels[-1]
    return [*(reversed(channels) if flipped else channels), *spatial]


_CANDIDATES = {"largest": _by_size, "channels": _channels, "trailing": _spatial_last}
