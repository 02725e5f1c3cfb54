"""Who is in an optimiser's groups, and which rule each of them takes."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from talweg.engine.parameters import Parameter, complete
from talweg.engine.plan import Entry
from talweg.engine.routing import check_routes, route, select_pruned
from talweg.layout import Layout
from talweg.recipe import Recipe
from talweg.torch import _parameters
from talweg.torch._groups import Groups

Tables = Sequence[Mapping[str, Any]]


class Roster:
    """The parameters of all groups, in order. What is `known` of them goes before their names."""

    def __init__(
        self,
        recipe: Recipe,
        tables: Tables,
        known: Mapping[Tensor, Parameter],
        layouts: Mapping[str, str] | None,
    ) -> None:
        self.params = _members(tables)
        names = [name for table in tables for name in table.get("param_names", ())]
        if len(names) != len(self.params):
            names = list(map(_parameters.unnamed, range(len(self.params))))
        guessed = _parameters.of_named(zip(names, self.params, strict=True))
        self.described = _distinct([known.get(param) or guessed[param] for param in self.params])
        self.parameters = complete(self.described, layouts)
        _refuse_flattened(recipe, self.params, self.parameters)
        check_routes(recipe, self.parameters)
        groups = [index for index, table in enumerate(tables) for _ in table["params"]]
        self.routes = [route(recipe, *pair) for pair in zip(self.parameters, groups, strict=True)]
        self._pruned = select_pruned(recipe.prune, self.parameters)

    def lists(self, tables: Tables) -> bool:
        """Whether the groups still hold these very tensors."""
        now = _members(tables)
        return len(now) == len(self.params) and all(map(operator.is_, now, self.params))

    def handed_to(self, tables: Tables) -> dict[Tensor, Parameter]:
        """What is known of the groups' tensors. One that took another's place inherits its name."""
        known = dict(zip(self.params, self.described, strict=True))
        now = _members(tables)
        if len(now) == len(self.params):
            for tensor, parameter in zip(now, self.described, strict=True):
                if tensor not in known and tuple(tensor.shape) == parameter.shape:
                    known[tensor] = parameter
        return {tensor: known[tensor] for tensor in now if tensor in known}

    def entry(self, position: int, groups: Groups) -> Entry:
        parameter = _parameters.as_it_is_now(self.parameters[position], self.params[position])
        found = self.routes[position]
        return Entry(
            parameter, found, groups.rule(found), self._pruned[position], groups.recipe.kahan
        )


def _members(tables: Tables) -> list[Tensor]:
    return functools.reduce(operator.iadd, [table["params"] for table in tables], [])


def _distinct(described: Sequence[Parameter]) -> list[Parameter]:
    """Two models' parameters may have one name. The later then goes by its position too."""
    seen, result = set(), []
    for position, parameter in enumerate(described):
        if parameter.name in seen:
            parameter = replace(parameter, names=(f"{parameter.name}#{position}", *parameter.names))
        seen.add(parameter.name)
        result.append(parameter)
    return result


def _refuse_flattened(
    recipe: Recipe, params: Sequence[Tensor], described: Sequence[Parameter]
) -> None:
    pairs = zip(params, described, strict=True)
    flat = next((parameter for param, parameter in pairs if _parameters.is_flattened(param)), None)
    if flat is None:
        return
    rules = (recipe.rule, *(recipe.overrides or {}).values())
    needs = [type(rule).__name__ for rule in rules if rule.view(Layout((2, 2), "oi"))]
    needs += ["pruning"] if recipe.prune else []
    needs += ["the gradient norm"] if recipe.clip or recipe.guarded else []
    if needs:
        raise ValueError(
            f"{flat.name} is a flattened shard, as FSDP1 and ZeRO-3 make them, but {needs[0]} "
            "needs whole tensors with their shapes. Shard with FSDP2's fully_shard instead"
        )
