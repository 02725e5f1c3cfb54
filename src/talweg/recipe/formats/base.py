"""The limits and the complaints that all formats share."""

import re
from collections.abc import Iterable
from typing import Any

from talweg._config import comma_error

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"


def unique_table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is repeated")
        table[key] = value
    return table


def syntax_error(text: str, number: int, problem: str) -> ValueError:
    """The error for a parser's complaint, with its line and a note on any decimal comma there."""
    line = text.split("\n")[number - 1].strip()[:200]
    if found := re.search(r"""(\w+)["']?\s*[:=]\s*([-+]?\d+(,\d+)+([eE][-+]?\d+)?)""", line):
        problem += f" ({comma_error(found[1], found[2])})"
    return ValueError(f"line {number}, `{line}`: {problem}")
