"""What a snapshot says of one parameter, and what an optimiser that imports one says of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

import numpy as np

from talweg.engine import merging
from talweg.engine.narrow import is_scales
from talweg.engine.parameters import Parameter
from talweg.engine.plan import Entry
from talweg.engine.state import OWN_ARRAYS
from talweg.layout import Layout, Shape, View
from talweg.ops import Array, host
from talweg.recipe import Recipe
from talweg.rules import Rule
from talweg.snapshot.variants import variant_of


@dataclass(frozen=True)
class Record:
    """One parameter's state without the values.

    Attributes:
        names: The parameter's name, and any others by which it is tied.
        layout: Its shape and axes in its own framework.
        is_vector: Whether it is a bias or the like, which has no inputs and outputs to turn round.
        rule: The name of its rule. It is empty where a state without slots does not show it.
        by_weight: The keys of the arrays that have a value for each weight, such as a momentum.
        statistics: The shape of each other array, by key.
        variant: What its slots mean, where its rule offers a choice: see `variants.py`. It is
            None where the state does not show it.
        rate: The rate of its next step, where that is known.
        is_native: Whether its optimiser is a framework's own.
        axes_from: What its axes rest on: the user's "layouts", its layer's "type", a framework's
            "habit" or a "guess".
        renumbered: In Keras, its paths with the layers of each class counted from the first.
    """

    names: tuple[str, ...]
    layout: Layout
    dtype: str
    is_vector: bool
    rule: str
    by_weight: tuple[str, ...]
    statistics: Mapping[str, Shape] = field(default_factory=dict)
    view: View | None = None
    count: int = 0
    variant: str | None = ""
    rate: float | None = None
    is_native: bool = False
    axes_from: Literal["layouts", "type", "habit", "guess"] = "habit"
    renumbered: tuple[str, ...] = ()

    @classmethod
    def of(cls, parameter: Parameter, rule: str, by_weight: tuple[str, ...], **rest: Any) -> Self:
        layout = Layout(parameter.shape, parameter.layout.axes)
        is_vector = len(layout.shape) < 2 or (
            parameter.role == "vector" and not parameter.place.weight
        )
        by_weight = by_weight if layout.size else ()
        if parameter.has_known_axes and not parameter.doubt:
            rest["axes_from"] = "type"
        return cls(parameter.names, layout, parameter.dtype, is_vector, rule, by_weight, **rest)

    @classmethod
    def of_entry(cls, entry: Entry, count: int = 0, rate: float | None = None) -> Self:
        merged = merging.merge_specs(entry.state, entry.view)
        specs = {key: spec for key, spec in merged.items() if not is_scales(key)}
        return cls.of(
            entry.parameter,
            entry.rule.name,
            tuple(key for key, spec in specs.items() if spec.axes == "param"),
            statistics={key: spec.shape for key, spec in specs.items() if spec.axes != "param"},
            view=entry.view,
            count=count,
            variant=variant_of(entry.rule),
            rate=rate,
        )

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.by_weight, *self.statistics)

    @property
    def slots(self) -> set[str]:
        """The names of its rule's slots, without the numbers of their stacks."""
        return {*self.by_weight, *map(self.slot_of, self.statistics)} - {*OWN_ARRAYS}

    def slot_of(self, key: str) -> str:
        return key.rpartition("_")[0] if self._has_several_stacks else key

    def key_of(self, slot: str, stack: int) -> str:
        """The key of one stack's statistic."""
        return f"{slot}_{stack}" if self._has_several_stacks else slot

    @property
    def _has_several_stacks(self) -> bool:
        return self.view is not None and len(self.view.stacks) > 1

    # The canonical axes: batch, outputs, inputs, space

    @property
    def order(self) -> tuple[int, ...]:
        """Its own axes in canonical order. A vector's stay as they are, behind any batch."""
        axes = self.layout.axes
        batch_first = sorted(range(len(axes)), key=lambda axis: axes[axis] != "b")
        return tuple(batch_first) if self.is_vector else self.layout.order

    @property
    def canonical_shape(self) -> Shape:
        return tuple(self.layout.shape[axis] for axis in self.order)

    @property
    def dims(self) -> tuple[int, int, int]:
        """The sizes (batch, out, in)."""
        batch, outputs, inputs = self.layout.dims
        return (batch, outputs * inputs, 1) if self.is_vector else (batch, outputs, inputs)

    @property
    def window(self) -> Shape:
        """The spatial sizes of a convolution, apart from those that are 1."""
        pairs = zip(self.layout.shape, self.layout.axes, strict=True)
        sizes = tuple(size for size, letter in pairs if letter not in "boi" and size > 1)
        return () if self.is_vector else sizes

    def to_canonical(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)

    def from_canonical(self, x: np.ndarray) -> np.ndarray:
        """`x` has the elements in canonical order, in any shape."""
        return x.reshape(self.canonical_shape).transpose(np.argsort(self.order).tolist())

    # As plain data

    def to_dict(self) -> dict[str, Any]:
        view = self.view and {key: getattr(self.view, key) for key in _VIEW}
        own = {key: getattr(self, key) for key in _PLAIN}
        return own | {"shape": self.layout.shape, "axes": self.layout.axes, "view": view}

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        shape, own = tuple(table["shape"]), {key: _frozen(table[key]) for key in _PLAIN}
        view = table["view"] and View(shape, **{key: _frozen(table["view"][key]) for key in _VIEW})
        return cls(layout=Layout(shape, table["axes"]), view=view, **own)


_VIEW = ("order", "dims", "block_size", "parts")
_PLAIN = [x.name for x in fields(Record) if x.name not in ("layout", "view")]


def next_rate(recipe: Recipe, rule: Rule, step: int, scale: Array = 1.0) -> float | None:
    """The rate of the next step, or None if it follows the weights or is not finite."""
    if recipe.auto_rate:
        return None
    rate = float(recipe.rate(host, rule, step)) * float(scale)
    return rate if math.isfinite(rate) else None


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(x) for key, x in value.items()}
    return tuple(value) if isinstance(value, list) else value
