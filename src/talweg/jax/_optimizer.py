"""What talweg offers in optax's own forms: transformations and schedules."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from talweg._config import WrongType, convert
from talweg.engine.parameters import Hints
from talweg.jax import _step
from talweg.jax._settings import AxisName, Settings
from talweg.jax._state import PrunerState, State
from talweg.jax._tree import PyTree
from talweg.ops.jax import xp
from talweg.pruning import Prune
from talweg.recipe.recipe import Recipe, as_recipe, pruning_alone
from talweg.rules import Rule
from talweg.schedules.base import Rate, Schedule, evaluate

AVERAGED = "talweg_averaged"
"""The keyword by which the train step tells a chained optimiser that the gradients are averaged."""


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation that also has its `settings`, for the train step to read."""

    settings: Settings


def optimizer(
    recipe: Recipe | Rule,
    *,
    layouts: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    axis_name: AxisName = None,
    warn: bool = True,
    diagnostics: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The recipe as an optax transformation. Its updates are final: add them to the parameters.

    A parameter's name is its keys joined by "/". A gradient of None leaves it and its state alone.

    Args:
        recipe: A recipe, or a bare rule.
        layouts: What each axis of a parameter means, by name pattern, such as "oi" for (out, in).
            The default is Flax's: (..., in, out).
        roles: What a matrix is, by name pattern: "hidden", "embedding", "head" or "vector".
        axis_name: The axis of `shard_map` or `pmap` over which to average the gradients and divide
            the refreshes. Under `jit` on a mesh, leave it out.
        warn: Warn of a long streak of skipped steps or failed roots. That takes a host callback,
            which `jax.export` and the persistent compilation cache do not accept.
        diagnostics: Keep in the state what `talweg.jax.diagnostics` gives, and have the warning of
            a skipped step name the parameter whose gradient was not finite.

    Examples:
        >>> params, grads = {"w": jnp.zeros(1)}, {"w": jnp.ones(1)}
        >>> tx = tw.jax.optimizer(tw.SGD(lr=0.5))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [-0.5]
    """
    settings = Settings(
        as_recipe(recipe),
        Hints.of(layouts, roles),
        axis_name,
        warn,
        convert(diagnostics, bool, "diagnostics"),
    )

    def update(
        updates: PyTree, state: State, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, State]:
        return _step.update(settings, updates, state, params, AVERAGED in extra_args)

    transformation = Optimizer(functools.partial(_step.init, settings), update)
    transformation.settings = settings
    return transformation


def pruner(
    prune: Prune,
    *,
    layouts: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Pruning for any optimiser: put it last in an `optax.chain`.

    Args:
        prune: How much to prune, and when.
        layouts: What each axis of a parameter means, by name pattern, as for `optimizer`.
        roles: What a matrix is, by name pattern, as for `optimizer`.

    Examples:
        >>> params = {"w": jnp.array([[1.0, 2.0], [3.0, 4.0]])}
        >>> tx = optax.chain(optax.sgd(0.5), tw.jax.pruner(tw.Prune(0.5, include="w")))
        >>> updates, state = jax.jit(tx.update)({"w": jnp.ones((2, 2))}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [[0.0, 0.0], [2.5, 3.5]]
    """
    if not isinstance(prune, Prune):
        raise WrongType(f"pruner takes a talweg.Prune, got {prune!r}")
    descent = optimizer(pruning_alone(prune), layouts=layouts, roles=roles)

    def update(
        updates: PyTree, state: PrunerState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PrunerState]:
        inner = state.pruning if isinstance(state, PrunerState) else state  # refused by `update`
        updates, run = descent.update(jax.tree.map(jnp.negative, updates), inner, params)
        return updates, PrunerState(run)

    return optax.GradientTransformationExtraArgs(lambda p: PrunerState(descent.init(p)), update)


def schedule(schedule: Schedule, lr: float = 1.0) -> optax.Schedule:
    """One of talweg's schedules as an optax schedule, lr × schedule(count), for any optimiser.

    Args:
        schedule: One of `talweg.schedules`.
        lr: The rate that it multiplies.

    Examples:
        >>> rate = tw.jax.schedule(tw.schedules.Warmup(steps=4), lr=0.5)
        >>> tx = optax.adam(rate)
        >>> float(rate(2))
        0.25
    """
    if not isinstance(schedule, Schedule):
        raise WrongType(f"expected one of talweg.schedules, got {schedule!r}")
    lr = convert(lr, Rate, "lr")

    def rate(count: jax.Array | int) -> jax.Array:
        step = jnp.asarray(count)
        return xp.real(evaluate(xp, lr, step) * schedule.at(xp, step))

    return rate
