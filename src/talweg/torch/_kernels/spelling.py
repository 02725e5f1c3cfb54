"""What the sources for Numba and for Triton have in common: both are Python."""

from collections.abc import Iterable

from talweg.ops.strips import STRIP

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and_": "&", "or_": "|"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

OPERATORS = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()} | {"neg": "-{0}"}

FIRST_STRIP = {
    "scattered": f"start // {STRIP}",
    "gathered": f"(first + row) * ((width + {STRIP - 1}) // {STRIP})",
}
"""Where a row's scales begin. Only a flat kernel has scattered ones, and its tiles are one row."""


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
