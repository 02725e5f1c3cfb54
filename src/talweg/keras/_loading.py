"""Fits saved state to the variables that are trained now, which freezing may have changed.

A run goes on if every variable has state in the file. If one has none, as after a layer was thawed,
a new run starts, as with Keras' own optimisers.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from talweg.engine.parameters import Parameter, listed, unmatched
from talweg.engine.plan import Plan
from talweg.engine.routing import all_rules, select_pruned
from talweg.engine.validation import misfit
from talweg.keras._matching import match
from talweg.keras._parameters import Variable
from talweg.keras._saving import Saved, checksum
from talweg.keras._state import HEAD, flatten, recoded
from talweg.recipe import Recipe


class Unmatched(ValueError):
    """Raised where saved state fits the recipe, but is for other variables than these."""


def check_recipe(saved: Saved, recipe: Recipe) -> None:
    """Raise ValueError if this recipe would not have made that state, whichever the variables."""
    parameters, prune = saved.described(), recipe.prune
    patterns = [
        *(recipe.overrides or ()),
        *((*(prune.include or ()), *prune.exclude) if prune else ()),
    ]
    if not unmatched(patterns, parameters):
        saved.state(_plan_as_saved(saved, recipe), range(len(parameters)))
        return
    # The patterns may be for names that the layers did not have then, so any of the rules will do.
    rules = all_rules(recipe).values()
    for place, parameter in enumerate(parameters):
        if saved.rule(place) not in {rule.name for rule in rules}:
            raise misfit(
                parameter.name, f"its rule was {saved.rule(place)}, which the recipe lacks"
            )


def locate(
    saved: Saved, parameters: Sequence[Parameter], variables: Sequence[Variable] | None
) -> list[int]:
    """Each parameter's place in the file. `variables` are given if its weights were loaded too."""
    checksums = None if variables is None else [checksum(variable) for variable in variables]
    places = match(saved.parameters, parameters, checksums)
    if None in places:
        lacking = [p.name for p, place in zip(parameters, places, strict=True) if place is None]
        raise Unmatched(f"the file has no state for {listed(lacking)}")
    return [place for place in places if place is not None]


def arrays_for(
    saved: Saved, plan: Plan, places: Sequence[int], params: Sequence[Variable]
) -> list[np.ndarray]:
    """The values of the variables that follow the head. A ValueError if the state does not fit."""
    whole = _plan_as_saved(saved, plan.recipe)
    matched = dict(zip(places, plan.entries, strict=True))
    whole = replace(whole, entries=[matched.get(i, x) for i, x in enumerate(whole.entries)])
    state = saved.state(whole, places)
    own = state._replace(
        counts=state.counts[list(places)], arrays=[state.arrays[i] for i in places]
    )
    ours = len(saved.keys) or 1 + sum(map(len, (state.counters, state.run, *state.arrays)))
    theirs = saved.arrays[HEAD + ours :]
    if dropped := [entry.name for i, entry in enumerate(whole.entries) if i not in matched]:
        # Keras keeps a row of averages and a row of accumulators, each with one for a variable.
        count, rows = len(whole.entries), sum(map(bool, saved.options.values()))
        if len(theirs) != count * rows:
            raise Unmatched("Keras' accumulators and averages in the file are for other variables")
        theirs = [theirs[row * count + place] for row in range(rows) for place in places]
        warnings.warn(
            f"the file's optimiser state for {listed(dropped)} is left out, because these are not "
            "trained here. The other variables keep theirs",
            stacklevel=2,
        )
    return [*flatten(plan, recoded(plan, own, params)), *theirs]


def resumed_plan(recipe: Recipe, parameters: Sequence[Parameter]) -> Plan:
    """The plan for a saved model, in which the layers that the recipe prunes may now be frozen."""
    prune = recipe.prune
    if prune is None:
        return Plan.make(recipe, parameters)
    try:
        if prune.include:
            found = tuple(x for x in prune.include if not unmatched([x], parameters))
            prune = replace(prune, include=found or prune.include)
        select_pruned(prune, parameters)
    except ValueError as error:
        warnings.warn(f"none of the layers that are trained is pruned. {error}", stacklevel=2)
        prune = None
    return Plan.make(replace(recipe, prune=prune), parameters)


def _plan_as_saved(saved: Saved, recipe: Recipe) -> Plan:
    with warnings.catch_warnings(action="ignore"):  # they would be about the model as it was
        return resumed_plan(recipe, saved.described())
