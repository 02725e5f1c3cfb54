"""Warns, once each, of the settings in parameter groups that do not take effect."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from talweg._warnings import warn
from talweg.engine.parameters import listed
from talweg.engine.plan import Entry
from talweg.engine.routing import Route
from talweg.recipe import Recipe
from talweg.recipe.overrides import OWN_KEYS, with_companions
from talweg.rules.base import Rule


class IgnoredSettings:
    """A setting is ignored if the main rule has no such argument, or if an override hides it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._known = recipe, recipe.rule.setting_types()
        self._given: dict[int, set[str]] = {}
        self._overridden: dict[Route, list[str]] = {}
        self._reached: set[tuple[int, str]] = set()
        self._warned: set[object] = set()

    def admit(self, group: Mapping[str, Any], index: int) -> None:
        """Look at a new group, and note which settings it was given."""
        self._given[index] = group.keys() & self._known.keys()
        of_any_rule = {key for rule in Rule._members.values() for key in _arguments(rule)}
        for key in sorted(map(str, group.keys() - self._known.keys())):
            if near := difflib.get_close_matches(key, self._known, n=1, cutoff=0.85):
                self._warn(key, f"{key!r} in a group is ignored; did you mean {near[0]!r}?")
            elif key in (*OWN_KEYS, "layer_decay"):
                self._warn(key, f"talweg does not read {key!r} in a group: set it in the Recipe")
            elif key in of_any_rule:
                self._warn(key, f"{key!r} in a group is ignored: {self._lacks(key)}")

    def watch(self, entries: Iterable[Entry], rules: Sequence[Rule]) -> None:
        """Take note of the parameters that are now trained, given the rule of each group."""
        self._overridden, self._reached = defaultdict(list), set()
        for entry in entries if self._recipe.overrides else ():
            route = entry.route.unscaled
            if route.override is not None or route.tables:
                self._overridden[route].append(entry.name)
            if route.override is None:
                own = self._known.keys() - route.changes(self._recipe).keys()
                self._reached.update((route.group, key) for key in own)
        self.check(rules)

    def check(self, rules: Sequence[Rule]) -> None:
        """Warn of a group's setting that an override keeps from the parameters it was meant for.

        The rate is exempt, since overrides follow it. So is a setting that a table hides from only
        some of the group's members, which is what tables are for.
        """
        for route, names in self._overridden.items():
            for key in self._known if route.group < len(rules) else ():
                if key == "lr" or (key, "hidden") in self._warned:
                    continue
                value, main = getattr(rules[route.group], key), self._recipe.rule
                given = key in self._given.get(route.group, ())
                if not (given or value != getattr(main, key)) or (
                    route.override is None and (route.group, key) in self._reached
                ):
                    continue
                rule = route._replace(companion=False).follow(self._recipe, rules[route.group])
                # A scheduler writes a momentum for whichever rules have one.
                if (applied := getattr(rule, key, None if given else value)) != value:
                    has = f"no {key}" if applied is None else f"{key}={applied}"
                    self._warn(
                        (key, "hidden"),
                        f"a group's {key}={value} does not reach {listed(names)}, whose override "
                        f"gives {rule.title} with {has}",
                    )

    def _lacks(self, key: str) -> str:
        main, *companion = with_companions([self._recipe.rule])
        lack = f"{main.title} has no such argument"
        if not companion or key not in companion[0].setting_types():
            return lack
        return (
            f"{lack}, and its {companion[0].title} keeps "
            f"{key}={getattr(companion[0], key)}. Set it for each of the roles vector, embedding "
            f'and head, as in Recipe(..., overrides={{"role:vector": {{"{key}": ...}}}})'
        )

    def _warn(self, kind: object, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)


def _arguments(rule: type[Rule]) -> Iterable[str]:
    return getattr(rule, "__dataclass_fields__", ())
