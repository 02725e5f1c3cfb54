"""What the engine knows of a parameter, and how it tells hidden weights from the rest."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from talweg._config import suggest
from talweg.layout import Layout, Shape

Role: TypeAlias = Literal["hidden", "embedding", "head", "vector"]

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe)($|[._\d])", re.IGNORECASE)
_HEAD = re.compile(r"(^|_)(head|classifier|logits|unembed\w*)$|^embed_out$", re.IGNORECASE)
_WEIGHT = re.compile(r"weight|kernel|w")
_VECTOR = re.compile(r"bias|scale|gamma|beta")


@dataclass(frozen=True)
class Parameter:
    """A parameter without its values. A tied one has several `names`."""

    names: tuple[str, ...]
    layout: Layout
    dtype: str
    role: Role
    device: str = ""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def matches(self, pattern: str) -> bool:
        """Whether a shell-style pattern fits one of the names. "." and "/" are alike."""
        return any(fnmatchcase(_dotted(name), _dotted(pattern)) for name in self.names)


def describe(
    names: Sequence[str],
    shape: Iterable[int],
    dtype: str,
    *,
    channels_last: bool,
    axes: str | None = None,
    role: Role | None = None,
    device: str = "",
) -> Parameter:
    """Guess from the names and the shape whatever the driver does not know for certain.

    `channels_last` says that the framework has (..., in, out) where torch has (out, in, ...).
    """
    shape = tuple(int(size) for size in shape)
    path = _dotted(names[0]).split(".")
    role = role or _role(path, shape)
    if axes is None:
        axes = _axes(path, len(shape), role, channels_last)
    return Parameter(tuple(names), Layout(shape, axes), dtype, role, device)


def complete(parameters: Sequence[Parameter], layouts: Mapping[str, str] | None) -> list[Parameter]:
    """Find the head of a model whose parameters are given input first, and apply `layouts`."""
    head = _unnamed_head(parameters)
    parameters = [replace(p, role="head") if p is head else p for p in parameters]
    warn_unmatched("layouts", layouts or {}, parameters)
    return [_relaid(parameter, layouts or {}) for parameter in parameters]


def unmatched(patterns: Iterable[str], parameters: Sequence[Parameter]) -> list[str]:
    """A sentence for each pattern that matches no parameter."""
    names = [parameter.name for parameter in parameters]
    return [
        f"{pattern!r} matches no parameter; {suggest(pattern, names[:50])}"
        for pattern in patterns
        if not any(parameter.matches(pattern) for parameter in parameters)
    ]


def warn_unmatched(setting: str, patterns: Iterable[str], parameters: Sequence[Parameter]) -> None:
    for sentence in unmatched(patterns, parameters):
        warnings.warn(f"{setting}: {sentence}", stacklevel=4)


def _dotted(name: str) -> str:
    return name.replace("/", ".")


def _layer(path: Sequence[str]) -> str:
    """The name of the layer that owns a weight, or of a bare parameter itself."""
    return path[-2] if len(path) > 1 and _WEIGHT.fullmatch(path[-1]) else path[-1]


def _role(path: Sequence[str], shape: Shape) -> Role:
    long_axes = sum(size > 1 for size in shape)
    if len(shape) < 2 or (len(shape) > 2 and long_axes < 2) or _VECTOR.fullmatch(path[-1]):
        return "vector"
    if _HEAD.search(_layer(path)):
        return "head"
    return "embedding" if _EMBEDDING.search(".".join(path[-3:])) else "hidden"


def _axes(path: Sequence[str], rank: int, role: Role, channels_last: bool) -> str:
    if rank < 2:
        return "o" * rank
    if role == "embedding" and path[-1] != "kernel" and (channels_last or path[-1] != "weight"):
        return "o" * (rank - 1) + "i"  # tables are (entries, width) everywhere
    if not channels_last:
        return "oi" + "k" * (rank - 2)
    if rank == 3 and _layer(path) in ("query", "key", "value"):
        return "ioo"  # attention in Keras and Flax keeps its heads on an axis of their own
    if rank == 3 and _layer(path) in ("out", "attention_output"):
        return "iio"
    return "k" * (rank - 2) + "io"


def _unnamed_head(parameters: Sequence[Parameter]) -> Parameter | None:
    """The last layer, if it is dense, follows another, and does not end a repeated block."""
    if any(p.role == "head" or (p.role == "embedding" and len(p.names) > 1) for p in parameters):
        return None
    layers = [p for p in parameters if p.role != "vector"]
    hidden = [p for p in layers if p.role == "hidden" and _is_layer_weight(p)]
    if len(layers) < 2 or not hidden or len(hidden[-1].shape) != 2:
        return None
    last = hidden[-1]
    return None if any(_twins(last, other) for other in hidden[:-1]) else last


def _is_layer_weight(parameter: Parameter) -> bool:
    path = _dotted(parameter.name).split(".")
    return len(path) > 1 and bool(_WEIGHT.fullmatch(path[-1]))


def _twins(a: Parameter, b: Parameter) -> bool:
    """Whether two weights have the same place in two numbered blocks."""
    first, second = _dotted(a.name).split("."), _dotted(b.name).split(".")
    blocks = {re.sub(r"_?\d+", "", ".".join(path[:-2])) for path in (first, second)}
    return a.shape == b.shape and first[-2:] == second[-2:] and len(blocks) == 1


def _relaid(parameter: Parameter, layouts: Mapping[str, str]) -> Parameter:
    """A pattern's layout holds for its matrices, and passes over the biases beside them."""
    axes = next((axes for pattern, axes in layouts.items() if parameter.matches(pattern)), None)
    if axes is None or len(parameter.shape) < 2:
        return parameter
    letters = axes.lower() if isinstance(axes, str) else ""
    if len(letters) != len(parameter.shape) or not letters.isalpha() or {"o", "i"} - set(letters):
        raise ValueError(
            f"layouts: {parameter.name} has shape {parameter.shape}, so it needs "
            f"{len(parameter.shape)} letters, one an axis, with 'o' for outputs and 'i' for inputs "
            f"among them ('b' is a batch, any other is spatial); got {axes!r}"
        )
    role = "hidden" if parameter.role == "vector" else parameter.role
    return replace(parameter, layout=Layout(parameter.shape, letters), role=role)
