"""Frozen settings that check themselves against their annotations and convert to plain tables."""

import contextlib
import dataclasses
import difflib
import functools
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from talweg.ops import framework_of

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"]),
}


class WrongType(TypeError, ValueError):
    """An argument that is unknown, missing or of the wrong type."""


@dataclass(frozen=True)
class Range:
    """The numbers that an argument allows, with `ends` in interval notation."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "[]"

    def __contains__(self, x: float) -> bool:
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        below = x <= self.high if self.ends[1] == "]" else x < self.high
        return above and below and math.isfinite(x)

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        if self.low > -math.inf:
            return f"finite and {'at least' if self.ends[0] == '[' else 'above'} {self.low:g}"
        return "finite"


NonNegative: TypeAlias = Annotated[float, Range(0)]
Positive: TypeAlias = Annotated[float, Range(0, ends="(]")]
Fraction: TypeAlias = Annotated[float, Range(0, 1)]
Count: TypeAlias = Annotated[int, Range(0)]
Size: TypeAlias = Annotated[int, Range(1)]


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
            value = _conform(getattr(self, key), hint, f"{type(self).__name__}: {key}")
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
        return {"name": self.name, **table} if self._family else table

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
        return target(**{key: _read(x, known[key], key) for key, x in arguments.items()})

    @classmethod
    def _member(cls, name: str) -> type[Self]:
        members = {key: member for key, member in cls._members.items() if issubclass(member, cls)}
        for key, member in members.items():
            if _fold(key) == _fold(name):
                return member
        raise ValueError(f"unknown {cls._family} {name!r}; {suggest(name, members)}")


def _hints(cls: type[Config]) -> dict[str, Any]:
    annotations = typing.get_type_hints(cls, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(cls)}


hints: Callable[[Any], dict[str, Any]] = functools.cache(_hints)
"""The annotation of each argument of a class, in order."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the choice nearest to `word`, or else all of them."""
    choices = list(choices)
    folded = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), folded, n=1)
    return f"did you mean {folded[near[0]]!r}?" if near else f"choose from: {', '.join(choices)}"


