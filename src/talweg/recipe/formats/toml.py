"""TOML. The standard library reads it, and tomli-w writes it."""

import re
import tomllib
from typing import Any

from talweg._extras import needs_library
from talweg.recipe.formats.base import MAX_DEPTH, TOO_DEEP, syntax_error

_TOML_TEXT = re.compile(
    r'''"""(?:\\.|.)*?(?:"{3,5}|\Z)|"(?:\\.|[^"\n])*"?|'''
    r"""'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)


def parse(text: str) -> Any:
    # tomllib takes quadratic time and memory over a long dotted key.
    if re.search(rf"(?:\.[\w \t-]++){{{MAX_DEPTH}}}", _TOML_TEXT.sub("_", text)):
        raise ValueError(TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        number = int(found[1]) if found else text.rstrip().count("\n") + 1
        if re.match("Cannot (overwrite|declare)|Duplicate", problem):
            problem = f"a key is repeated ({problem})"
        raise syntax_error(text, number, problem) from None


def dump(table: dict[str, Any]) -> str:
    with needs_library("tomli_w", "writing TOML"):
        import tomli_w

    return tomli_w.dumps(_without_nulls(table))


def _without_nulls(value: Any) -> Any:
    """Write None as "none". TOML has no null, and a key left out would read back as its default."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_without_nulls(x) for x in value]
    return "none" if value is None else value
