"""The namespace on TensorFlow tensors, eager or in a graph."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from talweg.ops.base import Array, Axes, Ops, T
from talweg.ops.tensorflow_versions import maybe_in_xla, xla_solvers

_JACOBI = {"max_iter": 100, "epsilon": 1e-15}


def _tensor(x: Array) -> Array:
    """`x` as a tensor. A Python float becomes float64, where TensorFlow would take float32."""
    return x if tf.is_tensor(x) else tf.constant(x, tf.float64)


def _alike(a: Array, b: Array) -> tuple[Array, Array]:
    dtype = next((x.dtype for x in (a, b) if tf.is_tensor(x)), tf.float64)
    return tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype)


def _precise_solvers(a: Array) -> Any:
    """XLA's solvers that reach float64's accuracy, or None where tf.linalg's are to be used.

    Under XLA, those of tf.linalg stop at float32's accuracy.
    """
    if a.dtype != tf.float64 or not maybe_in_xla():
        return None
    if (solvers := xla_solvers()) is None:
        warnings.warn(
            f"talweg cannot set the tolerance of XLA's solvers in TensorFlow {tf.__version__}: if "
            "this function is compiled by XLA, its float64 decompositions have only float32's "
            "accuracy. jit_compile=False avoids that",
            stacklevel=2,
        )
    return solvers


def _polish(a: Array, values: Array, vectors: Array) -> Array:
    """Refine eigenvectors from XLA, whose Jacobi sweeps stop at half the digits.

    One small rotation of each pair gives the rest.
    """
    rest = tf.matmul(vectors, a @ vectors, transpose_a=True)
    gaps = values[..., None, :] - values[..., :, None]
    turn = tf.where(abs(gaps) > 1e4 * abs(rest), rest / gaps, tf.zeros_like(rest))
    turn = (turn - tf.linalg.matrix_transpose(turn)) / 2
    return vectors + vectors @ (turn + turn @ turn / 2)


def _unary(function: Callable[[Array], Array]) -> Any:
    return lambda self, x: function(_tensor(x))


class TensorFlowOps(Ops):
    lib = tf

    def dtype(self, x: Array) -> str:
        return tf.as_dtype(x.dtype).name

    def astype(self, x: Array, dtype: str) -> Array:
        return tf.cast(_tensor(x), dtype)

    def on_accelerator(self, x: Array) -> bool:
        """Whether `x` is on an accelerator. In a graph, whether TensorFlow sees any at all."""
        if getattr(x, "device", ""):
            return tf.DeviceSpec.from_string(x.device).device_type != "CPU"
        return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())

    def bitcast(self, x: Array, dtype: str) -> Array:
        return tf.bitcast(x, dtype)

    def round_to(self, x: Array, dtype: str) -> Array:
        # XLA may drop a pair of casts as "excess precision", but not what is done to the bits.
        narrow = tf.cast(x, dtype)
        bits = tf.bitcast(narrow, f"int{8 * narrow.dtype.size}")
        magnitude = tf.bitcast(tf.bitwise.bitwise_and(bits, bits.dtype.max), dtype)
        return tf.sign(x) * tf.cast(magnitude, x.dtype)

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array = None) -> Array:
        return tf.fill(tuple(shape), self.astype(value, dtype))

    def arange(self, n: int, like: Array = None) -> Array:
        return tf.range(n, dtype=tf.int32)

    def eye(self, n: int, like: Array) -> Array:
        return tf.eye(n, dtype=like.dtype)

    sqrt = _unary(tf.sqrt)
    sign = _unary(tf.sign)
    exp = _unary(tf.exp)
    expm1 = _unary(tf.math.expm1)
    log = _unary(tf.math.log)
    sin = _unary(tf.sin)
    floor = _unary(tf.floor)
    isfinite = _unary(tf.math.is_finite)

    def maximum(self, a: Array, b: Array) -> Array:
        return tf.maximum(*_alike(a, b))

    def minimum(self, a: Array, b: Array) -> Array:
        return tf.minimum(*_alike(a, b))

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return tf.where(condition, *_alike(a, b))

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return tf.reduce_sum(x, axis, keepdims=axis is not None)

    def max(self, x: Array, axis: Axes = None) -> Array:
        return tf.reduce_max(x, axis, keepdims=axis is not None)

    def all(self, x: Array, axis: Axes = None) -> Array:
        return tf.reduce_all(x, axis, keepdims=axis is not None)

    def shape(self, x: Array) -> tuple[Array, ...]:
        return tuple(tf.shape(x)[i] if size is None else size for i, size in enumerate(x.shape))

    def argsort(self, x: Array) -> Array:
        return tf.argsort(x, axis=-1, stable=True)

    def take(self, vectors: Sequence[Array], index: int | Sequence[int]) -> list[Array]:
        return [tf.gather(x, index) for x in vectors]

    def take_columns(self, x: Array, order: Array) -> Array:
        return tf.gather(x, order[..., 0, :], axis=-1, batch_dims=len(x.shape) - 2)

    def full_precision(self) -> AbstractContextManager[Ops]:
        return nullcontext(_FullPrecisionOps())

    def eigh(self, a: Array) -> tuple[Array, Array]:
        xla = _precise_solvers(a)
        if xla is None:
            return tf.linalg.eigh(a)
        values, vectors = xla.self_adjoint_eig(a, lower=True, **_JACOBI)
        values, vectors = tf.ensure_shape(values, a.shape[:-1]), tf.ensure_shape(vectors, a.shape)
        return values, _polish(a, values, vectors)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        xla = _precise_solvers(a)
        values, u, v = tf.linalg.svd(a) if xla is None else xla.svd(a, **_JACOBI)
        values, u, v = map(tf.ensure_shape, (values, u, v), (a.shape[:-1], a.shape, a.shape))
        return u, values, self.transpose(v)

    def cond(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        if tf.is_symbolic_tensor(condition):
            return tf.cond(condition, then, otherwise)
        return super().cond(condition, then, otherwise)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        return tf.while_loop(condition, lambda values: (body(values),), (carry,))[0]


class _FullPrecisionOps(TensorFlowOps):
    """The namespace whose float32 products avoid TF32, by running in float64 on an accelerator.

    TensorFlow reads its TF32 switch while a graph runs, when no code of ours can set it.
    """

    def matmul(self, a: Array, b: Array) -> Array:
        if a.dtype != tf.float32 or not self.on_accelerator(a):
            return tf.matmul(a, b)
        return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), tf.float32)

    def wide_matmul(self, a: Array, b: Array) -> Array:
        if a.dtype == tf.float16:  # TF32 holds all of its digits
            return tf.matmul(self.widen(a), self.widen(b))
        return self.matmul(a, b)


xp = TensorFlowOps()
