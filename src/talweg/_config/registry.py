"""The base class of settings, which finds the members of a family by name."""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

from talweg._config.checks import WrongType, check_keys, conform, suggest
from talweg._config.parsing import as_table, pop_name, read


class Config:
    """The base of rules, schedules and the other parts of a recipe, each a frozen dataclass.

    A subclass declared with `family="rule"` heads a family, whose members are found by `name`,
    apart from those declared `abstract`. Arrays of shape () and tracers pass for floats, for the
    sake of `optax.inject_hyperparams`.
    """

    name: ClassVar[str]
    _family: ClassVar[str | None] = None
    _members: ClassVar[dict[str, type[Any]]]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, family: str | None = None, abstract: bool = False) -> None:
        cls.name = vars(cls).get("name") or cls._default_name()
        if family:
            cls._family, cls._members = family, {}
        elif cls._family and not abstract:
            cls._members[cls.name] = cls

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        check_keys(cls.__name__, kwargs, hints(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for key, hint in hints(type(self)).items():
            value = conform(getattr(self, key), hint, f"{type(self).__name__}: {key}")
            object.__setattr__(self, key, value)
        self._check()

    def _check(self) -> None:
        """Raise ValueError if the arguments, each valid alone, do not go together."""

    def _samples(self) -> Iterable[float]:
        """Values that this object takes where it stands in for a number."""
        return ()

    @classmethod
    def _default_name(cls) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, which `from_dict` reads back."""
        table = {key: _plain(getattr(self, key)) for key in hints(type(self))}
        return {"name": type(self).name, **table} if self._family else table

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """Build from plain data. Names may be in any letter case, and numbers may be numerals."""
        arguments = as_table(table, ["name"] if cls._family else hints(cls))
        target = cls._member(pop_name(arguments, cls._members)) if cls._family else cls
        known = hints(target)
        check_keys(target.__name__, arguments, known)
        for field in dataclasses.fields(target):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in arguments:
                raise WrongType(f"{target.__name__} needs the argument {field.name!r}")
        return target(**{key: read(x, known[key], key) for key, x in arguments.items()})

    @classmethod
    def _member(cls, name: str) -> type[Self]:
        """The family's class of this name, in any letter case and with any separators.

        Of two names that differ only in those, the later wins, so a user's class comes before ours.
        """
        members = {key: member for key, member in cls._members.items() if issubclass(member, cls)}
        for key, member in reversed(members.items()):
            if _fold(key) == _fold(name):
                return member
        raise ValueError(f"unknown {cls._family} {name!r}; {suggest(name, members)}")


def _hints(cls: type[Config]) -> dict[str, Any]:
    annotations = typing.get_type_hints(cls, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(cls)}


hints: Callable[[Any], dict[str, Any]] = functools.cache(_hints)
"""The annotation of each argument of a class, in order."""


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, tuple):
        return [_plain(x) for x in value]
    return float(value) if hasattr(value, "shape") else value
