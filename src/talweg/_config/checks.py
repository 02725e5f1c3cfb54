"""Checks a value against its annotation, and says what is wrong with it."""

import difflib
import math
import numbers
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from talweg.ops import framework_of


class WrongType(TypeError, ValueError):
    """An argument that is unknown, missing or of the wrong type."""


@dataclass(frozen=True)
class Range:
    """The numbers that an argument allows, with `ends` in interval notation."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "[]"
    traceable: bool = False
    """Whether a whole number may be traced, because it does not shape the computation."""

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
"""Annotates an argument that is a finite number of at least 0.

Examples:
    >>> tw.Adam(eps=-1.0)
    Traceback (most recent call last):
    ValueError: Adam: eps must be finite and at least 0, got -1.0
"""
Positive: TypeAlias = Annotated[float, Range(0, ends="(]")]
"""Annotates an argument that is a finite number above 0.

Examples:
    >>> tw.SOAP(eps=0.0)
    Traceback (most recent call last):
    ValueError: SOAP: eps must be finite and above 0, got 0.0
"""
Fraction: TypeAlias = Annotated[float, Range(0, 1)]
"""Annotates an argument that is a number from 0 to 1, both included.

Examples:
    >>> tw.SGD(dampening=1.5)
    Traceback (most recent call last):
    ValueError: SGD: dampening must be in [0, 1], got 1.5
"""
Count: TypeAlias = Annotated[int, Range(0)]
"""Annotates an argument that is a whole number of at least 0.

Examples:
    >>> tw.schedules.Warmup(steps=-1)
    Traceback (most recent call last):
    ValueError: Warmup: steps must be finite and at least 0, got -1
"""
Size: TypeAlias = Annotated[int, Range(1)]
"""Annotates an argument that is a whole number of at least 1.

Examples:
    >>> tw.SOAP(block_size=0)
    Traceback (most recent call last):
    ValueError: SOAP: block_size must be finite and at least 1, got 0
"""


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


def allowed(hint: Any) -> tuple[tuple[Any, ...], Range]:
    """The types that an annotation allows, and its range."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return allowed(args[0])[0], args[1]
    if origin in (typing.Union, types.UnionType):
        parts = [allowed(arg) for arg in args]
        bounds = next((bounds for _, bounds in parts if bounds != Range()), Range())
        return tuple(option for options, _ in parts for option in options), bounds
    return (hint,), Range()


def conform(value: Any, hint: Any, where: str) -> Any:
    """`value` in its normal form, or an error that starts with `where`."""
    options, bounds = allowed(hint)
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
                return tuple(conform(x, item, f"{where}[{i}]") for i, (x, item) in pairs)
            if len(value) > len(items) and value[0] == 0:
                raise WrongType(
                    f"{where} must be {_describe(option)}, got {value!r:.80}; "
                    "a decimal is written with a point (0.9), not a comma"
                )
        if origin is Mapping and isinstance(value, Mapping):
            return {
                conform(key, args[0], f"{where}: a key"): conform(x, args[1], f"{where}[{key!r}]")
                for key, x in value.items()
            }
        if origin is None and option not in (float, int) and isinstance(value, option):
            # A schedule that stands in for a number must keep to that number's range.
            for sample in getattr(value, "_samples", tuple)() if float in options else ():
                if sample not in bounds:
                    raise ValueError(f"{where} must stay {bounds}, but {value} reaches {sample:g}")
            return value
    raise WrongType(f"{where} must be {' or '.join(map(_describe, options))}, got {value!r:.80}")


def _describe(option: Any) -> str:
    origin, args = typing.get_origin(option), typing.get_args(option)
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    if origin is tuple:
        return "a list" if args[-1] is ... else f"a list of {len(args)} values"
    words = {float: "a number", int: "a whole number", bool: "true or false", str: "a string"}
    words |= {types.NoneType: "None", Mapping: "a table"}
    return words.get(origin or option) or f"a {option.__name__}"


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
        if kind is float or bounds.traceable:
            return value  # a tracer: there is nothing to check yet
        raise WrongType(f"{where} shapes the computation, so it cannot be traced") from None
    if number not in bounds:
        raise ValueError(f"{where} must be {bounds}, got {value}")
    if kind is int and not number.is_integer():
        raise WrongType(f"{where} must be a whole number, got {value}")
    # A concrete JAX array stays one, so that state has the same structure as under its tracer.
    return value if kind is float and framework_of(value) == "jax" else kind(value)
