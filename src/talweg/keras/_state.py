"""The order of the optimiser's variables, which is also the order of the arrays in a file.

First comes the head: Keras' iterations and the learning rate. Then the counts, the counters,
the run's slots and each parameter's arrays. Last come Keras' own averages and accumulators.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from talweg.engine import format1, narrow
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState, state_specs
from talweg.engine.plan import Plan
from talweg.engine.state import ArraySpec, run_state
from talweg.keras._parameters import Variable
from talweg.layout import View
from talweg.ops import Array, Ops

HEAD = 2
"""How many variables an optimiser has before it is built."""


def flatten(plan: Plan, state: OptimizerState) -> list[Any]:
    """The state's arrays as a list, in the order of the optimiser's variables.

    The order of the keys comes from the plan, because JAX sorts those of a dict that it returns.
    """
    tables = zip(plan.entries, state.arrays, strict=True)
    arrays = [table[key] for entry, table in tables for key in entry.state]
    return [state.counts, *state.counters, *map(state.run.get, run_state(plan.recipe)), *arrays]


def unflatten(
    run_keys: Iterable[str], keys: Iterable[Iterable[str]], flat: Sequence[Any]
) -> OptimizerState:
    """The state at the front of `flat`, given the keys of the run and of each parameter."""
    items = iter(flat)
    counts, counters = next(items), Counters(*(next(items) for _ in Counters._fields))
    run, *arrays = ({key: next(items) for key in own} for own in (run_keys, *keys))
    return OptimizerState(counters, counts, arrays, run)


def blueprint(
    plan: Plan, params: Sequence[Variable], real: str
) -> Iterator[tuple[str, ArraySpec, Variable, View | None]]:
    """For each flattened array: its name, its spec, and its parameter and view if it has them."""
    specs = state_specs(plan, real)
    for name, spec in {"counts": specs.counts, **specs.counters._asdict(), **specs.run}.items():
        yield name, spec, None, None
    for entry, param in zip(plan.entries, params, strict=True):
        for key, spec in entry.state.items():
            yield f"{entry.name} {key}", spec, param, entry.view


def first_value(xp: Ops, spec: ArraySpec, param: Variable, view: View | None) -> Array:
    return spec.initial(xp, keras.ops.convert_to_tensor(param) if spec.is_copy else None, view)


def is_format1(arrays: Sequence[np.ndarray]) -> bool:
    """Whether a list of all the variables' values has a version number where the counts are."""
    return len(arrays) > HEAD and not arrays[HEAD].ndim


def recoded(plan: Plan, state: OptimizerState, params: Sequence[Variable]) -> OptimizerState:
    """Saved state, in the plan's `state_dtype`."""
    arrays = []
    for entry, table, param in zip(plan.entries, state.arrays, params, strict=True):
        weight = keras.ops.convert_to_numpy(param) if entry.compensated else None
        arrays.append(narrow.recode(table, entry.state, weight))
    return state._replace(arrays=arrays)


def upgraded(
    plan: Plan, arrays: Sequence[np.ndarray], params: Sequence[Variable]
) -> list[np.ndarray]:
    """The values of all the variables, from a list in the order of format 1."""
    keys = format1.keys(plan)
    state = format1.upgrade(plan, dict(zip(keys, arrays[HEAD:], strict=False)))
    return [
        *arrays[:HEAD],
        *flatten(plan, recoded(plan, state, params)),
        *arrays[HEAD + len(keys) :],
    ]
