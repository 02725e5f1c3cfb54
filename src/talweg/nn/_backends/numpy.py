"""The model helpers' operations in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from talweg.ops import Array

_erfc = np.vectorize(math.erfc, otypes=[np.float64])  # NumPy has none of its own


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def kernel(x: Array) -> Array:
        with np.errstate(over="ignore"):
            result = function(x.astype(np.float64))
        return result if x.dtype.kind in "biu" else result.astype(x.dtype)

    return kernel


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Array:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


KERNELS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "leaky_relu": _in_float64(lambda x: np.maximum(x, 0.2 * x)),
    "sigmoid": _in_float64(_sigmoid),
    "tanh": np.tanh,
    "gelu": _in_float64(lambda x: x / 2 * _erfc(-x * math.sqrt(0.5))),
    "gelu_approximate": _in_float64(_gelu_tanh),
    "silu": _in_float64(lambda x: x * _sigmoid(x)),
    "softplus": _in_float64(lambda x: np.logaddexp(x, 0)),
}
"""The activations that the framework has a kernel for. The rest are built from these."""


def dense(x: Array) -> Array:
    """`x` as an ordinary array."""
    return np.asarray(x)


def shape(x: Array) -> Sequence[Array]:
    """The length of each axis: a number, or a tensor where it is not known until run time."""
    return x.shape


def halves(x: Array) -> Sequence[Array]:
    """The two halves of the last axis."""
    return np.split(x, 2, axis=-1)


def constant(x: Array) -> Array:
    """`x`, hidden from differentiation."""
    return x


def argmax(x: Array, axis: int) -> Array:
    """The index of the first maximum along `axis`."""
    return np.argmax(x, axis)


def dtype_name(dtype: Any) -> str:
    """The name of one of the framework's types, or of its usual float type for None."""
    return np.dtype(dtype).name


def uniform(generator: Any, shape: Sequence[Array], dtype: str, like: Array = None) -> Array:
    """Uniform numbers in [0, 1), on the device of `like`. The generator may be None."""
    generator = np.random.default_rng() if generator is None else generator
    if not isinstance(generator, np.random.Generator):
        raise TypeError(
            "the generator must be a numpy.random.Generator, a torch.Generator, a JAX key, "
            f"a tf.random.Generator or a TensorFlow seed, got {generator!r}"
        )
    return generator.random(tuple(shape), dtype=np.dtype(dtype))
