"""Which tensors are in an optimiser's groups, what they are, and which rule each of them takes."""

import copy
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from talweg.engine.parameters import Hints, Parameter, complete
from talweg.engine.plan import Entry
from talweg.engine.route_checks import check_routes
from talweg.engine.routing import (
    Route,
    all_rules,
    find_route,
    find_routes,
    is_pruned,
    select_pruned,
    split,
)
from talweg.layout import Layout
from talweg.recipe import Recipe
from talweg.recipe.overrides import Role
from talweg.torch import _parameters
from talweg.torch._groups import GroupRules
from talweg.torch._step.state import ParameterState

Groups = Sequence[Mapping[str, Any]]

Routing = tuple[Role, str, Sequence[int]]
"""A parameter's role, and the `axes` and `parts` of its layout before any `split`."""


class ParameterTable:
    """Remembers every parameter that the optimiser has had, so that roles outlast a regrouping.

    `described` has them in their order of arrival, and `places` the place of each tensor there. A
    tensor that is swapped for another hands its place on. `params` are those now in the groups.
    `kept` has, by place, the routing of a saved run where that is not today's.
    """

    def __init__(
        self,
        recipe: Recipe,
        hints: Hints,
        described: Sequence[Parameter] = (),
        places: Mapping[Tensor, int] | None = None,
        kept: Mapping[int, Routing] | None = None,
    ) -> None:
        self._recipe, self._hints = recipe, hints
        self.described, self.places = list(described), dict(places or {})
        self.kept = dict(kept or {})
        self.params: list[Tensor] = []
        self._groups: list[tuple[Mapping[str, Any], list[Tensor]]] = []
        self._sizes: list[int] | None = None
        self._completed: list[Parameter] = []
        self._routed: list[Parameter] = []
        self._routes: list[Route] = []
        self._group_of: list[int] = []

    def lists(self, groups: Groups) -> bool:
        """Whether the groups still hold these very tensors."""
        members = [group["params"] for group in groups]
        now: list[Tensor] = functools.reduce(operator.iadd, members, [])
        return list(map(len, members)) == self._sizes and all(map(operator.is_, now, self.params))

    def updated(self, groups: Groups, added: Mapping[Tensor, Parameter | None]) -> "ParameterTable":
        """The table for the groups as they are now.

        `added` has the tensors that came through `add_param_group`, with what is known of each,
        and those of a model that was given with its groups.
        """
        new = ParameterTable(self._recipe, self._hints, self.described, self.places, self.kept)
        new._groups = [(group, list(group["params"])) for group in groups]
        new.params = [param for _, members in new._groups for param in members]
        new._sizes, present = [len(members) for _, members in new._groups], set(new.params)
        if len(present) < len(new.params):
            raise ValueError("a parameter is in the optimiser's groups more than once")
        named = new._given_names()
        for old, param in self._replacements(new):
            is_new = param not in self.places and param not in added
            if not is_new or old in present or old.ndim != param.ndim:
                continue
            inherited = self.described[self.places[old]].names
            if named.get(param, inherited[0]) in inherited:  # a name of its own comes first
                new.places[param] = self.places[old]
        strangers = [
            param for param in new.params if param not in new.places and param not in added
        ]
        new._describe_newcomers(added)
        new._refuse_flattened(strangers)
        grew = len(new.described) > len(self._completed)
        new._completed = complete(new.described, self._hints) if grew else self._completed
        new._group_of = [index for index, size in enumerate(new._sizes) for _ in range(size)]
        new._route()
        if len(new.described) > len(self.described):
            check_routes(self._recipe, new._routed, new._routes)
        select_pruned(self._recipe.prune, new._routed)
        return new

    def keeping(self, routing: Mapping[int, Routing]) -> "ParameterTable":
        """The same table, with this routing for the parameters at these places."""
        if not routing and not self.kept:
            return self
        new = copy.copy(self)
        new.kept = dict(routing)
        new._route()
        return new

    def routing(self) -> dict[int, Routing]:
        return {i: (p.role, p.layout.axes, p.layout.parts) for i, p in enumerate(self._routed)}

    def entries(self, rules: GroupRules, tables: Sequence[ParameterState]) -> dict[int, Entry]:
        """The entry of each trained parameter, by position. A frozen one waits for a gradient."""
        rows = enumerate(zip(self.params, tables, strict=True))
        trained = (
            i for i, (x, table) in rows if x.requires_grad or "step" in table or x.grad is not None
        )
        return {position: self.entry(position, rules) for position in trained}

    def entry(self, position: int, rules: GroupRules, routing: Routing | None = None) -> Entry:
        """How the parameter at this position is trained, in its present type and shape.

        With a `routing`, it is how the parameter would be trained under that.
        """
        recipe, param = self._recipe, self.params[position]
        parameter, found = self._routed[self.places[param]], self._routes[self.places[param]]
        if routing:
            parameter = self._rerouted(parameter, routing)
            found = find_route(recipe, parameter)
        found, pruned = (
            found._replace(group=self._group_of[position]),
            is_pruned(recipe.prune, parameter),
        )
        parameter = split(recipe, _parameters.as_it_is_now(parameter, param))
        return Entry.of(recipe, parameter, found, rules.rule(found), pruned)

    def _route(self) -> None:
        self._routed = list(self._completed)
        for place, routing in self.kept.items():
            self._routed[place] = self._rerouted(self._completed[place], routing)
        self.kept = {i: x for i, x in self.kept.items() if self._routed[i] != self._completed[i]}
        self._routes = find_routes(self._recipe, self._routed)

    def _rerouted(self, parameter: Parameter, routing: Routing) -> Parameter:
        """The parameter with this routing, except where the user's `roles` or `layouts` differ."""
        role, axes, parts = routing
        if len(axes) != len(parameter.shape):
            return parameter
        if any(parameter.matches(pattern) for pattern, _ in self._hints.layouts):
            axes, parts = parameter.layout.axes, parameter.layout.parts
        if any(parameter.matches(pattern) for pattern, _ in self._hints.roles):
            role = parameter.role
        reason = parameter.reason if role == parameter.role else "the checkpoint has it so"
        layout = Layout(parameter.shape, axes, tuple(parts))
        return replace(parameter, role=role, layout=layout, reason=reason, doubt=None)

    def _replacements(self, new: "ParameterTable") -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of tensors with the same position: in all the groups, or else in one of them."""
        if len(new.params) == len(self.params):
            yield from zip(self.params, new.params, strict=True)
            return
        before = {id(group): members for group, members in self._groups}
        for group, members in new._groups:
            if len(before.get(id(group), ())) == len(members):
                yield from zip(before.get(id(group), ()), members, strict=True)

    def _given_names(self) -> dict[Tensor, str]:
        """The names in the groups, where there is still one for each member."""
        found: dict[Tensor, str] = {}
        for group, members in self._groups:
            if len(names := group.get("param_names", ())) == len(members):
                found.update(zip(members, map(_parameters.without_wrappers, names), strict=True))
        return found

    def _describe_newcomers(self, added: Mapping[Tensor, Parameter | None]) -> None:
        """Describe the tensors that are new. A name that is taken gets "#" and the place added."""
        taken = {parameter.name for parameter in self.described}
        named = self._given_names()
        for param in (*added, *self.params):
            if param not in self.places:
                place = self.places[param] = len(self.described)
                if (parameter := added.get(param)) is None and param in named:
                    parameter = _parameters.of_named([(named[param], param)])[param]
                parameter = parameter or _parameters.of_unnamed(place, param)
                if parameter.name in taken:
                    unique = f"{parameter.name}#{place}"
                    parameter = replace(parameter, names=(unique, *parameter.names))
                taken.add(parameter.name)
                self.described.append(parameter)

    def _refuse_flattened(self, strangers: Sequence[Tensor]) -> None:
        """Raise if a parameter is a flat shard, and the recipe needs whole tensors.

        FSDP1 and ZeRO-3 mark their flat pieces. ZeRO-1 and -2 just put them into the groups.
        """
        recipe, present = self._recipe, {self.places[param] for param in self.params}
        rules = all_rules(recipe).values()
        needs = [rule.title for rule in rules if rule.view(Layout((2, 2), "oi"))]
        needs += ["pruning"] if recipe.prune else []
        flat = next(filter(_parameters.is_flattened, self.params), None)
        if flat is not None:
            needs += ["the gradient norm"] if recipe.clip or recipe.guarded else []
        elif any(len(x.shape) > 1 for i, x in enumerate(self.described) if i not in present):
            flat = next((param for param in strangers if param.ndim == 1), None)
            needs += ["an override"] if recipe.overrides else []
            needs += ["layer_decay"] if recipe.layer_decay else []
        if flat is not None and needs:
            raise ValueError(
                f"{self.described[self.places[flat]].name} is a flattened shard, as FSDP1 and ZeRO "
                f"make them, but {needs[0]} needs whole tensors with their shapes. Shard with "
                "FSDP2's fully_shard instead"
            )
