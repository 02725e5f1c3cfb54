"""N:M sparsity: n of every m consecutive inputs stay."""

import math

from talweg.layout import Layout
from talweg.ops import Array, Ops
from talweg.pruning.selection import infinity_key, magnitude_keys


def channels(layout: Layout) -> int:
    """The number of inputs, without the spatial axes: sparse kernels group along these."""
    return math.prod(n for n, axis in zip(layout.shape, layout.axes, strict=True) if axis == "i")


def keys(xp: Ops, weight: Array, layout: Layout, dtype: str, pattern: tuple[int, int]) -> Array:
    """Keys that order the weights by magnitude, with the n largest of each group above all others.

    A ramp therefore prunes the smallest of the weights that the pattern would prune, and ends at
    n:m.
    """
    n, m = pattern
    view = layout.matrices()
    plain = view.arrange(xp, magnitude_keys(xp, weight, dtype))
    groups = xp.reshape(plain, (-1, m, layout.dims[2] // channels(layout)))
    place = xp.astype(xp.reshape(xp.arange(m, weight), (m, 1)), xp.dtype(groups))
    # An earlier rival wins a tie, so it counts as one higher.
    rivals = (groups[:, i : i + 1] + xp.astype(place > i, xp.dtype(groups)) for i in range(m))
    beaten = sum(xp.astype(rival > groups, "int32") for rival in rivals)
    return view.restore(xp, xp.where(beaten < n, infinity_key(dtype) + 1, groups))
