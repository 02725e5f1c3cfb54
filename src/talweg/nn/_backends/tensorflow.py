"""The model helpers' operations in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from talweg.ops import Array


def _widened(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap an activation so that it computes half precision in float32.

    Otherwise TensorFlow rounds every intermediate, and GELU's x³ overflows.
    """

    def kernel(x: Array) -> Array:
        half = x.dtype in (tf.float16, tf.bfloat16)
        return tf.cast(function(tf.cast(x, tf.float32)), x.dtype) if half else function(x)

    return kernel


KERNELS: dict[str, Callable[[Array], Array]] = {
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "leaky_relu": lambda x: tf.nn.leaky_relu(x, 0.2),
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "gelu": _widened(tf.nn.gelu),
    "gelu_approximate": _widened(lambda x: tf.nn.gelu(x, approximate=True)),
    "silu": tf.nn.silu,
    "softplus": _widened(tf.nn.softplus),
}


def dense(x: Array) -> Array:
    return tf.convert_to_tensor(x)


def shape(x: Array) -> Sequence[Array]:
    return [tf.shape(x, tf.int64)[i] if n is None else n for i, n in enumerate(x.shape)]


def halves(x: Array) -> Sequence[Array]:
    return tf.split(x, 2, axis=-1)


def constant(x: Array) -> Array:
    return tf.stop_gradient(x)


def argmax(x: Array, axis: int) -> Array:
    return tf.argmax(x, axis)


def dtype_name(dtype: Any) -> str:
    return "float32" if dtype is None else tf.as_dtype(dtype).name


def uniform(generator: Any, shape: Sequence[Array], dtype: str, like: Array = None) -> Array:
    shape = tf.convert_to_tensor([tf.cast(n, tf.int64) for n in shape], tf.int64)
    if generator is None:
        return tf.random.uniform(shape, dtype=dtype)
    if isinstance(generator, tf.random.Generator):
        return generator.uniform(shape, dtype=dtype)
    return tf.random.stateless_uniform(shape, generator, dtype=dtype)
