"""Which rule and settings each parameter takes, and whether it is pruned."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from talweg.engine.depth import depths
from talweg.engine.parameters import Parameter, unmatched, warn_unmatched
from talweg.pruning import Prune, masks
from talweg.recipe import Recipe
from talweg.recipe.overrides import OWN_KEYS, arguments_for
from talweg.rules.base import Rule


class Route(NamedTuple):
    """Where a parameter's rule comes from. It stays the same when the rule's numbers change.

    Attributes:
        override: The pattern of the rule that replaces its group's, if one does.
        companion: Whether that is a matrix rule, which passes the parameter on.
        tables: The patterns of the tables that change the rule's arguments.
        lr_scale: The factor on the rate, from the tables and from `layer_decay`.
    """

    group: int
    override: str | None
    companion: bool
    tables: tuple[str, ...] = ()
    lr_scale: float = 1.0

    @property
    def unscaled(self) -> "Route":
        """This route without its `lr_scale`. Parameters that agree in that are updated together."""
        return self._replace(lr_scale=1.0)

    @property
    def plain(self) -> "Route":
        """This route without its tables and its `lr_scale`."""
        return Route(*self[:3])

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        """The settings that its tables give, where a later table wins."""
        return {key: x for pattern in self.tables for key, x in recipe.tables[pattern].items()}

    def has_own_rate(self, recipe: Recipe) -> bool:
        """Whether an override gives it a rate in place of its group's."""
        return self.override is not None or "lr" in self.changes(recipe)

    def follow(self, recipe: Recipe, main: Rule) -> Rule:
        """The rule at the end of this route, given the main rule of the parameter's group."""
        rule = main if self.override is None else recipe.replacements[self.override]
        changes = self.changes(recipe)
        rule = _changed(rule, changes)
        if self.companion and (companion := rule.companion()):
            rule = _changed(companion, changes)
        return rule if self.lr_scale == 1 else rule.with_settings(lr=rule.lr * self.lr_scale)


MAIN = Route(group=0, override=None, companion=False)
"""The route whose rate is reported."""


def find_route(recipe: Recipe, parameter: Parameter) -> Route:
    """The route of one parameter in the first group, without `layer_decay`.

    A matrix rule takes hidden weights, and also embeddings and heads that an override gives it.
    """
    override = next(filter(parameter.matches, recipe.replacements), None)
    if override is None:
        rule, suits = recipe.rule, parameter.role == "hidden"
    else:
        rule, suits = recipe.replacements[override], parameter.role != "vector"
    tables = {pattern: x for pattern, x in recipe.tables.items() if parameter.matches(pattern)}
    return Route(
        group=0,
        override=override,
        companion=not suits and rule.companion() is not None,
        tables=tuple(pattern for pattern, x in tables.items() if x.keys() - OWN_KEYS.keys()),
        lr_scale=math.prod(_known(x.get("lr_scale", 1)) for x in tables.values()),
    )


def find_routes(recipe: Recipe, parameters: Sequence[Parameter]) -> list[Route]:
    """The route of each of a model's parameters, with its `layer_decay`, in the first group."""
    routes = [find_route(recipe, parameter) for parameter in parameters]
    if recipe.layer_decay is None:
        return routes
    pairs = zip(routes, depths(parameters), strict=True)
    return [
        x._replace(lr_scale=x.lr_scale * _known(recipe.layer_decay) ** depth) for x, depth in pairs
    ]


def all_rules(recipe: Recipe) -> dict[Route, Rule]:
    """The rules that a parameter could take, with no table and with each."""
    return {found: found.follow(recipe, recipe.rule) for found in _all_routes(recipe)}


def split(recipe: Recipe, parameter: Parameter) -> Parameter:
    """The parameter in the parts that the last matching table with a `split` asks for."""
    asked = table_setting(recipe, parameter, "split")
    return parameter.in_parts(asked) if asked and parameter.role != "vector" else parameter


def table_setting(recipe: Recipe, parameter: Parameter, key: str) -> Any:
    """What the last matching table that has this key sets it to, or None."""
    tables = reversed(recipe.tables.items())
    return next((x[key] for pattern, x in tables if key in x and parameter.matches(pattern)), None)


def select_pruned(prune: Prune | None, parameters: Sequence[Parameter]) -> list[bool]:
    """For each parameter, whether it is pruned: by default, the hidden weights are."""
    if prune is None or not parameters:
        return [False] * len(parameters)
    for sentence in unmatched(prune.include or (), parameters):
        raise ValueError(f"Prune: include: {sentence}")
    warn_unmatched("Prune: exclude", prune.exclude, parameters)
    chosen = [is_pruned(prune, parameter) for parameter in parameters]
    if not any(chosen):
        raise ValueError(
            "Prune: no parameter is left to prune. By default only hidden matrices and "
            "convolution kernels are; name others with `include`"
        )
    for parameter, pruned in zip(parameters, chosen, strict=True):
        if pruned:
            masks.check(prune, parameter.name, parameter.layout)
    return chosen


def is_pruned(prune: Prune | None, parameter: Parameter) -> bool:
    if prune is None or parameter.layout.size == 0 or any(map(parameter.matches, prune.exclude)):
        return False
    if prune.include is None:
        return parameter.role == "hidden"
    return any(map(parameter.matches, prune.include))


def _all_routes(recipe: Recipe) -> Iterator[Route]:
    for tables in [(), *((pattern,) for pattern in recipe.tables)]:
        for override in (None, *recipe.replacements):
            yield from (Route(0, override, companion, tables) for companion in (False, True))


def _known(factor: Any) -> float:
    try:
        return float(factor)
    except TypeError:
        raise TypeError(
            "lr_scale and layer_decay are part of a run's plan, so they cannot be traced. Under "
            "optax.inject_hyperparams, name them in static_args"
        ) from None


def _changed(rule: Rule, changes: dict[str, Any]) -> Rule:
    return rule.with_settings(**arguments_for(rule, changes)) if changes else rule
