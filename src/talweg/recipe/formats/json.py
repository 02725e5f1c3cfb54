"""JSON, by the standard library."""

import json
from typing import Any

from talweg.recipe.formats.base import syntax_error, unique_table


def parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_table, parse_float=str)
    except json.JSONDecodeError as error:
        raise syntax_error(text, error.lineno, error.msg) from None


def dump(table: dict[str, Any]) -> str:
    return json.dumps(table, indent=2) + "\n"
