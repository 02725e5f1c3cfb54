"""What the engine knows of a parameter, and how it tells hidden weights from the rest."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, Self

from talweg._config import convert, suggest
from talweg.layout import Layout, Shape
from talweg.recipe.overrides import BY_ROLE, Role, check_pattern

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe)($|[._\d])", re.IGNORECASE)
_HEAD = re.compile(r"(^|_)(head|classifier|logits|unembed\w*)$|^embed_out$", re.IGNORECASE)
_WEIGHT = re.compile(r"weight|kernel|w")
_VECTOR = re.compile(r"bias|scale|gamma|beta")
_LISTED = 4


@dataclass(frozen=True)
class Parameter:
    """A parameter without its values. A tied one has several `names`.

    Attributes:
        reason: Why it has its role, in a few words.
        doubt: "role" for a matrix without a name, and "layout" where its axes are only a guess.
    """

    names: tuple[str, ...]
    layout: Layout
    dtype: str
    role: Role
    device: str = ""
    reason: str = field(default="", compare=False)
    doubt: Literal["role", "layout"] | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(_dotted(self.name).split("."))

    @property
    def pattern(self) -> str:
        """A pattern for this parameter in every numbered layer."""
        return re.sub(r"(?<=[._/])\d+(?=[./])", "*", self.name)

    def matches(self, pattern: str) -> bool:
        """Whether the pattern is its role, or fits one of its names. "." and "/" are alike."""
        if pattern.startswith(BY_ROLE):
            return pattern == BY_ROLE + self.role
        return any(fnmatchcase(_dotted(name), _dotted(pattern)) for name in self.names)

    def in_parts(self, split: int | Shape) -> Self:
        """With its outputs in this many equal parts, or in parts of these sizes."""
        outputs = self.layout.dims[1]
        parts = (outputs // split,) * split if isinstance(split, int) else split
        if sum(parts) != outputs:
            raise ValueError(
                f"overrides: {self.name} has {outputs} outputs, which split={split} does not "
                + ("divide" if isinstance(split, int) else "add up to")
            )
        return replace(self, layout=replace(self.layout, parts=parts if parts[1:] else ()))


@dataclass(frozen=True)
class Hints:
    """What the user says of the parameters: pairs of a pattern and a layout, or a role."""

    layouts: tuple[tuple[str, str], ...] = ()
    roles: tuple[tuple[str, Role], ...] = ()

    @classmethod
    def of(cls, layouts: Mapping[str, str] | None, roles: Mapping[str, str] | None) -> Self:
        axes = convert(layouts or {}, Mapping[str, str], "layouts")
        named = convert(roles or {}, Mapping[str, Role], "roles")
        for setting, table in {"layouts": axes, "roles": named}.items():
            for pattern in table:
                check_pattern(pattern, setting)
        return cls(tuple(axes.items()), tuple(named.items()))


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


def complete(parameters: Sequence[Parameter], hints: Hints | None) -> list[Parameter]:
    """Find the head of a model whose parameters are given input first, and apply the `hints`."""
    head, hints = _unnamed_head(parameters), hints or Hints()
    parameters = [replace(p, role="head") if p is head else p for p in parameters]
    layouts, roles = dict(hints.layouts), dict(hints.roles)
    warn_unmatched("layouts", layouts, parameters)
    warn_unmatched("roles", roles, parameters)
    return [_recast(_relaid(parameter, layouts), roles) for parameter in parameters]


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


def listed(items: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    rest = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {rest} more" if rest > 0 else "")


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
    doubt = None if parameter.doubt == "layout" else parameter.doubt
    return replace(parameter, layout=Layout(parameter.shape, letters), role=role, doubt=doubt)


def _recast(parameter: Parameter, roles: Mapping[str, Role]) -> Parameter:
    """A pattern's role holds for its matrices too, and a bias beside them stays a vector."""
    pattern = next(filter(parameter.matches, roles), None)
    if pattern is None or len(parameter.shape) < 2:
        return parameter
    doubt = None if parameter.doubt == "role" else parameter.doubt
    return replace(parameter, role=roles[pattern], reason=f"roles has {pattern!r}", doubt=doubt)
