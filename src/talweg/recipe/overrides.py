"""A recipe's overrides: rules that replace the main one, and tables that change its settings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from talweg._config import (
    NonNegative,
    Size,
    WrongType,
    as_table,
    check_keys,
    convert,
    suggest,
)
from talweg.rules.base import Rule

Role: TypeAlias = Literal["hidden", "embedding", "head", "vector"]

Table: TypeAlias = Mapping[str, Any]
"""An override that changes settings. Its keys are arguments of rules, or among `OWN_KEYS`."""

StateDtype: TypeAlias = Literal["float32", "bfloat16", "int8"]

OWN_KEYS = {"lr_scale": NonNegative, "split": Size | tuple[Size, ...], "state_dtype": StateDtype}
"""The keys of a table that are no argument of a rule, with their annotations."""

BY_ROLE = "role:"
"""The prefix of a pattern that stands for all parameters of one role, as in "role:vector"."""


def checked(main: Rule, overrides: Mapping[str, Any]) -> dict[str, Rule | Table]:
    """The overrides in their normal form. A table with a "name" is a rule."""
    found: dict[str, Rule | Table] = {}
    for pattern, x in overrides.items():
        check_pattern(pattern, "overrides")
        named = isinstance(x, Mapping) and "name" in map(str.lower, x)
        found[pattern] = convert(x, Rule, f"overrides[{pattern!r}]") if named else x
    rules = with_companions([main, *(x for x in found.values() if isinstance(x, Rule))])
    return {
        pattern: x if isinstance(x, Rule) else _table(x, rules, f"overrides[{pattern!r}]")
        for pattern, x in found.items()
    }


def check_pattern(pattern: str, setting: str) -> None:
    choices = [BY_ROLE + role for role in get_args(Role)]
    if pattern.lower().startswith(BY_ROLE) and pattern not in choices:
        raise ValueError(f"{setting}: {pattern!r} names no role; {suggest(pattern, choices)}")


def with_companions(rules: Iterable[Rule]) -> list[Rule]:
    rules = list(rules)
    return rules + [companion for rule in rules if (companion := rule.companion())]


def arguments_for(rule: Rule, table: Table) -> dict[str, Any]:
    """The part of a table that this rule takes."""
    return {key: x for key, x in table.items() if key in rule.setting_types()}


def _table(given: Table, rules: list[Rule], where: str) -> Table:
    known = dict.fromkeys([*OWN_KEYS, *(key for rule in rules for key in rule.setting_types())])
    table = as_table(given, known)
    if not table:
        raise WrongType(f"{where} is empty: give it a rule's name, or the settings to change")
    check_keys(where, table, [*known, "name"])
    return {key: _value(key, x, rules, where) for key, x in table.items()}


def _value(key: str, value: Any, rules: list[Rule], where: str) -> Any:
    """Convert a table's value as the first rule that accepts it would.

    If other rules refuse it, that is an error only once a matching parameter has one of them.
    """
    if key in OWN_KEYS:
        return convert(value, OWN_KEYS[key], f"{where}: {key}")
    errors = []
    for rule in (rule for rule in rules if key in rule.setting_types()):
        try:
            converted = convert(value, rule.setting_types()[key], f"{where}: {key}")
            return getattr(rule.with_checked_settings(**{key: converted}), key)
        except ValueError as error:
            errors.append(error)
    raise errors[0]
