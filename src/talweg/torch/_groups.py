"""Parameter groups: the rule's settings as plain values, which anyone may change between steps."""

import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from talweg.engine.routing import Route, all_rules
from talweg.recipe import Recipe, foreign
from talweg.rules.base import Rule, settings_of, structure
from talweg.schedules import Schedule
from talweg.torch._ignored import IgnoredSettings

Group: TypeAlias = dict[str, Any]

SCHEDULES = "talweg_schedules"
"""The key under which a group keeps its own schedules, and its numbers for scheduled settings."""

STEP = "talweg_step"
"""The key under which a group keeps the run's step as it last saw it, if the recipe needs that."""

_ABSENT = object()


class GroupRules:
    """The rule of each group, which follows from that group's dict alone.

        rate = the group's "lr" × the recipe's schedule(step)

    If the rule's own `lr` is a schedule, the group's "lr" is a factor on it that starts at 1. An
    override with a rate of its own is multiplied by the group's "lr" over `base_lr`.
    """

    def __init__(self, recipe: Recipe, base_lr: float | None = None) -> None:
        self.recipe, self.defaults = recipe, plain_settings(recipe.rule)
        self.base_lr: float = self.defaults["lr"] if base_lr is None else base_lr
        self._keys = [key for key in recipe.rule.setting_types() if key != "lr"]
        self._settings: list[list[Any]] = []
        self._rates: list[float] = []
        self._followed: dict[Route, Rule] = {}
        self.rules: list[Rule] = []
        self.structures: list[Hashable] = []
        """Changes whenever the rules may need other state or other kernels."""
        self.ignored = IgnoredSettings(recipe)
        self._of_recipe = self.spanning = _spanning(recipe)
        """A part of the recipe that takes one call of `step` for one step of all parameters."""

    def anew(self, base_lr: float) -> "GroupRules":
        """Rules that have read no groups yet, and repeat no warning."""
        new = GroupRules(self.recipe, base_lr)
        new.ignored = self.ignored
        return new

    def admit(self, given: Mapping[str, Any], index: int) -> Group:
        """Check a new group, and complete it with the rule's settings.

        Any schedules in it move under `SCHEDULES`, since torch's schedulers expect numbers.
        """
        main, known = self.recipe.rule, self.recipe.rule.setting_types()
        self.ignored.admit(given, index)
        foreign.check_group(given, main)
        rule = main.with_checked_settings(**{key: given[key] for key in known if key in given})
        if self.recipe.auto_rate and rule.lr != main.lr:
            self.recipe.auto_rate.check_factor(rule.lr, f"parameter group {index}")
        group = {k: x for k, x in given.items() if k not in (*known, STEP, SCHEDULES)}
        return group | plain_settings(rule) | own_schedules(rule, main)

    def read(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Take in what the groups say now."""
        rates, settings = [], []
        for group in groups:
            foreign.check_group(group, self.recipe.rule)
            rates.append(_rate(group["lr"]))
            values = [_value(group.get(key, _ABSENT)) for key in self._keys]
            settings.append([*values, *group.get(SCHEDULES, {}).items()])
        if settings != self._settings:
            distinct = {key: self._rule(key) for key in set(map(tuple, settings))}
            structures = {key: structure(rule) for key, rule in distinct.items()}
            self.rules = [distinct[tuple(each)] for each in settings]
            self.structures = [structures[tuple(each)] for each in settings]
            self.ignored.check(self.rules)
            scheduled = any(isinstance(rule.lr, Schedule) for rule in distinct.values())
            self.spanning = "schedule" if scheduled else self._of_recipe
        elif rates == self._rates:
            return
        self._settings, self._rates, self._followed = settings, rates, {}

    def rule(self, route: Route) -> Rule:
        """A route's rule, with its group's settings and rate."""
        if route not in self._followed:
            main, rate = self.rules[route.group], self._rates[route.group]
            scheduled = isinstance(main.lr, Schedule)
            main = main.with_settings(lr=main.lr * rate if scheduled else rate)
            rule = route.follow(self.recipe, main)
            if route.has_own_rate(self.recipe) and rate != self.base_lr > 0:
                rule = rule.with_settings(lr=rule.lr * (rate / self.base_lr))
            self._followed[route] = rule
        return self._followed[route]

    def _rule(self, settings: Sequence[Any]) -> Rule:
        plain = {k: x for k, x in zip(self._keys, settings, strict=False) if x is not _ABSENT}
        return self.recipe.rule.with_checked_settings(**dict(settings[len(self._keys) :]) | plain)


class GivenGroup:
    """The dict that a group was made from, which its owner may go on changing.

    torch keeps that very dict as the group. Ours is a copy, so that one dict can serve several
    optimisers, and is given each setting that is written to the original.
    """

    def __init__(self, given: Mapping[str, Any], group: Group, keys: Iterable[str]) -> None:
        self._given, self._group, self._keys = given, group, list(keys)
        self._seen = list(map(given.get, self._keys))

    def pass_on_changes(self) -> None:
        now = list(map(self._given.get, self._keys))
        if not all(map(operator.is_, now, self._seen)):
            rows = zip(self._keys, now, self._seen, strict=True)
            self._group |= {key: x for key, x, was in rows if x is not was and key in self._given}
            self._seen = now


def plain_settings(rule: Rule) -> dict[str, Any]:
    """A rule's settings as a group holds them."""
    return {"lr": 1.0} | {key: x for key, x in settings_of(rule).items() if not _has_schedule(x)}


def own_schedules(rule: Rule, main: Rule) -> dict[str, Any]:
    """What a group needs besides its plain settings to have this rule, if anything."""
    pairs = {key: (getattr(rule, key), getattr(main, key)) for key in rule.setting_types()}
    own = {key: x for key, (x, y) in pairs.items() if x != y and _has_schedule((x, y))}
    return {SCHEDULES: own} if own else {}


def _spanning(recipe: Recipe) -> str | None:
    rules = all_rules(recipe).values()
    parts: dict[str, object] = {
        "schedule": recipe.schedule or any(isinstance(rule.lr, Schedule) for rule in rules),
        "auto_rate": recipe.auto_rate,
        "clip": recipe.clip,
        "guard": recipe.guarded,
        "pruning": recipe.prune,
        "average": recipe.average,
    }
    parts |= {rule.title: rule.run_slots() for rule in rules}
    return next(filter(parts.get, parts), None)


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
