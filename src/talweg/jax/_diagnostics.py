"""The diagnostics in a state: a vector of figures for each parameter, by its name."""

from collections.abc import Sequence

import jax

from talweg.engine import diagnostics
from talweg.engine.counters import Counters
from talweg.engine.plan import Plan
from talweg.engine.state import ArraySpec
from talweg.jax import _host, _mesh
from talweg.jax._tree import Leaves, PyTree
from talweg.ops import Array
from talweg.ops.jax import xp

Figures = dict[str, Array]

_SPEC = ArraySpec((len(diagnostics.FIGURES),), "float32", diagnostics.UNMEASURED)


def initial(leaves: Leaves) -> PyTree:
    if leaves.is_placeholder:  # `map_params` needs a prefix of the real structure, and a leaf is
        return _SPEC.initial(xp)
    return {name: _mesh.replicate(_SPEC, leaves.arrays) for name in leaves.names}


def measure(
    plan: Plan, grads: Sequence[Array], deltas: Sequence[Array], params: Sequence[Array]
) -> Figures:
    rows = zip(plan.entries, *jax.lax.stop_gradient((grads, deltas, params)), strict=True)
    return {
        x.name: diagnostics.measure(xp, grad, delta, old + delta) for x, grad, delta, old in rows
    }


def announced(figures: Figures, counters: Counters, before: Counters) -> Counters:
    """Warn if this step begins a streak of skipped ones. The counters returned must be used."""
    names = list(figures)  # JAX would sort them

    def warn(counters: Counters, rows: Sequence[Array]) -> None:
        found = diagnostics.read(dict(zip(names, rows, strict=True)))
        diagnostics.warn_of_skip(found, counters)

    return _host.visit(counters.begins_skipping(before), warn, counters, list(figures.values()))
