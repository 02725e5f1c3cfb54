"""Calls back to the host from a compiled step, to give a warning."""

from collections.abc import Callable
from typing import Any

import jax

from talweg.engine.counters import Counters
from talweg.ops import Array
from talweg.ops.jax import xp


def visit(condition: Array, warn: Callable[..., None], counters: Counters, *more: Any) -> Counters:
    """If `condition` holds, have the first replica call `warn(counters, *more)` on the host.

    `jax.debug.callback` is an effect, and would put every step on jit's slow dispatch path, so this
    uses a pure callback. The compiler drops one whose result is unused, so a counter passes through
    it, and the caller must go on with the counters that are returned.
    """

    def on_host(replica: Array, counters: Counters, *more: Any) -> Array:
        if replica == 0:
            warn(counters, *more)
        return counters.skipped

    def call() -> Array:
        result = jax.ShapeDtypeStruct((), counters.skipped.dtype)
        axes = jax.sharding.get_abstract_mesh().manual_axes
        replica = jax.lax.axis_index(axes) if axes else 0
        return jax.pure_callback(on_host, result, replica, *plain, vmap_method="sequential")

    plain = jax.lax.stop_gradient((counters, *more))
    return counters._replace(skipped=xp.cond(condition, call, lambda: counters.skipped))