def check_keys(owner: str, keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise WrongType(f"{owner} has no argument {key!r}; {suggest(key, known)}")


def as_table(value: object, keys: Collection[str]) -> dict[str, Any]:
    """A copy with its keys in lower case. Where "name" is among the `keys`, a name will do."""
    if isinstance(value, str) and "name" in keys:
        return {"name": value}
    if not isinstance(value, Mapping):
        raise WrongType(f"expected a table with keys such as {', '.join(keys)}; got {value!r:.80}")
    table = {}
    for key, item in value.items():
        if (lower := str(key).lower()) in table:
            raise WrongType(f"the key {key!r} is repeated in another letter case")
        table[lower] = item
    return table


def pop_name(table: dict[str, Any], choices: Iterable[str]) -> str:
    if (name := table.pop("name", None)) is not None:
        return str(name)
    near = "".join(f" (not {key!r})" for key in difflib.get_close_matches("name", table, n=1))
    raise WrongType(f"needs the key 'name'{near}, with one of: {', '.join(choices)}")


def convert(value: Any, hint: Any, where: str) -> Any:
    """An argument, or the plain data for one, checked against its annotation."""
    return _conform(_read(value, hint, where), hint, where)


def comma_error(key: str, numeral: str) -> WrongType:
    readings = [numeral.replace(",", ".")] if numeral.count(",") == 1 else []
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", numeral) or not readings:
        readings.insert(0, numeral.replace(",", ""))
    return WrongType(f"{key}: {numeral!r} has a comma; write {' or '.join(readings)}")


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _options(hint: Any) -> tuple[tuple[Any, ...], Range]:
    """The types that an annotation allows, and its range."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _options(args[0])[0], args[1]
    if origin in (typing.Union, types.UnionType):
        parts = [_options(arg) for arg in args]
        bounds = next((bounds for _, bounds in parts if bounds != Range()), Range())
        return tuple(option for options, _ in parts for option in options), bounds
    return (hint,), Range()


def _is_config(option: Any) -> bool:
    return isinstance(option, type) and issubclass(option, Config)


def _describe(option: Any) -> str:
    origin, args = typing.get_origin(option), typing.get_args(option)
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    if origin is tuple:
        return "a list" if args[-1] is ... else f"a list of {len(args)} values"
    words = {float: "a number", int: "a whole number", bool: "true or false", str: "a string"}
    words |= {types.NoneType: "None", Mapping: "a table"}
    return words.get(origin or option) or f"a {option.__name__}"


def _conform(value: Any, hint: Any, where: str) -> Any:
    """`value` in its normal form, or an error that starts with `where`."""
    options, bounds = _options(hint)
    for option in options:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if option in (float, int) and _is_number(value):
            return _conform_number(value, option, bounds, where)
        if origin is Literal and isinstance(value, str):
            if value.lower() in args:
                return value.lower()
            raise ValueError(f"{where} cannot be {value!r}; {suggest(value, args)}")
        if origin is tuple and isinstance(value, list | tuple):
            items = args[:1] * len(value) if args[-1] is ... else args
            if len(items) == len(value):
                pairs = enumerate(zip(value, items, strict=True))
                return tuple(_conform(x, item, f"{where}[{i}]") for i, (x, item) in pairs)
            if len(value) > len(items) and value[0] == 0:
                raise WrongType(
                    f"{where} must be {_describe(option)}, got {value!r:.80}; "
                    "a decimal is written with a point (0.9), not a comma"
                )
        if origin is Mapping and isinstance(value, Mapping):
            return {
                _conform(key, args[0], f"{where}: a key"): _conform(x, args[1], f"{where}[{key!r}]")
                for key, x in value.items()
            }
        if origin is None and option not in (float, int) and isinstance(value, option):
            for sample in value._samples() if _is_config(option) and float in options else ():
                if sample not in bounds:
                    raise ValueError(f"{where} must stay {bounds}, but {value} reaches {sample:g}")
            return value
    raise WrongType(f"{where} must be {' or '.join(map(_describe, options))}, got {value!r:.80}")


def _is_number(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return not isinstance(value, bool)
    return getattr(value, "shape", None) == ()


def _conform_number(value: Any, kind: type, bounds: Range, where: str) -> Any:
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{where} is too large") from None
    except TypeError:
        if kind is float:
            return value  # a tracer: there is nothing to check yet
        raise WrongType(f"{where} shapes the computation, so it cannot be traced") from None
    if number not in bounds:
        raise ValueError(f"{where} must be {bounds}, got {value}")
    if kind is int and not number.is_integer():
        raise WrongType(f"{where} must be a whole number, got {value}")
    # A concrete JAX array stays one, so that state has the same structure as under its tracer.
    return value if kind is float and framework_of(value) == "jax" else kind(value)


def _read(value: Any, hint: Any, key: str) -> Any:
    """Turn tables into objects and text into scalars, wherever the annotation wants them."""
    options, _ = _options(hint)
    if isinstance(value, str):
        value = _read_text(value, options, key)
    for option in options:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is tuple and isinstance(value, list | tuple):
            return [_read(x, args[0], f"{key}[{i}]") for i, x in enumerate(value)]
        if origin is tuple and args == (str, ...) and isinstance(value, str):
            return [value]
        if origin is Mapping and isinstance(value, Mapping):
            return {name: _read(x, args[1], f"{key}[{name!r}]") for name, x in value.items()}
        named = isinstance(value, str) and float not in options
        if _is_config(option) and (isinstance(value, Mapping) or named):
            try:
                return option.from_dict(value)
            except ValueError as error:
                raise type(error)(f"{key}: {error}") from None
    return value


def _read_text(text: str, options: tuple[Any, ...], key: str) -> Any:
    word = text.strip().lower().replace("−", "-")
    if word in _WORDS and type(_WORDS[word]) in options:
        return _WORDS[word]
    if float not in options and int not in options:
        return text
    if re.fullmatch(r"[-+]?\d+(,\d+)+(e[-+]?\d+)?", word):
        raise comma_error(key, word)
    if int in options and re.fullmatch(r"[1-9]\d{0,2}\.000", word):
        raise WrongType(f"{key}: {word} is ambiguous; write {word[:-4]}000 or {word[:-4]}")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, tuple):
        return [_plain(x) for x in value]
    return float(value) if hasattr(value, "shape") else value
