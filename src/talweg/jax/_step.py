"""The two functions of an optax transformation, on the engine's functional step."""

import functools
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from talweg.engine import functional, memory
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.engine.plan import Plan
from talweg.jax import _diagnostics, _host, _mesh, _replicas, _state, _upgrade
from talweg.jax._settings import Settings
from talweg.jax._state import State
from talweg.jax._tree import Leaves, PyTree
from talweg.ops import Array
from talweg.ops.jax import varying, xp

# A batch is no quicker on a CPU, and each copy into or out of it is a kernel to compile, whereas
# parameters of one shape that go singly share their kernels. Batches pay only for many parameters.
_LEAST_BATCH_ON_ONE_CPU = 8


def init(settings: Settings, params: PyTree) -> State:
    leaves = Leaves(params)
    # Every pattern would fail to match the placeholder, which has no parameters.
    with warnings.catch_warnings(action="ignore") if leaves.is_placeholder else nullcontext():
        plan = leaves.plan(settings.widened().recipe, settings.hints)
    if plan.recipe.lazy:
        warnings.warn(
            "lazy=True has no effect in JAX, whose gradients are dense: every row is updated",
            stacklevel=2,
        )
    memory.check_fits(plan.entries, _capacity(leaves.arrays))
    specs = functional.state_specs(plan, xp.widest_float())._replace(arrays=[])
    arrays = [
        {key: _mesh.allocate(spec, param) for key, spec in _state.specs_of(entry).items()}
        for entry, param in zip(plan.entries, leaves.arrays, strict=True)
    ]
    run = specs.map(lambda spec: _mesh.replicate(spec, leaves.arrays))
    state = _state.build(plan, leaves, run._replace(arrays=arrays))
    return (
        state._replace(diagnostics=_diagnostics.initial(leaves)) if settings.diagnostics else state
    )


@functools.partial(jax.jit, static_argnames="averaged")
def update(
    settings: Settings, grads: PyTree, state: State, params: PyTree, averaged: bool
) -> tuple[PyTree, State]:
    """optax's `update`. It averages the gradients over replicas, unless they are `averaged`."""
    leaves = Leaves(grads if params is None else params)
    plan = plan_for(settings, leaves)
    if params is None:
        _check_needs_no_params(settings, plan)
    given = leaves.gradients(grads)
    reduced, norm = _reduced(settings, given, averaged)
    values = [jnp.zeros_like(x) for x in leaves.arrays] if params is None else leaves.arrays
    deltas, state = advance(settings, plan, reduced, values, state, norm)
    # Wrappers expect the gradient's type, and exact zeros need at least the parameter's.
    pairs = zip(given, values, strict=True)
    dtypes = [x.dtype if grad is None else jnp.result_type(grad, x) for grad, x in pairs]
    return leaves.unflatten(list(map(jnp.astype, deltas, dtypes))), state


def plan_for(settings: Settings, leaves: Leaves) -> Plan:
    # `init` has already given the plan's warnings.
    with warnings.catch_warnings(action="ignore"):
        return leaves.plan(settings.widened().recipe, settings.hints)


def advance(
    settings: Settings,
    plan: Plan,
    grads: Sequence[Array],
    params: Sequence[Array],
    state: State,
    clipped_norm: Array,
) -> tuple[list[Array], State]:
    """The deltas, in float32 or wider, and the next state, from the average gradient."""
    axis_name = settings.axis_name
    share = _mesh.divide if axis_name is None else functools.partial(_replicas.divide, axis_name)
    options: dict[str, Any] = {"share": share, "wide_deltas": True, "merged": True}
    if axis_name is None and not _mesh.mesh_of((params, grads)) and not xp.on_accelerator(None):
        options["least_batch"] = _LEAST_BATCH_ON_ONE_CPU

    def run(
        grads: Sequence[Array], params: Sequence[Array], old: OptimizerState, norm: Array
    ) -> tuple[list[Array], OptimizerState]:
        deltas, new = functional.step(xp, plan, grads, params, old, clipped_norm=norm, **options)
        if settings.warn and _can_fail(plan):
            alarming = new.counters.alarming(old.counters)
            counters = _host.visit(alarming, Counters.warn, new.counters, old.counters)
            new = new._replace(counters=counters)
        return deltas, new

    _check_kind(state)
    old = _state.read(plan, state)
    deltas, new = _mesh.in_place(run, (list(params), old), grads, params, old, clipped_norm)
    figures = None
    if settings.diagnostics:
        figures = _diagnostics.measure(plan, grads, deltas, params)
        if settings.warn and plan.recipe.guarded:
            new = new._replace(counters=_diagnostics.announced(figures, new.counters, old.counters))
    return deltas, _state.write(plan, state, new)._replace(diagnostics=figures)


def _check_kind(state: object) -> None:
    if _upgrade.is_format1(state):
        raise ValueError(
            "this state is of format 1, which an earlier talweg saved: pass it through "
            "talweg.jax.upgrade(state, tx.init(params)) first"
        )
    if not isinstance(state, State):
        raise TypeError(
            f"expected the state that this optimiser's init gave, got a {type(state).__name__}; "
            "restore a checkpoint with that state as the target, or if an earlier talweg saved "
            "it, use talweg.jax.upgrade"
        )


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


def _check_needs_no_params(settings: Settings, plan: Plan) -> None:
    for entry in plan.entries:
        reasons = {
            "diagnostics=True": settings.diagnostics,
            entry.rule.title: entry.rule.reads_param
            or entry.needs.reads_param
            or entry.rule.run_slots(),
            "the average": entry.averaged,
            "auto_rate": plan.recipe.auto_rate,
            "pruning": entry.pruned,
            "Kahan compensation": entry.compensated,
        }
        for reason in filter(reasons.get, reasons):
            raise ValueError(
                f"{reason} reads the value of {entry.name}, so pass params: "
                "update(grads, state, params)"
            )


def _can_fail(plan: Plan) -> bool:
    return plan.recipe.guarded or any(entry.preconditioned for entry in plan.entries)


def _capacity(params: Sequence[Array]) -> float:
    """The bytes of memory on the devices that hold these parameters."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None:
        return memory.host_memory() * jax.process_count()
    mesh = _mesh.mesh_of(params)
    return limit * (mesh.size if mesh else 1)
