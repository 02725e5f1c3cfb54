"""The base class of schedules, and the ways to combine them."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, TypeAlias

import numpy as np

from talweg._config import Config, Count, Range
from talweg.ops import Array, Ops, namespace

_SAMPLED_STEPS = np.concatenate([[0], np.geomspace(1, 2**31 - 1, 128).astype(np.int64)])


class Schedule(Config, family="schedule"):
    """A function of the step: the number of updates already applied, 0 at first.

    Call it on a Python int for a float, or on an array of NumPy, torch, JAX or TensorFlow, traced
    or not, for an array. `a * b` is a schedule too. To write one, subclass this as a frozen
    dataclass and define `at`.

    Examples:
        >>> schedule = 0.5 * tw.schedules.Warmup(10)
        >>> schedule(5), schedule(np.array([0, 10]))
        (0.25, array([0. , 0.5]))

        A schedule of your own works wherever the built-in ones do.

        >>> @dataclass(frozen=True)
        ... class Harmonic(tw.schedules.Schedule):
        ...     def at(self, xp, step):
        ...         return 1 / (xp.real(step) + 1)
        >>> Harmonic()(3)
        0.25
    """

    def at(self, xp: Ops, step: Array) -> Array:
        """The value at `step`, with the shape of `step`.

        Args:
            xp: The array operations of the framework that is running.
            step: A whole number, or an array of them, which may be traced.
        """
        raise NotImplementedError

    def __call__(self, step: Array) -> Array:
        xp = namespace(step)
        if isinstance(step, int | float):
            return float(self.at(xp, step))
        if xp.dtype(step).startswith("uint"):  # schedules subtract from the step
            step = xp.astype(step, xp.widest_float(step).replace("float", "int"))
        return self.at(xp, step)

    def __mul__(self, other: "Schedule | float") -> "Product":
        if not isinstance(other, Schedule | numbers.Real):
            return NotImplemented
        return Product(_factors(self) + _factors(other))

    __rmul__ = __mul__

    def _samples(self) -> Iterable[float]:
        with np.errstate(all="ignore"):
            return self(_SAMPLED_STEPS).tolist()


Rate: TypeAlias = Annotated[float | Schedule, Range(0)]
"""Annotates an argument that is a number of at least 0, or a schedule that stays so.

Examples:
    >>> tw.SGD(lr=-1.0)
    Traceback (most recent call last):
    ValueError: SGD: lr must be finite and at least 0, got -1.0
"""
Beta: TypeAlias = Annotated[float | Schedule, Range(0, 1, "[)")]
"""Annotates an argument that is a number from 0 to below 1, or a schedule that stays so.

Examples:
    >>> tw.SGD(momentum=1.0)
    Traceback (most recent call last):
    ValueError: SGD: momentum must be in [0, 1), got 1.0
"""
Share: TypeAlias = Annotated[float | Schedule, Range(0, 1)]


def evaluate(xp: Ops, setting: Any, step: Array) -> Any:
    """A setting at `step`: schedules are read, alone or in a tuple, and the rest is left as is."""
    if isinstance(setting, tuple):
        return tuple(evaluate(xp, item, step) for item in setting)
    return setting.at(xp, step) if isinstance(setting, Schedule) else setting


def progress(xp: Ops, step: Array, begin: int, length: int) -> Array:
    """Rises from 0 at `begin` to 1 over `length` steps; a jump at `begin` if the length is 0."""
    return _share(xp, step - begin, length)


def remaining(xp: Ops, step: Array, begin: int, length: int) -> Array:
    """1 − `progress`, counted from the end, so that it keeps its relative accuracy there."""
    if length == 0:
        return xp.where(step >= begin, 0.0, 1.0)
    return _share(xp, begin + length - step, length)


def _share(xp: Ops, part: Array, whole: int) -> Array:
    """part/whole within [0, 1]. XLA multiplies by 1/whole, which alone may not end at 1."""
    return xp.where(part >= whole, 1.0, xp.real(xp.maximum(part, 0)) / max(whole, 1))


def blend(start: float, end: float, weight: Array) -> Array:
    """Exactly `start` at weight 1 and `end` at weight 0."""
    return start * weight + end * (1 - weight)


def _factors(x: Schedule | float) -> tuple[Schedule, ...]:
    if isinstance(x, Product):
        return x.factors
    return (x if isinstance(x, Schedule) else Constant(x),)


@dataclass(frozen=True)
class Constant(Schedule):
    """The same value at every step.

    Args:
        value: That value.

    Examples:
        >>> tw.schedules.Constant(0.5)(100)
        0.5
    """

    value: float = 1.0

    def at(self, xp: Ops, step: Array) -> Array:
        return xp.real(step) * 0 + self.value


@dataclass(frozen=True)
class Product(Schedule):
    """The product of several schedules, which is what `a * b` builds.

    Args:
        factors: The schedules to multiply.

    Examples:
        >>> schedule = tw.schedules.Warmup(10) * tw.schedules.Staircase(0.5, every=100)
        >>> sweep(schedule, 5, 50, 100)
        [0.5, 1.0, 0.5]
    """

    factors: tuple[Schedule, ...]

    def at(self, xp: Ops, step: Array) -> Array:
        result = Constant().at(xp, step)
        for factor in self.factors:
            result = result * factor.at(xp, step)
        return result


@dataclass(frozen=True)
class Join(Schedule):
    """One schedule after another. Each takes over at its boundary and counts from 0 there.

    Args:
        schedules: The schedules, in order.
        boundaries: The step at which each schedule after the first takes over, in rising order.

    Examples:
        >>> parts = tw.schedules.Warmup(10), tw.schedules.LinearDecay(100)
        >>> sweep(tw.schedules.Join(parts, boundaries=(10,)), 5, 10, 60, 110)
        [0.5, 1.0, 0.5, 0.0]
    """

    schedules: tuple[Schedule, ...]
    boundaries: tuple[Count, ...]

    def _check(self) -> None:
        check_boundaries("Join", self.boundaries, "schedules", len(self.schedules))

    def at(self, xp: Ops, step: Array) -> Array:
        result = self.schedules[0].at(xp, step)
        for start, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            later = schedule.at(xp, xp.maximum(step - start, 0))
            result = xp.where(step >= start, later, result)
        return result


def check_boundaries(owner: str, boundaries: tuple[int, ...], parts: str, count: int) -> None:
    if count != len(boundaries) + 1:
        raise ValueError(
            f"{owner}: {len(boundaries)} boundaries need {len(boundaries) + 1} {parts}, got {count}"
        )
    if any(a > b for a, b in pairwise(boundaries)):
        raise ValueError(f"{owner}: boundaries must be in rising order, got {boundaries}")
