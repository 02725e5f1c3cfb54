"""The plan of a run: each parameter's rule and view, and its state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from talweg.engine.narrow import Codes
from talweg.engine.parameters import Parameter
from talweg.engine.phases import check_shared
from talweg.engine.route_checks import check_routes
from talweg.engine.routing import Route, find_routes, select_pruned, split
from talweg.engine.state import ArraySpec, Storage, codes_of, parameter_state
from talweg.layout import Shape, View
from talweg.ops import work_dtype
from talweg.recipe import Recipe
from talweg.recipe.needs import Needs, needs_of
from talweg.rules.base import Rule, Slot

_DTYPES = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Entry:
    """How one parameter is trained."""

    parameter: Parameter
    route: Route
    rule: Rule
    pruned: bool
    kahan: bool
    storage: Storage = Storage()  # noqa: RUF009 (it is a tuple)
    averaged: bool = False

    @classmethod
    def of(
        cls, recipe: Recipe, parameter: Parameter, route: Route, rule: Rule, pruned: bool
    ) -> Self:
        storage, averaged = Storage.of(recipe, parameter), recipe.average is not None
        return cls(parameter, route, rule, pruned, recipe.kahan, storage, averaged)

    def __post_init__(self) -> None:
        if self.parameter.dtype not in _DTYPES:
            raise TypeError(
                f"{self.name} is {self.parameter.dtype}, and only these types can be trained: "
                + ", ".join(_DTYPES)
            )
        needs_of(self.rule)  # which refuses a rule that breaks the contract

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def dtype(self) -> str:
        """The type of the arithmetic, and of the state that is not narrow."""
        return work_dtype(self.parameter.dtype)

    @property
    def compensated(self) -> bool:
        """Whether the parameter has a Kahan carry."""
        return self.kahan and self.parameter.dtype != self.dtype

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.rule)

    @cached_property
    def batched(self) -> bool:
        """Whether its rule is one for matrices, whose blocks are batched across parameters."""
        return self.rule.companion() is not None

    @property
    def preconditioned(self) -> bool:
        return bool(self.rule.refreshed) and self.view is not None

    @cached_property
    def view(self) -> View | None:
        """None for an element-wise rule, and for a parameter without elements."""
        return self.rule.view(self.parameter.layout) if self.parameter.layout.size else None

    @cached_property
    def stacks(self) -> tuple[Shape, ...]:
        """The shapes that the rule sees."""
        if self.parameter.layout.size == 0:
            return ()
        return self.view.stacks if self.view else (self.parameter.shape,)

    @cached_property
    def slots(self) -> list[dict[str, Slot]]:
        """The state of each stack."""
        return [self.rule.slots(shape) for shape in self.stacks]

    @cached_property
    def state(self) -> Mapping[str, ArraySpec]:
        """The parameter's arrays of state, by key."""
        extras = {"pruned": self.pruned, "compensated": self.compensated, "averaged": self.averaged}
        return parameter_state(self.parameter, self.rule, self.view, self.storage, **extras)

    @cached_property
    def codes(self) -> Codes:
        """The code of each of its narrow arrays, by key."""
        return codes_of(self.state)

    def slots_of(self, stack: int) -> dict[str, str]:
        """The keys of one stack's slots and their scales, by the names that the rule gives them."""
        return {x.slot: key for key, x in self.state.items() if x.slot and x.stack == stack}

    @property
    def weight_bytes(self) -> int:
        """The size of the parameter in the working type."""
        return (8 if self.dtype == "float64" else 4) * self.parameter.layout.size

    @property
    def state_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.state.values())


class Sharers(NamedTuple):
    """The entries that share one rule's run slots, and the routes among which is their top rate."""

    indices: list[int]
    routes: list[Route]


@dataclass(frozen=True)
class Plan:
    """A recipe, and how it trains each parameter."""

    recipe: Recipe
    entries: Sequence[Entry]

    def __post_init__(self) -> None:
        for sharers in self.run_sharers:
            check_shared([self.entries[index].rule for index in sharers.indices])

    @classmethod
    def make(cls, recipe: Recipe, parameters: Sequence[Parameter]) -> "Plan":
        """The plan for one group of parameters."""
        routes = find_routes(recipe, parameters)
        check_routes(recipe, parameters, routes)
        parameters = [split(recipe, parameter) for parameter in parameters]
        rules = {found: found.follow(recipe, recipe.rule) for found in set(routes)}
        rows = zip(parameters, routes, select_pruned(recipe.prune, parameters), strict=True)
        return cls(recipe, [Entry.of(recipe, p, r, rules[r], pruned) for p, r, pruned in rows])

    @property
    def parameters(self) -> list[Parameter]:
        return [entry.parameter for entry in self.entries]

    @cached_property
    def run_sharers(self) -> list[Sharers]:
        """For each rule that has slots of the run, the entries that share them."""
        by_name: dict[str, list[int]] = {}
        for index, entry in enumerate(self.entries):
            if entry.stacks and entry.rule.run_slots():
                by_name.setdefault(entry.rule.name, []).append(index)

        def fastest(indices: list[int]) -> list[Route]:
            routes = sorted((self.entries[i].route for i in indices), key=lambda x: x.lr_scale)
            return list({route.unscaled: route for route in routes}.values())

        return [Sharers(indices, fastest(indices)) for indices in by_name.values()]

    def pruned(self) -> Iterator[tuple[int, Entry]]:
        return ((index, entry) for index, entry in enumerate(self.entries) if entry.pruned)
