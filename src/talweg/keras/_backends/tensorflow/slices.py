"""Arithmetic on gradients that may be `tf.IndexedSlices`."""

from collections.abc import Sequence

import tensorflow as tf

from talweg.ops import Array, work_dtype
from talweg.ops.tensorflow import xp


class Divisible(tf.IndexedSlices):
    """Slices that can be divided, as Keras does to each gradient under `loss_scale_factor`."""

    def __truediv__(self, divisor: Array) -> tf.IndexedSlices:
        return tf.IndexedSlices(self.values / divisor, self.indices, self.dense_shape)


def is_sparse(grad: Array) -> bool:
    return isinstance(grad, tf.IndexedSlices)


def dense(grad: Array, shape: Sequence[int]) -> Array:
    if is_sparse(grad):
        grad = tf.math.unsorted_segment_sum(_wide(grad.values), grad.indices, shape[0])
    return tf.ensure_shape(grad, shape)


def coalesced(grad: tf.IndexedSlices) -> tf.IndexedSlices:
    """The same gradient with each row listed once, and its repeats summed."""
    rows, places = tf.unique(grad.indices)
    sums = tf.math.unsorted_segment_sum(_wide(grad.values), places, tf.size(rows))
    return tf.IndexedSlices(sums, rows, grad.dense_shape)


def add(a: Array, b: Array) -> Array:
    if not (is_sparse(a) and is_sparse(b)):
        return tf.convert_to_tensor(a) + tf.convert_to_tensor(b)
    values, rows = tf.concat([a.values, b.values], 0), tf.concat([a.indices, b.indices], 0)
    return tf.IndexedSlices(values, rows, a.dense_shape)


def _wide(values: Array) -> Array:
    """The values in float32 or wider, the type in which repeated rows are summed."""
    return xp.astype(values, work_dtype(xp.dtype(values)))
