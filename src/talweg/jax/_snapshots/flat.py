"""An optax state as a list of leaves, which are read and replaced by parameter."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from talweg._warnings import warn
from talweg.engine import narrow
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints, Parameter, listed
from talweg.engine.plan import Entry
from talweg.engine.validation import misfit
from talweg.jax._parameters import parameters_of
from talweg.jax._snapshots.places import Places, not_a_state
from talweg.jax._treatment import Treatment
from talweg.jax._tree import Leaves, PyTree
from talweg.jax._upgrade import placed
from talweg.ops import work_dtype
from talweg.ops.jax_versions import is_traced
from talweg.recipe import Recipe
from talweg.snapshot import native
from talweg.snapshot.contents import Contents, plain_counters, recipe_table
from talweg.snapshot.masks import Pruning
from talweg.snapshot.records import Record, next_rate
from talweg.snapshot.storage import decoded, encoded
from talweg.snapshot.transfer import Transfer
from talweg.snapshot.variants import variant_of


class FlatState:
    """A state of talweg's or of optax's own, with the parameters and any recipe that it is for."""

    def __init__(self, state: PyTree, params: PyTree, recipe: Recipe | None, hints: Hints) -> None:
        self.hints, given = hints, Leaves(params)
        self._leaves, self._structure = jax.tree.flatten(state)
        if any(is_traced(x) or isinstance(x, jax.ShapeDtypeStruct) for x in self._leaves):
            raise TypeError("a snapshot needs the state's real arrays, outside jit and eval_shape")
        if not all(isinstance(x, jax.Array | np.ndarray | Number) for x in self._leaves):
            raise not_a_state(f"a {type(state).__name__}")
        self._places = places = Places(state, given.names)
        self._weights = dict(zip(given.names, given.arrays, strict=True))
        self._parameters = [x for x in parameters_of(params, hints) if x.name in places.holdings]
        self._check_kind(recipe)
        self.recipe, self._prune = recipe if places.has_talweg else None, recipe and recipe.prune
        self._entries: dict[str, Entry] = {}
        if self.recipe is not None:
            with warnings.catch_warnings(action="ignore"):  # init has given them
                self._entries = {x.name: x for x in given.plan(self.recipe, hints).entries}

    @property
    def run_keys(self) -> Collection[str]:
        return self._places.run

    @property
    def pruning(self) -> Pruning | None:
        def weights(index: int) -> np.ndarray:
            parameter = self._parameters[index]
            return _numpy(self._weights[parameter.name]).astype(work_dtype(parameter.dtype))

        return Pruning(self._prune, weights) if self._prune else None

    def records(self, step: int) -> list[Record]:
        """With the rates that they would have after `step` steps."""
        return [self._record(parameter, step) for parameter in self._parameters]

    # Exporting

    def contents(self, step: int | None) -> Contents:
        places = self._places
        if any(map(self._number, places.accumulating)):
            raise ValueError(
                "MultiSteps has accumulated gradients that a snapshot would lose. Export the state "
                "after a whole step"
            )
        counters = self._counters(step)
        # Where nothing counts, all that matters is that a momentum has begun.
        counts = dict.fromkeys(
            places.holdings, 1 if step is None and not places.steps else counters.step
        )
        for leaf, names in places.counts.items():
            values = np.broadcast_to(_numpy(self._leaves[leaf]), len(names)).tolist()
            counts |= zip(names, values, strict=True)
        run = {key: self._number(leaf) for key, leaf in places.run.items()}
        records = [replace(x, count=counts[x.name]) for x in self.records(counters.step)]
        recipe = recipe_table(self.recipe)
        return Contents("jax", recipe, counters, run, records)

    def read(self, index: int, key: str) -> np.ndarray:
        return decoded(self._arrays(self._parameters[index].name), _numpy, key)

    def _counters(self, step: int | None) -> Counters:
        places = self._places
        if places.has_talweg:
            if step is not None:
                raise TypeError("step= is for optax's own optimisers; talweg's knows that already")
            return plain_counters(Counters(*map(self._number, places.counters[0])))
        counts = [*places.counts, *places.steps, *(x.step for x in places.counters)]
        if step is None and not counts:
            native.warn_of_unknown_step()
        return Counters(step=self._number(counts[0]) if step is None and counts else step or 0)

    # Importing

    def written(self, transfer: Transfer) -> PyTree:
        """The state with the snapshot in it. What starts afresh stays as `init` made it."""
        places, step = self._places, transfer.counters.step
        self._check_is_new(transfer)
        counts = dict(zip((x.name for x in self._parameters), transfer.counts, strict=True))
        for leaf, names in places.counts.items():
            own = {name: counts[name] for name in names}
            is_shared = not np.ndim(self._leaves[leaf])
            self._put(leaf, native.one_count(own, step) if is_shared else [*own.values()])
        for index, parameter in enumerate(self._parameters):
            for key, x in transfer.arrays(index):
                self._write(parameter.name, key, x)
            if kind := places.holdings[parameter.name].kind:  # no count shows that SGD's is new
                for key in kind.slots.keys() - transfer.keys(index):
                    self._write(parameter.name, key, np.zeros(parameter.shape, "float32"))
        for leaf in (*places.steps, *places.pruner_counts):
            self._put(leaf, np.full(np.shape(self._leaves[leaf]), step))
        pairs = [pair for x in places.counters for pair in zip(x, transfer.counters, strict=True)]
        for leaf, value in (*pairs, *((places.run[key], x) for key, x in transfer.run.items())):
            self._put(leaf, value)
        return self._structure.unflatten(self._leaves)

    def _check_is_new(self, transfer: Transfer) -> None:
        places = self._places
        used = {*places.counts, *places.steps, *places.accumulating}
        if any(_numpy(self._leaves[leaf]).any() for leaf in used):
            pairs = enumerate(self.records(0))
            if places.accumulating or any({*x.keys} - {*transfer.keys(i)} for i, x in pairs):
                raise ValueError(
                    "some of this state must start afresh, and it has taken steps already: pass "
                    "tx.init(params)"
                )

    def _write(self, name: str, key: str, x: np.ndarray) -> None:
        new = encoded(key, x, self._arrays(name), lambda: _numpy(self._weights[name]))
        for part, codes in new.items():
            self._put(self._places.holdings[name].arrays[part], codes)

    def _put(self, leaf: int, value: Any) -> None:
        self._leaves[leaf] = jax.block_until_ready(placed(value, self._leaves[leaf], "the state"))

    # Both

    def _arrays(self, name: str) -> dict[str, Any]:
        return {key: self._leaves[leaf] for key, leaf in self._places.holdings[name].arrays.items()}

    def _number(self, leaf: int) -> Any:
        return _numpy(self._leaves[leaf]).item()

    def _check_kind(self, recipe: Recipe | None) -> None:
        places = self._places
        arrays = [path for path, leaf in places.unknown.items() if np.ndim(self._leaves[leaf])]
        if arrays and not places.has_talweg:
            raise not_a_state(f"one that has {listed(arrays)}")
        if places.unknown:
            warn(f"a snapshot has no place for this state: {listed(list(places.unknown))}")
        if recipe and not (places.has_talweg or (places.pruner_counts and recipe.prune)):
            raise TypeError("recipe= is for talweg's optimiser, and this state is optax's own")

    def _record(self, parameter: Parameter, step: int) -> Record:
        name = parameter.name
        holding, arrays = self._places.holdings[name], self._arrays(name)
        shapes = {key: x.shape for key, x in arrays.items() if not narrow.is_scales(key)}
        by_weight = tuple(key for key in shapes if key not in holding.statistics)
        statistics = {key: x for key, x in shapes.items() if key in holding.statistics}
        for key in (key for key in by_weight if shapes[key] != parameter.shape):
            raise misfit(name, f"{key!r} has shape {shapes[key]}, not {parameter.shape}")
        view, kind = holding.view, holding.kind
        rest = {"variant": kind and kind.variant, "is_native": kind is not None, "view": view}
        record = Record.of(parameter, holding.rule, by_weight, statistics=statistics, **rest)
        if view and Treatment(holding.rule).is_matrix_rule and view.order != parameter.layout.order:
            raise misfit(name, "its axes were others; pass the optimiser's layouts= here too")
        if self.recipe is None or holding.kind:
            return record
        entry = self._entries[name]
        rule, advice = entry.rule, "pass the optimiser's recipe, roles= and layouts="
        if holding.rule not in ("", rule.name):
            raise misfit(
                name, f"its rule is {holding.rule}, and the recipe gives it {rule.name}; {advice}"
            )
        for key in (key for key in Record.of_entry(entry).keys if key not in record.keys):
            raise misfit(name, f"it lacks {key!r}, which the recipe gives it; {advice}")
        rate = next_rate(self.recipe, rule, step)
        return replace(record, rule=rule.name, variant=variant_of(rule), rate=rate)


def _numpy(x: Any) -> np.ndarray:
    """By way of a copy, because JAX keeps what it has fetched to the host with the array."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(jnp.copy(x) if isinstance(x, jax.Array) and x.ndim else x)
