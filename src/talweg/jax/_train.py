"""The data-parallel train step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from talweg._config import Size, convert
from talweg.clipping import global_norm
from talweg.jax import _mesh, _replicas, _step
from talweg.jax._optimizer import AVERAGED, Optimizer
from talweg.jax._optimizer import optimizer as make_optimizer
from talweg.jax._settings import AxisName, Settings
from talweg.jax._tree import Leaves, PyTree
from talweg.ops import Array
from talweg.ops.jax import xp
from talweg.recipe import Recipe
from talweg.rules import Rule


class _Measured(NamedTuple):
    """What `jax.value_and_grad` gives, as a mean over `count` examples."""

    value: PyTree
    grads: PyTree
    count: Array


def train_step(
    loss_fn: Callable[[PyTree, PyTree], Any],
    optimizer: Recipe | Rule | optax.GradientTransformation,
    *,
    axis_name: AxisName = None,
    micro_batches: int = 1,
    has_aux: bool = False,
    count: Callable[[PyTree], Array] | None = None,
    donate: bool = False,
) -> Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree, Any, jax.Array]]:
    """A jitted `step(params, state, batch) -> (params, state, loss, grad_norm)`.

    The loss and the gradient are averages over replicas and micro-batches, weighted by their
    counts of examples. The norm is that of the average gradient without any clipping.

    Args:
        loss_fn: `loss_fn(params, batch)`, the mean loss over this replica's batch.
        optimizer: Any optax transformation, or a recipe or rule. `step.init` is its `init`.
        axis_name: The axis of `shard_map` or `pmap` that the step runs under; by default the
            optimiser's own. Under `jit` on a mesh, leave it out.
        micro_batches: Into how many parts to cut the batch along its first axis. They run one after
            another, and need not be equal.
        has_aux: `loss_fn` returns (loss, aux), and so does the step. Both are averaged.
        count: How many examples or tokens of a batch the loss is the mean of. By default, the
            length of the first axis.
        donate: Write the new parameters and state over the old ones, which saves a copy of both.
            The arrays that were passed in can then no longer be read.

    Examples:
        >>> def loss_fn(params, batch):
        ...     return jnp.mean((batch - params["mean"]) ** 2)
        >>> step = tw.jax.train_step(loss_fn, tw.SGD(lr=0.5))
        >>> params = {"mean": jnp.zeros(1)}
        >>> params, state, loss, grad_norm = step(params, step.init(params), jnp.array([1.0, 3.0]))
        >>> params["mean"].tolist(), float(loss), float(grad_norm)
        ([2.0], 5.0, 4.0)
    """
    if isinstance(optimizer, Recipe | Rule):
        optimizer = make_optimizer(optimizer)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"expected a recipe, a rule or an optax transformation, got {optimizer!r}")
    micro_batches = convert(micro_batches, Size, "micro_batches")
    settings = optimizer.settings if isinstance(optimizer, Optimizer) else None
    if settings:
        settings = _along(axis_name, settings)
        axis_name = settings.axis_name
    differentiate = jax.value_and_grad(loss_fn, has_aux=has_aux)

    @functools.partial(jax.jit, donate_argnums=(0, 1) if donate else ())
    def step(params: PyTree, state: PyTree, batch: PyTree) -> tuple[PyTree, PyTree, Any, Array]:
        mine = _replicas.own(_mesh.beside(params, batch), axis_name)

        def measure(batch: PyTree) -> _Measured:
            value, grads = differentiate(mine, batch)
            _replicas.check_loss(value[0] if has_aux else value, mine, axis_name)
            return _Measured(value, grads, (count or _length)(batch))

        local = _accumulate(measure, batch, micro_batches)
        local, share = _weigh(local, axis_name)
        if settings:
            _check_unreduced(settings, params, batch)
            deltas, state, norm = _apply(settings, local.grads, share, state, params)
        else:
            grads = _replicas.mean(local.grads, share, axis_name)
            deltas, state, norm = _apply_other(optimizer, grads, state, params)
        value = _replicas.mean(local.value, share, axis_name)
        return optax.apply_updates(params, deltas), state, value, norm

    step.init = optimizer.init
    return step


def _along(axis_name: AxisName, settings: Settings) -> Settings:
    if axis_name is None:
        return settings
    if settings.axis_name not in (None, axis_name):
        raise ValueError(
            f"axis_name is {axis_name!r}, but the optimiser's is {settings.axis_name!r}"
        )
    return dataclasses.replace(settings, axis_name=axis_name)


def _apply(
    settings: Settings, grads: PyTree, share: Array, state: PyTree, params: PyTree
) -> tuple[PyTree, PyTree, Array]:
    """The deltas, the state and the norm from this replica's gradient, which is never narrowed."""
    leaves, clip = Leaves(params), settings.recipe.clip
    plan = _step.plan_for(settings, leaves)
    average, clipped = _replicas.reduce(leaves.gradients(grads), clip, share, settings.axis_name)
    deltas, state = _step.advance(settings, plan, average, leaves.arrays, state, clipped)
    norm = global_norm(xp, average) if clipped is None else clipped
    return optax.tree.cast_like(leaves.unflatten(deltas), params), state, norm


