"""Tells the compiler to shard one array as it shards another.

On a mesh with automatic axes, a traced array does not know its sharding. Left to itself, the
compiler may return state that is sharded otherwise than it came, and the next step then compiles
anew. JAX had `shard_alike` for this until 0.11. Its partitioner, Shardy, still has the sharding
groups that did the work, and `jax.extend` reaches them in every release that talweg supports.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from talweg.ops import Array
from talweg.ops.jax import vary, varying

# A group's number holds for a whole program. These start far above any that JAX gives out.
_GROUPS = itertools.count(2**30)


def sharded_as(x: Array, like: Array) -> Array:
    """`x`, sharded as `like`, which has its shape."""
    primitive = _grouping_primitive()
    if primitive is None or not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return _hinted(x, like)
    return primitive.bind(x, like, group=next(_GROUPS))


def _hinted(x: Array, like: Array) -> Array:
    """Nudge the compiler to shard `x` as `like`, where there are no sharding groups.

    `x` comes out of a loop of one round that starts at `like`, and the compiler then removes the
    loop. It has no effect if the compiler has already cut `x` along other axes.
    """
    start, x = vary((like.astype(x.dtype), x), varying((like, x)))
    return jax.lax.fori_loop(0, 1, lambda *_: x, start)


@functools.cache
def _grouping_primitive() -> Any:
    """An operation that returns the first of two arrays and puts both in one sharding group.

    It is None if this JAX lacks any of the parts.
    """
    try:
        from jax.extend.core import Primitive
        from jax.extend.mlir.dialects.sdy import sharding_group
        from jax.interpreters.ad import primitive_jvps
        from jax.interpreters.batching import primitive_batchers
        from jax.interpreters.mlir import register_lowering
    except ImportError:
        return None

    def first(x: Any, like: Any, *, group: int) -> Any:
        return x

    def lower(context: Any, *pair: Any, group: int) -> list[Any]:
        for value in pair:
            sharding_group(value, group)
        return [pair[0]]

    def differentiate(pair: Sequence[Array], tangents: Sequence[Array], *, group: int) -> Any:
        return primitive.bind(*pair, group=group), tangents[0]

    def batch(pair: Sequence[Array], axes: Sequence[int | None], *, group: int) -> Any:
        """Under `vmap` the two keep one shape only if they are mapped along the same axis."""
        return sharded_as(*pair) if axes[0] == axes[1] else pair[0], axes[0]

    primitive = Primitive("talweg_sharded_as")
    primitive.def_impl(first)
    primitive.def_abstract_eval(first)
    register_lowering(primitive, lower)
    primitive_jvps[primitive] = differentiate
    primitive_batchers[primitive] = batch
    return primitive
