"""Block sparsity: the canonical view is tiled with blocks, which stay or go whole."""

import numpy as np

from talweg.layout import Layout
from talweg.ops import Array, Ops
from talweg.pruning.selection import magnitude_keys


def grid(layout: Layout, block: tuple[int, int]) -> Layout:
    """The layout of the blocks. Those along the last row and column may be smaller."""
    batch, rows, columns = layout.dims
    return Layout((batch, -(-rows // block[0]), -(-columns // block[1])), "boi")


def keys(xp: Ops, weight: Array, layout: Layout, dtype: str, block: tuple[int, int]) -> Array:
    """Keys that order the blocks by the mean magnitude of the weights in them.

    They have the same bits in every framework: the order of the additions is spelled out, there
    is no division for a compiler to rewrite, and subnormals, which XLA flushes, count as zero.
    """
    x = abs(xp.astype(layout.matrices().arrange(xp, weight), dtype))
    x = xp.where(x < float(np.finfo(dtype).tiny), 0.0, x)
    for size in block:
        x = xp.transpose(_pool_rows(xp, x, size))
    return magnitude_keys(xp, x, dtype)


def expand(xp: Ops, mask: Array, layout: Layout, block: tuple[int, int]) -> Array:
    """The mask of the weights, from that of the blocks."""
    batch, rows, columns = mask.shape
    _, outputs, inputs = layout.dims
    height, width = min(block[0], outputs), min(block[1], inputs)
    tiles = xp.broadcast_to(mask[:, :, None, :, None], (batch, rows, height, columns, width))
    whole = xp.reshape(tiles, (batch, rows * height, columns * width))
    return layout.matrices().restore(xp, whole[:, :outputs, :inputs])


def _pool_rows(xp: Ops, x: Array, size: int) -> Array:
    """Sum every `size` rows. A shorter run at the end is scaled up as if it were whole."""
    batch, rows, columns = x.shape
    count, rest = divmod(rows, size)
    parts = []
    if count:
        parts.append(_fold(xp, xp.reshape(x[:, : count * size], (batch, count, size, columns))))
    if rest:
        parts.append(_fold(xp, x[:, None, count * size :]) * (size / rest))
    return xp.concat(parts, 1)


def _fold(xp: Ops, x: Array) -> Array:
    """Sum over axis 2 by adding halves, so that every framework adds in the same order."""
    while (n := x.shape[2]) > 1:
        halves = x[:, :, : n // 2] + x[:, :, n // 2 : n // 2 * 2]
        x = xp.concat([halves, x[:, :, -1:]], 2) if n % 2 else halves
    return x[:, :, 0]
