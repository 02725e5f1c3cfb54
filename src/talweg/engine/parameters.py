"""What the engine knows of a parameter, and the order in which it learns that.

A driver says what a layer's type gives away. `describe` adds what the name and the shape do, and
`complete` what follows from the rest of the model. The user's hints have the last word.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, Self, TypeVar

from talweg._config import convert, suggest
from talweg._warnings import warn
from talweg.engine import structure
from talweg.engine.names import Name, dotted, is_gain, parse
from talweg.engine.roles import axes_of, is_bias_or_scale, role_of
from talweg.layout import Layout, Shape
from talweg.recipe.overrides import BY_ROLE, Role, check_pattern

T = TypeVar("T")

_LISTED = 4


@dataclass(frozen=True)
class Parameter:
    """A parameter without its values. A tied one has several `names`.

    Attributes:
        reason: Why it has its role, in a few words.
        doubt: "role" for a matrix without a name, and "layout" where its axes are only a guess.
            "orientation" for a batch of matrices whose inputs may be their outputs.
        stacked_in: If it holds several layers, how many keys of its path lead to their stack.
        has_known_axes: Whether the driver knew its axes, as from its layer's type.
    """

    names: tuple[str, ...]
    layout: Layout
    dtype: str
    role: Role
    device: str = ""
    reason: str = field(default="", compare=False)
    doubt: Literal["role", "layout", "orientation"] | None = field(default=None, compare=False)
    stacked_in: int | None = field(default=None, compare=False)
    has_known_axes: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(dotted(self.name).split("."))

    @property
    def place(self) -> Name:
        return parse(self.name)

    @property
    def pattern(self) -> str:
        """A pattern for this parameter in every numbered layer."""
        return re.sub(r"(?<=[._/])\d+(?=[./])", "*", self.name)

    def matches(self, pattern: str) -> bool:
        """Whether the pattern is its role, or fits one of its names. "." and "/" are alike."""
        if pattern.startswith(BY_ROLE):
            return pattern == BY_ROLE + self.role
        return any(fnmatchcase(dotted(name), dotted(pattern)) for name in self.names)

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
    """The user's `layouts` and `roles`, as pairs of a pattern and what it says."""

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
    reason: str = "",
) -> Parameter:
    """Guess from the names and the shape whatever the driver does not know for certain.

    `channels_last` says that the framework has (..., in, out) where torch has (out, in, ...).
    `axes` without a `role` mark the weight of a dense layer or a convolution, which no name makes
    a table or a norm. `reason` says where the driver has either of them from.
    """
    shape, name = tuple(map(int, shape)), parse(names[0])
    if is_gain(names[0]) and sum(size > 1 for size in shape) < 2:
        role, reason = "vector", "it is the gain of a weight norm"
    elif role is None:
        role, by_name = role_of(name, shape, axes is not None)
        for other in names[1:]:  # a head that is tied to an embedding may come first
            if (
                role != "embedding"
                and role_of(parse(other), shape, axes is not None)[0] == "embedding"
            ):
                role, by_name = "embedding", "it is tied to an embedding"
        reason = reason if reason and role == "hidden" else by_name
    sure = known = axes is not None
    if axes is None:
        axes, sure = axes_of(name, shape, role, channels_last)
    doubt: Literal["layout"] | None = None if sure or role != "hidden" else "layout"
    reason = reason or "its layer's type says so"
    layout = Layout(shape, axes)
    return Parameter(tuple(names), layout, dtype, role, device, reason, doubt, has_known_axes=known)


def complete(parameters: Sequence[Parameter], hints: Hints | None) -> list[Parameter]:
    """Revise each parameter's role and layout from its neighbours, and then apply the `hints`.

    The parameters must be listed from the model's input to its output.
    """
    found, hints = structure.revised(parameters), hints or Hints()
    layouts = _reached("layouts", dict(hints.layouts), found)
    recast = _reached("roles", dict(hints.roles), found)
    for index, (_, axes) in layouts.items():
        found[index] = _relaid(found[index], axes)
    for index, (pattern, role) in recast.items():
        found[index] = _recast(found[index], pattern, role, has_axes=index in layouts)
    return found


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
        warn(f"{setting}: {sentence}")


def listed(items: Sequence[str]) -> str:
    """Join the first few items for a message, and say how many more there are."""
    rest = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _reached(
    setting: str, table: Mapping[str, T], parameters: Sequence[Parameter]
) -> dict[int, tuple[str, T]]:
    """The first pattern and value in `table` that applies to each parameter, by its index.

    A pattern that matches matrices passes over the biases and scales beside them. So "*experts*"
    means the experts' matrices, and a pattern for their biases alone means those.
    """
    warn_unmatched(setting, table, parameters)
    reached: dict[int, tuple[str, T]] = {}
    for pattern, value in table.items():
        matched = {i: x for i, x in enumerate(parameters) if x.matches(pattern)}
        tensors = [i for i, x in matched.items() if len(x.shape) > 1]
        meant = [i for i in tensors if not is_bias_or_scale(parameters[i].place)] or tensors
        first = [i for i in meant if i not in reached]
        reached |= dict.fromkeys(first, (pattern, value))
        if matched and not first and (tensors or value != "vector"):
            cause = "an earlier pattern has taken" if tensors else "one axis is too few for it in"
            names = listed([x.name for x in matched.values()])
            warn(f"{setting}: {pattern!r} has no effect: {cause} {names}")
    return reached


def _relaid(parameter: Parameter, axes: str) -> Parameter:
    letters = axes.lower()
    if len(letters) != len(parameter.shape) or not letters.isalpha() or {"o", "i"} - set(letters):
        raise ValueError(
            f"layouts: {parameter.name} has shape {parameter.shape}, so it needs "
            f"{len(parameter.shape)} letters, one an axis, with 'o' for outputs and 'i' for inputs "
            f"among them ('b' is a batch, any other is spatial); got {axes!r}"
        )
    if parameter.role == "vector":
        parameter = replace(parameter, role="hidden", reason="layouts gives it a matrix's axes")
    doubt = parameter.doubt if parameter.doubt == "role" else None
    return replace(parameter, layout=Layout(parameter.shape, letters), doubt=doubt)


def _recast(parameter: Parameter, pattern: str, role: Role, has_axes: bool) -> Parameter:
    doubt = None if parameter.doubt == "role" else parameter.doubt
    # The axes of a table or a bias were never worked out as a matrix's, so they are only a guess.
    was_no_matrix = parameter.role != "hidden" and not parameter.place.weight
    if role == "hidden" and was_no_matrix and len(parameter.shape) > 2 and not has_axes:
        doubt = "layout"
    return replace(parameter, role=role, reason=f"roles has {pattern!r}", doubt=doubt)
