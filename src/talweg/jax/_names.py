"""The names of a pytree's leaves, and the order in which the state lists them."""

import re
from collections.abc import Iterable
from typing import Any

import jax
import optax

_FIRST = re.compile(r"(^|_)(in|input|stem)(_|$)", re.IGNORECASE)
_LAST = re.compile(r"(^|_)(out|output|final|readout)(_|$)", re.IGNORECASE)


def is_masked(x: object) -> bool:
    return isinstance(x, optax.MaskedNode)


def name_of(path: tuple[Any, ...]) -> str:
    """The keys joined by "/", without the `value` of the box that Flax may keep an array in."""
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/") or "params"


def in_order(names: Iterable[str]) -> list[str]:
    """These names in the order of the engine's entries."""
    return sorted(names, key=place)


def place(name: str) -> tuple[Any, ...]:
    """A key that sorts names as their layers probably come, since JAX's dicts keep no order.

    Nested blocks come first, and "layer2" before "layer10". The counts are saved in this order, so
    it is part of the format.
    """
    path = name.split("/")
    layer = path[-2] if len(path) > 1 else name
    stage = bool(_LAST.search(layer)) - bool(_FIRST.search(layer))
    words = [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))]
    return -len(path), stage, words, name
