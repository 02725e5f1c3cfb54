"""The two functions of an optax transformation, on the engine's functional step."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from talweg.engine import functional, memory
from talweg.engine.counters import Counters
from talweg.engine.functional import RunState
from talweg.engine.plan import Plan
from talweg.engine.validation import check_state
from talweg.jax import _mesh, _replicas
from talweg.jax._settings import Settings
from talweg.jax._tree import Leaves, PyTree
from talweg.ops import Array
from talweg.ops.jax import varying, xp
from talweg.rules.base import Preconditioner


def init(settings: Settings, params: PyTree) -> RunState:
    leaves = Leaves(params)
    plan = leaves.plan(settings.widened().recipe, dict(settings.layouts))
    if plan.recipe.lazy:
        warnings.warn(
            "lazy=True has no effect in JAX, whose gradients are dense: every row is updated",
            stacklevel=2,
        )
    memory.check_fits(plan.entries, _capacity(leaves.arrays))
    blank = functional.blank_state(plan, xp.widest_float())
    return blank.map(lambda x: _mesh.allocate(x, leaves.arrays))


@functools.partial(jax.jit, static_argnames="averaged")
def update(
    settings: Settings, grads: PyTree, state: RunState, params: PyTree, averaged: bool
) -> tuple[PyTree, RunState]:
    """A step on gradients that may be each replica's own, unless known to be `averaged`."""
    leaves = Leaves(grads if params is None else params)
    plan = fitted_plan(settings, leaves, state)
    if params is None:
        _check_needs_no_params(plan)
    given = leaves.gradients(grads)
    reduced, norm = _reduced(settings, given, averaged)
    values = [jnp.zeros_like(x) for x in leaves.arrays] if params is None else leaves.arrays
    deltas, state = advance(settings, plan, reduced, values, state, norm)
    # Wrappers expect the gradient's type, and exact zeros need at least the parameter's.
    pairs = zip(given, values, strict=True)
    dtypes = [x.dtype if grad is None else jnp.result_type(grad, x) for grad, x in pairs]
    return leaves.unflatten(list(map(jnp.astype, deltas, dtypes))), state


def fitted_plan(settings: Settings, leaves: Leaves, state: RunState) -> Plan:
    """The plan for these parameters, once it is certain that the state is theirs."""
    if not isinstance(state, RunState):
        raise TypeError(
            f"expected the state that this optimiser's init gave, got a {type(state).__name__}; "
            "restore a checkpoint with that state as the target"
        )
    with warnings.catch_warnings(action="ignore"):  # init has given them
        plan = leaves.plan(settings.widened().recipe, dict(settings.layouts))
    check_state(plan, state.named())
    return plan


def advance(
    settings: Settings,
    plan: Plan,
    grads: Sequence[Array],
    params: Sequence[Array],
    state: RunState,
    clipped_norm: Array,
) -> tuple[list[Array], RunState]:
    """The deltas, in float32 or wider, and the next state, from the average gradient."""
    axis_name = settings.axis_name
    share = _mesh.divide if axis_name is None else functools.partial(_replicas.divide, axis_name)

    def run(
        grads: Sequence[Array], params: Sequence[Array], state: RunState, norm: Array
    ) -> tuple[list[Array], RunState]:
        deltas, new = functional.step(
            xp, plan, grads, params, state, clipped_norm=norm, share=share, narrow=False
        )
        if settings.warn and _can_fail(plan):
            new = new._replace(tally=_announced(new.tally, state.tally))
        return deltas, new

    return _mesh.in_place(run, (list(params), state), grads, params, state, clipped_norm)


def _reduced(settings: Settings, grads: list[Array], averaged: bool) -> tuple[list[Array], Array]:
    """The average gradient, and its norm if it has been clipped by replica."""
    clip, axis_name = settings.recipe.clip, settings.axis_name
    tracked = _replicas.tracked(axis_name)
    done = tracked - varying(grads)
    if clip and clip.per_replica:
        if axis_name is None:
            raise _replicas.already_reduced("without axis_name it sees only their average")
        if averaged or done:
            raise _replicas.already_reduced(f"these are already reduced over {axis_name!r}")
    if axis_name is None or averaged or (done and done == tracked):
        return grads, None
    return _replicas.reduce(grads, clip, 1 / jax.lax.axis_size(axis_name), axis_name)


def _check_needs_no_params(plan: Plan) -> None:
    for entry in plan.entries:
        reasons = {
            type(entry.rule).__name__: entry.rule.reads_param,
            "pruning": entry.pruned,
            "Kahan compensation": entry.compensated,
        }
        for reason in filter(reasons.get, reasons):
            raise ValueError(
                f"{reason} reads the value of {entry.name}, so pass params: "
                "update(grads, state, params)"
            )


def _can_fail(plan: Plan) -> bool:
    return plan.recipe.guarded or any(isinstance(e.rule, Preconditioner) for e in plan.entries)


def _announced(tally: Counters, before: Counters) -> Counters:
    """The tally, after a visit to the host if there is a streak to warn of.

    `jax.debug.callback` is an effect, and would put every step on jit's slow dispatch path. A pure
    callback is none, and is kept by having the count pass through it.
    """

    def warn(tally: Counters, before: Counters, replica: Array) -> Array:
        if replica == 0:
            tally.warn(before)
        return tally.skipped

    def visit() -> Array:
        result = jax.ShapeDtypeStruct((), tally.skipped.dtype)
        axes = jax.sharding.get_abstract_mesh().manual_axes
        replica = jax.lax.axis_index(axes) if axes else 0
        return jax.pure_callback(warn, result, *plain, replica, vmap_method="sequential")

    plain = jax.lax.stop_gradient((tally, before))
    return tally._replace(skipped=xp.cond(tally.alarming(before), visit, lambda: tally.skipped))


def _capacity(params: Sequence[Array]) -> float:
    """The bytes of memory on the devices that hold these parameters."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None:
        return memory.host_memory() * jax.process_count()
    mesh = _mesh.mesh_of(params)
    return limit * (mesh.size if mesh else 1)
