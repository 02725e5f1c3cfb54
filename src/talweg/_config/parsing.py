"""Reads the tables and the text of a recipe file as the values that annotations ask for."""

import contextlib
import difflib
import re
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from talweg._config.checks import WrongType, allowed, conform

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"]),
}


def convert(value: Any, hint: Any, where: str) -> Any:
    """An argument, or the plain data for one, checked against its annotation."""
    return conform(read(value, hint, where), hint, where)


def read(value: Any, hint: Any, key: str) -> Any:
    """Turn tables into objects and text into scalars, wherever the annotation wants them."""
    options, _ = allowed(hint)
    if isinstance(value, str):
        value = _read_text(value, options, key)
    for option in options:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is tuple and isinstance(value, list | tuple):
            return [read(x, args[0], f"{key}[{i}]") for i, x in enumerate(value)]
        if origin is tuple and args == (str, ...) and isinstance(value, str):
            return [value]
        if origin is Mapping and isinstance(value, Mapping):
            return {name: read(x, args[1], f"{key}[{name!r}]") for name, x in value.items()}
        named = isinstance(value, str) and float not in options
        if hasattr(option, "from_dict") and (isinstance(value, Mapping) or named):
            try:
                return option.from_dict(value)
            except ValueError as error:
                raise type(error)(f"{key}: {error}") from None
    return value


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


def comma_error(key: str, numeral: str) -> WrongType:
    readings = [numeral.replace(",", ".")] if numeral.count(",") == 1 else []
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", numeral) or not readings:
        readings.insert(0, numeral.replace(",", ""))
    return WrongType(f"{key}: {numeral!r} has a comma; write {' or '.join(readings)}")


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
