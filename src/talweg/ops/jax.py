"""The namespace on JAX arrays and tracers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from talweg.ops.base import Array, Ops, T
from talweg.ops.jax_versions import is_traced, to_varying, varying_axes


class JaxOps(Ops):
    lib = jnp

    def widest_float(self, like: Array = None) -> str:
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def wide_types(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def on_accelerator(self, x: Array) -> bool:
        try:
            return any(device.platform != "cpu" for device in x.devices())
        except (AttributeError, TypeError):  # it is traced, or not yet on any device
            return jax.default_backend() != "cpu"

    def by_device(self, x: Array, cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
        """Let the compiler choose the branch, since a traced array has no device yet."""
        return jax.lax.platform_dependent(cpu=cpu, default=accelerator)

    def round_to(self, x: Array, dtype: str) -> Array:
        # XLA may drop a pair of casts as "excess precision"; it must honour the barrier.
        return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return arrays[0] if len(arrays) == 1 else jnp.concat(list(arrays), axis=axis)

    def take(self, vectors: Sequence[Array], index: int | Sequence[int]) -> list[Array]:
        """Index each vector, with the index hidden from the compiler.

        XLA builds an index that it knows into the kernel, and so compiles one for each tensor. Read
        from an array behind a barrier, the index is data, and like tensors share a kernel.
        """
        if not vectors:
            return []
        hidden = jax.lax.optimization_barrier(np.append(index, 2**31).astype("uint32"))
        if isinstance(index, int):
            place = jax.lax.index_in_dim(hidden, 0, keepdims=False)
            return [jax.lax.dynamic_index_in_dim(x, place, keepdims=False) for x in vectors]
        return [x[hidden[:-1]] for x in vectors]

    def mirror(self, a: Array) -> Array:
        # For a CPU, XLA takes seconds to compile a choice between a matrix and its transpose.
        return jnp.tril(a) + self.transpose(jnp.tril(a, -1))

    def eigh(self, a: Array) -> tuple[Array, Array]:
        return self._each_matrix(lambda x: tuple(jnp.linalg.eigh(x)), a)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        return self._each_matrix(lambda x: tuple(jnp.linalg.svd(x)), a)

    def qr(self, a: Array) -> Array:
        return self._each_matrix(super().qr, a)

    def _each_matrix(self, function: Callable[[Array], T], a: Array) -> T:
        if a.ndim == 2 or not a.size or not is_traced(a):
            return function(a)
        results = self.by_block(function, a.reshape(-1, *a.shape[-2:]))
        return jax.tree.map(lambda x: x.reshape(*a.shape[:-2], *x.shape[1:]), results)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)

    def wide_matmul(self, a: Array, b: Array) -> Array:
        highest, wide = jax.lax.Precision.HIGHEST, jnp.promote_types(a.dtype, jnp.float32)
        return jnp.matmul(a, b, precision=highest, preferred_element_type=wide)

    def cond(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        if not is_traced(condition):
            return super().cond(condition, then, otherwise)
        if not _in_shard_map():
            return jax.lax.cond(condition, then, otherwise)
        first, second = jax.jit(then), jax.jit(otherwise)  # so that each is traced only once
        axes = _outputs_varying(first) | _outputs_varying(second)
        return jax.lax.cond(condition, lambda: vary(first(), axes), lambda: vary(second(), axes))

    def call(self, function: Callable[..., T], *arrays: Array) -> T:
        return jax.jit(function, static_argnums=0)(self, *arrays)

    def by_block(self, function: Callable[[Any], T], blocks: Any) -> T:
        """On a CPU, the blocks go one at a time.

        jaxlib hands a batch of decompositions to its threads and waits on one of them, so it hangs
        once as many batches are under way as it has threads.
        """
        first = jax.tree.leaves(blocks)[0]
        if len(first) == 1 or self.on_accelerator(first):
            return function(blocks)
        results = jax.lax.map(function, jax.tree.map(lambda x: x[:, None], blocks))
        return jax.tree.map(lambda x: x[:, 0], results)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        if not _in_shard_map():
            return jax.lax.while_loop(condition, body, carry)
        axes = varying(carry) | _outputs_varying(jax.jit(body), carry)
        return jax.lax.while_loop(condition, lambda x: vary(body(x), axes), vary(carry, axes))


# Under `shard_map`, an array's type says along which axes it varies between devices, and the
# branches of a `cond` or the rounds of a loop must agree on that.


def varying(tree: Any) -> frozenset[str]:
    """The axes along which any of these arrays varies."""
    return _varying(map(jax.typeof, jax.tree.leaves(tree)))


def vary(tree: Any, axes: frozenset[str]) -> Any:
    """The same arrays, typed as varying along `axes`."""
    return jax.tree.map(lambda x: to_varying(x, tuple(axes - varying(x))), tree)


def _outputs_varying(jitted: Any, *args: Any) -> frozenset[str]:
    return _varying(jitted.trace(*args).jaxpr.out_avals)


def _varying(types: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*map(varying_axes, types))


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


xp = JaxOps()
