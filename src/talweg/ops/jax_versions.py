"""What differs between the releases of JAX that talweg supports."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from talweg.ops.base import Array


def is_traced(x: object) -> bool:
    """Whether `x` stands for an array inside `jit` or another transformation.

    JAX has been emptying `jax.core`. Without its `Tracer`, the sign is that `x` is on no device.
    """
    if tracer := getattr(getattr(jax, "core", None), "Tracer", None):
        return isinstance(x, tracer)
    try:
        if isinstance(x, jax.Array):
            x.devices()
    except jax.errors.ConcretizationTypeError:
        return True
    return False


def varying_axes(array_type: Any) -> frozenset[str]:
    """The axes of `shard_map` along which an array of this type differs between devices."""
    if hasattr(array_type, "manual_axis_type"):  # from JAX 0.10
        return array_type.manual_axis_type.varying
    if hasattr(array_type, "vma"):
        return array_type.vma
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    # A guess could average a gradient twice, or not at all.
    raise RuntimeError(
        f"talweg cannot tell which arrays vary under shard_map or pmap in JAX {jax.__version__}; "
        "use jit on a mesh, or upgrade talweg"
    )


def to_varying(x: Array, axes: tuple[str, ...]) -> Array:
    """The same array, typed as varying along `axes` too."""
    if hasattr(jax.lax, "pcast"):  # from JAX 0.8.2
        return jax.lax.pcast(x, axes, to="varying")
    return jax.lax.pvary(x, axes)


def all_gather_invariant(tree: Any, axis_name: Hashable) -> Any:
    """The replicas' arrays joined along their first axis, and typed as equal on all replicas."""
    if jax.__version_info__ >= (0, 10):
        return jax.lax.all_gather(tree, axis_name, tiled=True, to="invarying")

    def join(x: Array) -> Array:
        """A sum is typed as equal everywhere, and is exact where all other replicas add zeros."""
        mine = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
        placed = jnp.where(mine.reshape(-1, *[1] * x.ndim), x, jnp.zeros_like(x))
        return jnp.concat(list(jax.lax.psum(placed, axis_name).astype(x.dtype)))

    return jax.tree.map(join, tree)
