"""Replicas along a named axis of `shard_map` or `pmap`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from talweg.clipping import Clip, global_norm
from talweg.engine.batched import Refresh
from talweg.jax._settings import AxisName
from talweg.jax._tree import PyTree
from talweg.ops import Array, work_dtype
from talweg.ops.jax import vary, varying, xp
from talweg.ops.jax_versions import all_gather_invariant
from talweg.rules.base import State


def already_reduced(why: str) -> ValueError:
    return ValueError(
        f"Clip(per_replica=True) needs each replica's own gradient, but {why}. Use "
        "talweg.jax.train_step with axis_name, under shard_map or pmap"
    )


def own(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Mark the arrays as each replica's own, or `shard_map` would sum their gradients."""
    return vary(tree, tracked(axis_name))


def check_loss(loss: Array, params: PyTree, axis_name: AxisName) -> None:
    """Raise where the types show that the gradient would be off by the number of replicas."""
    if summed := varying(loss) - varying(params):
        raise ValueError(
            f"the loss varies along {sorted(summed)}, so shard_map would sum the replicas' "
            "gradients; give train_step that axis_name"
        )
    if not tracked(axis_name) <= varying(loss):
        raise ValueError(
            f"the loss is already reduced over {axis_name!r}; loss_fn should return this "
            "replica's own, which the step averages"
        )


def mean(tree: PyTree, share: Array, axis_name: AxisName) -> PyTree:
    """The average over replicas, in float32 or wider, where this one has that `share` of it."""
    if axis_name is None:
        return tree
    parts = jax.tree.map(lambda x: widen(x) * jnp.asarray(share, widen(x).dtype), tree)
    return jax.lax.psum(parts, axis_name)


def reduce(
    grads: Sequence[Array], clip: Clip | None, share: Array, axis_name: AxisName
) -> tuple[list[Array], Array]:
    """Average the gradients over the replicas, each clipped first if the clip is `per_replica`.

    It also returns the norm of the unclipped average if it clipped, and otherwise None.
    """
    plain = mean(list(grads), share, axis_name)
    if clip is None or not clip.per_replica or not jax.tree.leaves(plain):
        return plain, None
    factor = clip.factor(xp, global_norm(xp, jax.tree.leaves(grads)))
    clipped = jax.tree.map(lambda x: widen(x) * factor.astype(widen(x).dtype), list(grads))
    return mean(clipped, share, axis_name), global_norm(xp, jax.tree.leaves(plain))


def divide(axis_name: AxisName, refresh: Refresh) -> Refresh:
    """Wrap a refresh so that each replica does a share of the blocks, and gathers the others."""

    def divided(state: State) -> tuple[State, Array]:
        blocks, replicas = len(next(iter(state.values()))), jax.lax.axis_size(axis_name)
        if 1 in (blocks, replicas):
            return refresh(state)
        run = -(-blocks // replicas)
        mine = (jax.lax.axis_index(axis_name) * run + jnp.arange(run)) % blocks
        result = own(refresh({key: x[mine] for key, x in state.items()}), axis_name)
        if tracked(axis_name):
            gathered = all_gather_invariant(result, axis_name)
        else:
            gathered = jax.lax.all_gather(result, axis_name, tiled=True)
        return jax.tree.map(lambda x: x[:blocks], gathered)

    return divided


def widen(x: Array) -> Array:
    return jnp.asarray(x, work_dtype(str(jnp.result_type(x))))


def tracked(axis_name: AxisName) -> frozenset[str]:
    """The named axes along which JAX's types record whether an array varies between replicas.

    There are none under `pmap` or `check_vma=False`.
    """
    return frozenset() if axis_name is None else varying(jax.lax.axis_index(axis_name))
