"""Reads a parameter's name as the path of its layer, whatever wraps or adapts that layer."""

import functools
import re
from typing import NamedTuple, Self, TypeAlias

Path: TypeAlias = tuple[str, ...]

_WEIGHTS = ("weight", "kernel", "w")
_WRAPPED = re.compile("original|weight_|base_layer|modules_to_save")
_PEFT = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")
_PARAMETRISED = re.compile(r"parametrizations\.(\w+)\.original\d*$|(weight)_(?:v|orig)$")
_ADAPTER = re.compile(r"(?<![^.])lora_?(embedding_)?(a|b|down|up)(\.|$)", re.IGNORECASE)
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z])")
_NUMBER = re.compile(r"(?<=\D)_?\d+$|_\d+$")


class Name(NamedTuple):
    """Where a parameter is in its model.

    Attributes:
        layer: The path of the layer whose weight it is, or of any other parameter itself.
        weight: What the layer calls it, such as "kernel". Empty if it is no layer's weight.
        adapter: Whether it is a factor of a low-rank adapter on that layer.
        own: The last part of `layer`, as a `word`.
        parent: The part before that.
    """

    layer: Path
    weight: str
    adapter: bool
    own: str
    parent: str

    @classmethod
    def of(cls, layer: Path, weight: str = "", adapter: bool = False) -> Self:
        return cls(layer, weight, adapter, word(layer[-1]), word(layer[-2]) if layer[1:] else "")


def is_gain(name: str) -> bool:
    """Whether this is where torch's weight norm keeps the lengths of a weight's rows."""
    return name.endswith(("weight_g", ".original0"))


@functools.lru_cache(maxsize=1 << 16)  # every pass over a model asks again
def parse(name: str) -> Name:
    name = dotted(name)
    if _WRAPPED.search(name):
        name = _PEFT.sub("", name)
        name = _PARAMETRISED.sub(lambda found: found[1] or found[2], name)
    if "lora" in name.lower() and (adapter := _ADAPTER.search(name)):
        return Name.of(
            tuple(name[: adapter.start()].rstrip(".").split(".")), "weight", adapter=True
        )
    path = tuple(name.split("."))
    return Name.of(path[:-1], path[-1]) if path[1:] and path[-1] in _WEIGHTS else Name.of(path)


def dotted(name: str) -> str:
    return name.replace("/", ".")


@functools.lru_cache(maxsize=4096)
def word(part: str) -> str:
    """One part of a path in snake case, without its number: "LMHead_0" is "lm_head"."""
    return "" if part.isdigit() else _NUMBER.sub("", _CAMEL.sub("_", part).lower()).rstrip("_")


def any_of(words: str) -> re.Pattern[str]:
    """Finds any of these alternatives in a `word`, between underscores."""
    return re.compile(rf"(?<![^_.])({words})(?![^_.])")
