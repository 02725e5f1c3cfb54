"""Which rule each parameter takes, and whether it is pruned."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from talweg.engine.parameters import Parameter, unmatched, warn_unmatched
from talweg.pruning import Prune, masks
from talweg.recipe import Recipe
from talweg.rules.base import MatrixRule, Rule


class Route(NamedTuple):
    """Where a parameter's rule comes from. It stays the same when the rule's numbers change."""

    group: int
    override: str | None
    companion: bool

    def follow(self, recipe: Recipe, main: Rule) -> Rule:
        """The rule, given the main rule of the parameter's group."""
        rule = main if self.override is None else (recipe.overrides or {})[self.override]
        return rule.companion() if self.companion and isinstance(rule, MatrixRule) else rule


def route(recipe: Recipe, parameter: Parameter, group: int = 0) -> Route:
    """A matrix rule takes hidden weights, and also embeddings and heads that an override names."""
    overrides = recipe.overrides or {}
    override = next(filter(parameter.matches, overrides), None)
    if override is None:
        rule, suits = recipe.rule, parameter.role == "hidden"
    else:
        rule, suits = overrides[override], parameter.role != "vector"
    return Route(group, override, isinstance(rule, MatrixRule) and not suits)


def all_rules(recipe: Recipe) -> dict[Route, Rule]:
    """Every rule that a parameter could take."""
    patterns = (None, *(recipe.overrides or {}))
    routes = (Route(0, pattern, companion) for pattern in patterns for companion in (False, True))
    return {found: found.follow(recipe, recipe.rule) for found in routes}


def check_routes(recipe: Recipe, parameters: Sequence[Parameter]) -> None:
    """Warn of the parts of a recipe that would have no effect on this model."""
    warn_unmatched("overrides", recipe.overrides or {}, parameters)
    routes = [route(recipe, parameter) for parameter in parameters]
    main = [found for found in routes if found.override is None]
    if main and all(found.companion for found in routes):
        warnings.warn(
            f"no parameter is a hidden weight matrix, so none takes {type(recipe.rule).__name__}; "
            f"all take {type(main[0].follow(recipe, recipe.rule)).__name__}",
            stacklevel=4,
        )


def select_pruned(prune: Prune | None, parameters: Sequence[Parameter]) -> list[bool]:
    """For each parameter, whether it is pruned: by default, the hidden weights are."""
    if prune is None or not parameters:
        return [False] * len(parameters)
    for sentence in unmatched(prune.include or (), parameters):
        raise ValueError(f"Prune: include: {sentence}")
    warn_unmatched("Prune: exclude", prune.exclude, parameters)
    chosen = [_is_pruned(prune, parameter) for parameter in parameters]
    if not any(chosen):
        raise ValueError(
            "Prune: no parameter is left to prune. By default only hidden matrices and "
            "convolution kernels are; name others with `include`"
        )
    for parameter, pruned in zip(parameters, chosen, strict=True):
        if pruned:
            masks.check(prune, parameter.name, parameter.layout)
    return chosen


def _is_pruned(prune: Prune, parameter: Parameter) -> bool:
    if parameter.layout.size == 0 or any(map(parameter.matches, prune.exclude)):
        return False
    if prune.include is None:
        return parameter.role == "hidden"
    return any(map(parameter.matches, prune.include))
