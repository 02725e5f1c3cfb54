"""Parameter groups: the rule's settings as plain values, which anyone may change between steps."""

import difflib
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from talweg._config import hints
from talweg.engine.routing import Route
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.rules.base import Rule, is_zero
from talweg.schedules import Schedule


class Groups:
    """Reads each group's rule from its table.

    A table holds no schedules, so that it can be saved. Its "lr" is the rate before the recipe's
    schedule, or a factor on the rule's rate where that is a schedule itself. Overrides follow
    changes of it in proportion to `base_lr`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.defaults = plain_settings(recipe.rule)
        self.base_lr: float = self.defaults["lr"]
        self.rules: list[Rule] = []
        self._seen: list[object] = []
        self._rates: list[float] = []
        self._followed: dict[Route, Rule] = {}
        self.structure: Hashable = None
        """Changes whenever the rules may need other state or other kernels."""

    def admit(self, table: Mapping[str, Any]) -> tuple[dict[str, Any], Rule]:
        """A new group's table, checked and completed, and its rule."""
        known = hints(type(self.recipe.rule))
        for key in table.keys() - known.keys():
            if near := difflib.get_close_matches(str(key), known, n=1, cutoff=0.85):
                warnings.warn(
                    f"{key!r} in a group is ignored; did you mean {near[0]!r}?", stacklevel=4
                )
        rule = replace(self.recipe.rule, **{key: table[key] for key in known if key in table})
        return {key: x for key, x in table.items() if key not in known} | plain_settings(rule), rule

    def add(self, rule: Rule) -> None:
        self.rules.append(rule)
        self._seen.append(None)

    def remove_last(self) -> None:
        del self.rules[-1], self._seen[-1]
        self.structure = tuple(map(_structure, self.rules))

    def copy(self, base_lr: float) -> "Groups":
        other = Groups(self.recipe)
        other.base_lr = base_lr
        for rule in self.rules:
            other.add(rule)
        return other

    def read(self, tables: Sequence[Mapping[str, Any]]) -> None:
        """Take in what the tables say now."""
        rates = [_rate(table["lr"]) for table in tables]
        for index, table in enumerate(tables):
            rule = self.rules[index]
            keys = (key for key in hints(type(rule)) if key in table and key != "lr")
            settings = {key: _value(table[key]) for key in keys}
            if settings != self._seen[index]:
                self.rules[index], self._seen[index] = replace(rule, **settings), settings
                self._followed.clear()
                self.structure = tuple(map(_structure, self.rules))
        if rates != self._rates:
            self._rates = rates
            self._followed.clear()

    def rule(self, route: Route) -> Rule:
        """A route's rule, with its group's settings and rate."""
        if route not in self._followed:
            main, rate = self.rules[route.group], self._rates[route.group]
            scheduled = isinstance(main.lr, Schedule)
            main = main.with_settings(lr=main.lr * rate if scheduled else rate)
            rule = route.follow(self.recipe, main)
            if route.override is not None and rate != self.base_lr > 0:
                rule = rule.with_settings(lr=rule.lr * (rate / self.base_lr))
            self._followed[route] = rule
        return self._followed[route]

    def rate(self, route: Route, step: int) -> float:
        return float(self.recipe.rate(host, self.rule(route), step))


def plain_settings(rule: Rule) -> dict[str, Any]:
    """A rule's settings as a group holds them."""
    settings = {key: getattr(rule, key) for key in hints(type(rule))}
    return {"lr": 1.0} | {key: x for key, x in settings.items() if not _has_schedule(x)}


def _has_schedule(setting: object) -> bool:
    if isinstance(setting, tuple):
        return any(map(_has_schedule, setting))
    return isinstance(setting, Schedule)


def _value(setting: Any) -> Any:
    if type(setting) is float:
        return setting
    if isinstance(setting, tuple | list):
        return tuple(map(_value, setting))
    return setting.item() if isinstance(setting, Tensor) else setting


def _rate(lr: Any) -> float:
    if not 0 <= (rate := float(lr)) < math.inf:
        raise ValueError(f"a parameter group's lr must be finite and at least 0, got {lr}")
    return rate


def _structure(rule: Rule) -> Hashable:
    return tuple(_shape_of(getattr(rule, key)) for key in hints(type(rule)) if key != "lr")


def _shape_of(setting: Any) -> Hashable:
    if isinstance(setting, tuple):
        return tuple(map(_shape_of, setting))
    return is_zero(setting) if isinstance(setting, float) else setting
