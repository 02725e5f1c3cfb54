"""Finds the k largest magnitudes among several arrays, without sorting or joining them.

Magnitudes order like their bits, so they are ranked as integer keys, which no framework rounds or
flushes to zero. A key array lives only while it is read: there is never a second copy of a model.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from talweg.layout import View
from talweg.ops import Array, Ops

Keys: TypeAlias = Callable[[], Array]
"""Computes one array's keys: non-negative integers, of the same type for all the arrays."""

_INTEGER = {"float32": "int32", "float64": "int64"}
_DIGIT = 16  # bits that one histogram resolves


def infinity_key(dtype: str) -> int:
    """The highest key that `magnitude_keys` gives."""
    return int(np.array(np.inf, dtype).view(_INTEGER[dtype]))


def magnitude_keys(xp: Ops, x: Array, dtype: str) -> Array:
    """Integers that order like |x| in `dtype`. NaN ranks as infinity: pruning must not hide it."""
    bits = xp.bitcast(abs(xp.astype(x, dtype)), _INTEGER[dtype])
    return xp.minimum(bits, infinity_key(dtype))


def largest(
    xp: Ops, keys: Sequence[Keys], views: Sequence[View], k: Array, dtype: str, like: Array
) -> list[Array]:
    """Masks of the `k` largest keys, made from `dtype` on the device of `like`.

    Ties go to the earlier array, and then to the lower index of its view.
    """
    if len(keys) == 1:
        only = keys[0]()
        keys = [lambda: only]
    if not xp.in_host_memory(like):
        threshold, spare = _bisect(xp, keys, k, _INTEGER[dtype], like)
    elif len(keys) == 1:
        threshold, spare = _partition(np.asarray(only), k)
    else:
        threshold, spare = _histograms(keys, k, _INTEGER[dtype])
    masks = []
    for compute, view in zip(keys, views, strict=True):
        mask, ties = _mask(xp, compute(), view, threshold, spare)
        masks.append(mask)
        spare = spare - ties
    return masks


def _mask(xp: Ops, keys: Array, view: View, threshold: Array, spare: Array) -> tuple[Array, Array]:
    """Keep what is above `threshold` and the first `spare` ties. Also give the number of ties."""
    tied = keys == threshold
    ties = xp.count(tied)

    def split_ties() -> Array:
        place = xp.running_count(xp.reshape(view.arrange(xp, tied), (-1,)))
        room = xp.astype(xp.maximum(xp.minimum(ties, spare), 0), xp.dtype(place))
        return (keys > threshold) | (tied & view.restore(xp, place <= room))

    return xp.cond(ties <= spare, lambda: keys >= threshold, split_ties), ties


# Each search gives a threshold, and how many of the keys equal to it are among the k largest.


def _bisect(xp: Ops, keys: Sequence[Keys], k: Array, dtype: str, like: Array) -> tuple[Array, ...]:
    """Find the threshold one bit a pass. Only counts are kept, which suits XLA and GPUs."""

    def settle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        threshold, bit = carry
        trial = threshold + bit
        enough = sum(xp.count(compute() >= trial) for compute in keys) >= k
        return xp.where(enough, trial, threshold), bit // 2

    start = xp.full((), 0, dtype, like), 1 << (np.iinfo(dtype).bits - 2)
    threshold, _ = xp.while_loop(lambda carry: carry[1] > 0, settle, start)
    return threshold, k - sum(xp.count(compute() > threshold) for compute in keys)


def _partition(keys: np.ndarray, k: int) -> tuple[int, int]:
    """NumPy's quickselect, for one array."""
    if k == 0:
        return np.iinfo(keys.dtype).max, 0
    top = np.partition(keys.ravel("K"), -k)[-k:]
    return int(top[0]), int(np.count_nonzero(top == top[0]))


def _histograms(keys: Sequence[Keys], k: int, dtype: str) -> tuple[int, int]:
    """Radix selection: settle one digit of the threshold a pass, from its histogram."""
    if k == 0:
        return np.iinfo(dtype).max, 0
    width, prefix = np.iinfo(dtype).bits, 0
    for shift in range(width - _DIGIT, -1, -_DIGIT):
        counts = np.zeros(1 << _DIGIT, np.int64)
        for compute in keys:
            digits = np.asarray(compute()).ravel("K") >> shift
            if shift < width - _DIGIT:
                digits = digits[digits >> _DIGIT == prefix] - (prefix << _DIGIT)
            found = np.bincount(digits)
            counts[: len(found)] += found
        at_least = np.cumsum(counts[::-1])[::-1]
        digit = int(np.count_nonzero(at_least >= k)) - 1
        k -= int(at_least[digit] - counts[digit])
        prefix = prefix << _DIGIT | digit
    return prefix, k
