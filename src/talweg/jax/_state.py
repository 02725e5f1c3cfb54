"""The state as optax sees it: trees that mirror the parameters, and what has no place in them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from talweg.engine import merging
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.engine.narrow import has_8_bits, is_scales
from talweg.engine.parameters import describe
from talweg.engine.plan import Entry, Plan
from talweg.engine.routing import all_rules
from talweg.engine.state import AVERAGE, FORMAT_VERSION, OWN_ARRAYS, ArraySpec
from talweg.engine.validation import check_entry, check_run, check_version, describe_view, misfit
from talweg.jax import _rerouting
from talweg.jax._names import name_of
from talweg.jax._rerouting import Routing
from talweg.jax._treatment import Treatment, prunes_by_axes
from talweg.jax._tree import Leaves, PyTree
from talweg.layout import Shape
from talweg.ops import Array
from talweg.recipe import Recipe

OF_THE_RECIPE = "the recipe"

_RECODING = "To change state_dtype, use talweg.jax.upgrade(state, tx.init(params), params=params)"


class State(NamedTuple):
    """The state of talweg's optax transformation.

    A mirrored tree is shaped like the parameters, with `optax.MaskedNode` for those it omits.

    Attributes:
        format: The version, as a key, so that it can be read from a traced state too.
        counters: The run's step, its skipped steps and failed roots, and its last rate and norm.
        counts: How many updates each parameter has had, in the order of `explain`.
        slots: By rule and slot, a mirrored tree for each slot that has a value for each weight. The
            recipe's average is there too, with `OF_THE_RECIPE` in place of a rule.
        masks: A mirrored tree if the recipe prunes, else None.
        carries: A mirrored tree if the recipe has `kahan`, else None.
        statistics: The other slots and any scales: by parameter, its `Treatment`, and then key.
        run: The slots of the whole run.
        diagnostics: If they are on, each parameter's three figures by its name. Otherwise None.
    """

    format: dict[str, Array]
    counters: Counters
    counts: Array
    slots: dict[str, dict[str, PyTree]]
    masks: PyTree
    carries: PyTree
    statistics: dict[str, dict[str, dict[str, Array]]]
    run: dict[str, Array]
    diagnostics: dict[str, Array] | None = None


class PrunerState(NamedTuple):
    pruning: State


@dataclass
class Held:
    """What a state holds for one parameter. `mirrored` names the slots in mirrored trees."""

    treatment: Treatment | None = None
    arrays: dict[str, Array] = field(default_factory=dict)
    mirrored: set[str] = field(default_factory=set)

    @property
    def routing(self) -> Routing:
        return Routing(self.treatment or Treatment(""), "mask" in self.arrays)

    @property
    def shape(self) -> Shape | None:
        """The parameter's shape, or None if nothing in its state shows it."""
        if self.treatment and self.treatment.view:
            return self.treatment.view.shape
        keys = (self.mirrored | {*OWN_ARRAYS}) & self.arrays.keys()
        return next((self.arrays[key].shape for key in keys), None)


def build(plan: Plan, leaves: Leaves, state: OptimizerState) -> State:
    """Arrange the engine's state, whose slots are merged, in trees like these parameters."""
    recipe, rest = plan.recipe, [dict(arrays) for arrays in state.arrays]

    def mirror(key: str, rule: str | None = None) -> PyTree:
        def take(entry: Entry, arrays: dict[str, Array]) -> Array:
            spec = specs_of(entry).get(key)
            fits = spec and spec.axes == "param" and rule in (None, OF_THE_RECIPE, entry.rule.name)
            return arrays.pop(key) if fits else optax.MaskedNode()

        return leaves.unflatten(list(map(take, plan.entries, rest)))

    slots = {
        rule: {slot: mirror(slot, rule) for slot in names}
        for rule, names in _mirrored_slots(recipe).items()
    }
    masks = mirror("mask") if recipe.prune else None
    carries = mirror("carry") if recipe.kahan else None
    by_axes = prunes_by_axes(recipe)
    statistics: Any = {
        entry.name: {str(Treatment.of(recipe, entry)): arrays}
        for entry, arrays in zip(plan.entries, rest, strict=True)
        if entry.view or arrays or (entry.pruned and by_axes)
    }
    in_8_bits = "int8" in (
        recipe.state_dtype,
        *(x.get("state_dtype") for x in recipe.tables.values()),
    )
    if leaves.is_placeholder and (
        by_axes or in_8_bits or any(map(_has_statistics, _probes(recipe)))
    ):
        # `map_params` needs this structure to be a prefix of the real one, and a leaf is.
        statistics = jnp.zeros(())
    version = {f"version {FORMAT_VERSION}": jnp.full_like(state.counters.step, FORMAT_VERSION)}
    trees = slots, masks, carries, statistics
    return State(version, state.counters, state.counts, *trees, state.run)


def read(plan: Plan, state: State) -> OptimizerState:
    """The engine's state, with its slots merged. State of other parameters is a ValueError."""
    for key in state.format:
        check_version(int(key.split()[-1]), "the optimiser's state")
    found = held(state)
    saved = {entry.name: found.pop(entry.name, Held()) for entry in plan.entries}
    try:
        arrays = [_checked(plan.recipe, entry, saved[entry.name]) for entry in plan.entries]
    except ValueError as error:
        if not found and (advice := _restoring(plan, state, saved)):
            raise ValueError(f"{error}. {advice}") from None
        raise
    for name in found:
        raise misfit(name, "there is no such parameter")
    if state.counts.shape != (len(plan.entries),):
        raise misfit(f"{len(plan.entries)} parameters", f"its counts are {state.counts.shape}")
    check_run(plan.recipe, state.run)
    return OptimizerState(state.counters, state.counts, arrays, dict(state.run))


