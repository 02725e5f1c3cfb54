"""Frozen settings that check themselves against their annotations and convert to plain tables."""

from talweg._config.checks import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Size,
    WrongType,
    check_keys,
    conform,
    suggest,
)
from talweg._config.parsing import as_table, comma_error, convert
from talweg._config.registry import Config, hints

__all__ = [
    "Config",
    "Count",
    "Fraction",
    "NonNegative",
    "Positive",
    "Range",
    "Size",
    "WrongType",
    "as_table",
    "check_keys",
    "comma_error",
    "conform",
    "convert",
    "hints",
    "suggest",
]
