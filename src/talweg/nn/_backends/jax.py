"""The model helpers' operations in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from talweg.ops import Array


def _widened(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap an activation so that it computes half precision in float32.

    Otherwise JAX rounds every intermediate, and eˣ and GELU's x³ overflow.
    """

    def kernel(x: Array) -> Array:
        half = x.dtype in (jnp.float16, jnp.bfloat16)
        return function(x.astype(jnp.float32)).astype(x.dtype) if half else function(x)

    return kernel


KERNELS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.2),
    "sigmoid": _widened(jax.nn.sigmoid),
    "tanh": jnp.tanh,
    "gelu": _widened(lambda x: jax.nn.gelu(x, approximate=False)),
    "gelu_approximate": _widened(jax.nn.gelu),
    "silu": _widened(jax.nn.silu),
    "softplus": _widened(jax.nn.softplus),
    "glu": _widened(jax.nn.glu),
}


def dense(x: Array) -> Array:
    return x


def shape(x: Array) -> Sequence[Array]:
    return x.shape


def halves(x: Array) -> Sequence[Array]:
    return jnp.split(x, 2, axis=-1)


def constant(x: Array) -> Array:
    return jax.lax.stop_gradient(x)


def argmax(x: Array, axis: int) -> Array:
    return jnp.argmax(x, axis)


def dtype_name(dtype: Any) -> str:
    return (jnp.result_type(float) if dtype is None else jnp.dtype(dtype)).name


def uniform(generator: Any, shape: Sequence[Array], dtype: str, like: Array = None) -> Array:
    if generator is None:
        raise TypeError("JAX has no global generator: pass a key, such as jax.random.key(0)")
    return jax.random.uniform(generator, tuple(shape), dtype)