def write(plan: Plan, like: State, state: OptimizerState) -> State:
    """The inverse of `read`. It keeps the containers of `like`, which the parameters may lack."""
    arrays = dict(zip((entry.name for entry in plan.entries), state.arrays, strict=True))
    new = map_arrays(lambda name, key, *_: arrays[name][key], like)
    return new._replace(counters=state.counters, counts=state.counts, run=state.run)


def held(state: State) -> dict[str, Held]:
    """What the state holds, by the name of the parameter."""
    found: dict[str, Held] = defaultdict(Held)
    for name, table in state.statistics.items():
        found[name].treatment = Treatment.parse(*table)

    def note(name: str, key: str, rule: str | None, x: Array) -> None:
        found[name].arrays[key] = x
        if rule:
            found[name].treatment = found[name].treatment or Treatment(rule)
            found[name].mirrored.add(key)

    map_arrays(note, state)
    return found


def map_arrays(function: Callable[[str, str, str | None, Array], Any], state: State) -> State:
    """Replace each array of a parameter with `function(name, key, rule, array)`.

    `rule` is None unless the array is a mirrored slot.
    """

    def mirrored(tree: PyTree, key: str, rule: str | None = None) -> PyTree:
        rule = None if rule == OF_THE_RECIPE else rule
        return jax.tree.map_with_path(lambda at, x: function(name_of(at), key, rule, x), tree)

    return state._replace(
        slots={
            rule: {slot: mirrored(tree, slot, rule) for slot, tree in trees.items()}
            for rule, trees in state.slots.items()
        },
        masks=mirrored(state.masks, "mask"),
        carries=mirrored(state.carries, "carry"),
        statistics=jax.tree.map_with_path(
            lambda at, x: function(at[0].key, at[2].key, None, x), state.statistics
        ),
    )


def mirror_of(state: State) -> PyTree:
    """One of the mirrored trees, which keep the parameters' containers, or else None."""
    trees = [tree for trees in state.slots.values() for tree in trees.values()]
    return trees[0] if trees else state.masks


def specs_of(entry: Entry) -> Mapping[str, ArraySpec]:
    """The arrays that JAX keeps for a parameter."""
    return merging.merge_specs(entry.state, entry.view)


def _restoring(plan: Plan, state: State, saved: Mapping[str, Held]) -> str | None:
    """Advice on the `roles` and `layouts` that would make this state fit, if there are any."""
    recipe, shapes = plan.recipe, {entry.name: entry.parameter.shape for entry in plan.entries}
    routings = {name: x.routing for name, x in saved.items()}
    if (
        state.slots.keys() != _mirrored_slots(recipe).keys()
        or (state.masks is None) != (recipe.prune is None)
        or any(x.shape not in (None, shapes[name]) for name, x in saved.items())
        or all(routings[entry.name] == Routing.of(recipe, entry) for entry in plan.entries)
    ):
        return None
    choices = _rerouting.search(plan, routings)
    if choices is None:
        return None
    return _rerouting.advice(choices, _rerouting.defaults(mirror_of(state), shapes))


def _checked(recipe: Recipe, entry: Entry, found: Held) -> dict[str, Array]:
    specs = specs_of(entry)
    described: dict[str, Any] = {}
    if found.treatment:
        described["rule"] = found.treatment.rule
    if found.treatment and (view := found.treatment.view):
        described |= describe_view(view) | {"shape": list(view.shape)}
        # A parameter that was in one piece has no block size to compare.
        described["block_size"] = view.block_size or (entry.view and entry.view.block_size)
    check_entry(entry, found.arrays, described, specs=specs)
    for key, x in found.arrays.items():
        if is_scales(key) and (key not in specs or x.shape != specs[key].shape):
            raise misfit(entry.name, f"it has {key!r} of another code. {_RECODING}")
        if x.dtype != specs[key].dtype:
            recodable = has_8_bits(x) or x.dtype == "bfloat16" or specs[key].code
            advice = f". {_RECODING}" if recodable else ""
            raise misfit(entry.name, f"{key!r} is {x.dtype}, not {specs[key].dtype}{advice}")
    if entry.pruned and found.treatment and (was := found.treatment.pruned_as):
        now = Treatment.of(recipe, entry).pruned_as
        if now not in ("", was):
            raise misfit(entry.name, f"it was pruned as {was!r} and is now {now!r}")
    return found.arrays


def _probes(recipe: Recipe) -> Iterator[Entry]:
    """Made-up entries that show what state the recipe's rules keep, without a model.

    There is a small matrix under each rule, and a vector under each that takes one.
    """
    for route, rule in all_rules(recipe).items():
        shapes: list[Shape] = [(2, 3)] if rule.companion() else [(2, 3), (2,)]
        for shape in shapes:
            parameter = describe(["probe"], shape, "float32", channels_last=True)
            yield Entry(parameter, route, rule, pruned=False, kahan=False)


def _has_statistics(entry: Entry) -> bool:
    return bool(entry.view) or any(spec.axes == "other" for spec in entry.state.values())


def _mirrored_slots(recipe: Recipe) -> dict[str, list[str]]:
    """The slots of each rule that have a value for each weight.

    They must follow from the recipe alone, because `optax.tree.map_params` finds the mirrored trees
    by calling `init` without the parameters.
    """
    slots: dict[str, set[str]] = defaultdict(set)
    for entry in _probes(recipe):
        specs = specs_of(entry)
        slots[entry.rule.name] |= {key for key in specs if specs[key].axes == "param"}
    if recipe.average:
        slots[OF_THE_RECIPE] = {AVERAGE}
    return {rule: sorted(names) for rule, names in slots.items() if names}
