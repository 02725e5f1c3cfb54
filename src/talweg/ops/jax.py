"""The namespace on JAX arrays and tracers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from talweg.ops.base import Array, Ops, T


class JaxOps(Ops):
    lib = jnp

    def widest_float(self, like: Array = None) -> str:
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def wide_types(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def round_to(self, x: Array, dtype: str) -> Array:
        # XLA may drop a pair of casts as "excess precision"; it must honour the barrier.
        return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return jnp.concat(list(arrays), axis=axis)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)

    def cond(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        if isinstance(condition, jax.core.Tracer):
            return jax.lax.cond(condition, then, otherwise)
        return super().cond(condition, then, otherwise)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        return jax.lax.while_loop(condition, body, carry)


xp = JaxOps()