def _apply_other(
    optimizer: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree
) -> tuple[PyTree, PyTree, Array]:
    """The same from the average gradient, for any transformation."""
    update = optax.with_extra_args_support(optimizer).update
    deltas, state = update(optax.tree.cast_like(grads, params), state, params, **{AVERAGED: True})
    return deltas, state, global_norm(xp, jax.tree.leaves(grads))


def _check_unreduced(settings: Settings, params: PyTree, batch: PyTree) -> None:
    """Without an axis name, clipping by replica is possible only where there is one replica."""
    clip = settings.recipe.clip
    if not (clip and clip.per_replica) or settings.axis_name is not None:
        return
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise _replicas.already_reduced("the step was given no axis_name")
    error = _replicas.already_reduced("under jit on a mesh the gradients arrive already reduced")
    if _mesh.mesh_of((params, batch)):
        raise error

    def refuse_if_sharded(sharding: jax.sharding.Sharding) -> None:
        if not sharding.is_fully_replicated:
            raise error

    if jax.device_count() > 1:  # only the compiler knows of an outer jit's in_shardings
        jax.debug.inspect_array_sharding(batch, callback=refuse_if_sharded)


def _weigh(local: _Measured, axis_name: AxisName) -> tuple[_Measured, Array]:
    """This replica's part, and its share of all the examples."""
    if axis_name is None:
        return local, 1.0
    count = xp.real(_replicas.own(jnp.asarray(local.count), axis_name))
    return _counted(local), count / jax.lax.psum(count, axis_name)


def _counted(part: _Measured) -> _Measured:
    """A mean over no examples is NaN, and is to weigh nothing."""
    return jax.tree.map(lambda x: jnp.where(part.count > 0, x, jnp.zeros_like(x)), part)


def _accumulate(measure: Callable[[PyTree], _Measured], batch: PyTree, parts: int) -> _Measured:
    """The mean over micro-batches. Their sizes differ by at most one, so two loops serve."""
    if parts == 1:
        return measure(batch)
    lengths = sorted({len(x) for x in jax.tree.leaves(batch) if x.ndim})
    if len(lengths) != 1 or lengths == [0]:
        raise ValueError(
            "micro_batches cuts a batch along the first axis of its arrays, which must have one "
            f"length above 0; got {lengths}"
        )
    size, longer = divmod(lengths[0], parts)
    loops = [(0, longer, size + 1), (longer * (size + 1), parts - longer, size)]
    sums = [_sum(measure, batch, *loop) for loop in loops if loop[1] and loop[2]]
    total = functools.reduce(optax.tree.add, sums)
    value, grads = jax.tree.map(lambda x: x / total.count.astype(x.dtype), total[:2])
    return _Measured(value, grads, total.count)


def _sum(
    measure: Callable[[PyTree], _Measured], batch: PyTree, start: int, parts: int, size: int
) -> _Measured:
    """The sums over the examples of `parts` micro-batches of one size, in float32 or wider."""

    @jax.jit  # traced once, for its types and for the loop
    def term(index: Array) -> _Measured:
        part = _counted(measure(jax.tree.map(lambda x: cut(x, index), batch)))
        value, grads = jax.tree.map(_replicas.widen, part[:2])
        value, grads = jax.tree.map(lambda x: x * part.count.astype(x.dtype), (value, grads))
        return _Measured(value, grads, xp.real(part.count))

    def cut(x: Array, index: Array) -> Array:
        return _mesh.rows(x, start + index * size, size) if x.ndim else x

    indices = jnp.arange(parts)
    zeros = jax.tree.map(jnp.zeros_like, term(indices[0]))
    return jax.lax.scan(lambda total, i: (optax.tree.add(total, term(i)), None), zeros, indices)[0]


def _length(batch: PyTree) -> int:
    """The number of examples: the first axis of the batch's arrays, apart from its scalars."""
    return next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 1)
