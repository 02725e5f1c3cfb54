"""Schedules for the learning rate. In the formulas, s is the step."""

import math
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Annotated

from talweg._config import Count, NonNegative, Positive, Range, Size
from talweg.ops import Array, Ops
from talweg.schedules.base import Schedule, blend, check_boundaries, progress, remaining


def _half_cosine(xp: Ops, left: Array) -> Array:
    """½(1 + cos πx) from `left` = 1 − x, in a form that keeps its relative accuracy near zero."""
    return xp.sin(math.pi / 2 * left) ** 2


def _check_fits(owner: str, steps: int, **phases: int) -> None:
    if sum(phases.values()) > steps:
        names, lengths = " + ".join(phases), " + ".join(map(str, phases.values()))
        raise ValueError(f"{owner}: {names} must be at most steps ({steps}), got {lengths}")


@dataclass(frozen=True)
class Warmup(Schedule):
    """A line from `start` up to 1 at `steps`, by default min(s/steps, 1). 1 if `steps` is 0."""

    steps: Count
    _: KW_ONLY
    start: NonNegative = 0.0

    def at(self, xp: Ops, step: Array) -> Array:
        return blend(1, self.start, progress(xp, step, 0, self.steps))


@dataclass(frozen=True)
class Cosine(Schedule):
    """A linear warm-up, then half a cosine from 1 down to `final`. `steps` includes the warm-up."""

    steps: Count
    warmup: Count = 0
    final: NonNegative = 0.0

    def _check(self) -> None:
        _check_fits("Cosine", self.steps, warmup=self.warmup)

    def at(self, xp: Ops, step: Array) -> Array:
        left = remaining(xp, step, self.warmup, self.steps - self.warmup)
        return progress(xp, step, 0, self.warmup) * blend(1, self.final, _half_cosine(xp, left))


@dataclass(frozen=True)
class WarmupStableDecay(Schedule):
    """A linear warm-up, a plateau at 1, and a line down to `final` over the last `decay` steps."""

    steps: Count
    warmup: Count = 0
    decay: Count = 0
    final: NonNegative = 0.0

    def _check(self) -> None:
        _check_fits("WarmupStableDecay", self.steps, warmup=self.warmup, decay=self.decay)

    def at(self, xp: Ops, step: Array) -> Array:
        left = remaining(xp, step, self.steps - self.decay, self.decay)
        return progress(xp, step, 0, self.warmup) * blend(1, self.final, left)


@dataclass(frozen=True)
class Polynomial(Schedule):
    """final + (1 − final)(1 − min(s/steps, 1))^power."""

    steps: Count
    power: Positive = 1.0
    final: NonNegative = 0.0

    def at(self, xp: Ops, step: Array) -> Array:
        return blend(1, self.final, remaining(xp, step, 0, self.steps) ** self.power)


@dataclass(frozen=True)
class InverseSqrt(Schedule):
    """A linear warm-up to 1, then √(warmup/s). With no warm-up: 1/√max(s, 1)."""

    warmup: Count = 0

    def at(self, xp: Ops, step: Array) -> Array:
        peak = max(self.warmup, 1)
        return progress(xp, step, 0, self.warmup) * xp.sqrt(peak / xp.real(xp.maximum(step, peak)))


@dataclass(frozen=True)
class Transformer(Schedule):
    """hidden_size^−½ · min(1, s/warmup) / √max(s, warmup, 1), of Vaswani et al. (2017)."""

    hidden_size: Size
    warmup: Count

    def at(self, xp: Ops, step: Array) -> Array:
        peak = (self.hidden_size * max(self.warmup, 1)) ** -0.5
        return peak * InverseSqrt(self.warmup).at(xp, step)


@dataclass(frozen=True)
class Exponential(Schedule):
    """decay^(s/every)."""

    decay: Annotated[float, Range(0, 1, "(]")]
    every: Size = 1

    def at(self, xp: Ops, step: Array) -> Array:
        return xp.exp(xp.real(step) * (math.log(self.decay) / self.every))


@dataclass(frozen=True)
class Staircase(Schedule):
    """decay^⌊s/every⌋."""

    decay: Annotated[float, Range(0, 1, "(]")] = 0.99
    every: Size = 1000

    def at(self, xp: Ops, step: Array) -> Array:
        return Exponential(self.decay).at(xp, step // self.every)


@dataclass(frozen=True)
class Annealing(Schedule):
    """max(factor^s, floor)."""

    factor: Annotated[float, Range(0, 1, "(]")]
    floor: NonNegative

    def at(self, xp: Ops, step: Array) -> Array:
        return xp.maximum(Exponential(self.factor).at(xp, step), self.floor)


@dataclass(frozen=True)
class PiecewiseConstant(Schedule):
    """values[0] before boundaries[0], values[1] from there to boundaries[1], and so on."""

    boundaries: tuple[Count, ...]
    values: tuple[float, ...]

    def _check(self) -> None:
        check_boundaries("PiecewiseConstant", self.boundaries, "values", len(self.values))

    def at(self, xp: Ops, step: Array) -> Array:
        result = xp.real(step) * 0 + self.values[0]
        for start, value in zip(self.boundaries, self.values[1:], strict=True):
            result = xp.where(step >= start, value, result)
        return result


@dataclass(frozen=True)
class LinearDecay(Schedule):
    """1 − f, where f = min(s, steps)/steps."""

    steps: Count

    def at(self, xp: Ops, step: Array) -> Array:
        return remaining(xp, step, 0, self.steps)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """½(1 + cos 2π·periods·f), where f = min(s, steps)/steps; 0 once periods·f ≥ `zero_after`."""

    steps: Count
    periods: Positive = 0.5
    zero_after: NonNegative | None = None

    def at(self, xp: Ops, step: Array) -> Array:
        left = 2 * self.periods * remaining(xp, step, 0, self.steps)
        value = _half_cosine(xp, left + (1 - 2 * self.periods) % 2)
        if self.zero_after is None or self.zero_after > self.periods:
            return value
        return xp.where(step >= _first_step(self.zero_after, self.periods, self.steps), 0.0, value)


@dataclass(frozen=True)
class RestartDecay(Schedule):
    """½(1 + cos(π·frac(periods·f))), where f = min(s, steps)/steps.

    It is 0 once periods·f ≥ `zero_after`, by default `periods`: it would otherwise end back at 1.
    """

    steps: Count
    periods: Positive = 1.0
    zero_after: NonNegative | None = None

    def at(self, xp: Ops, step: Array) -> Array:
        value = _half_cosine(xp, self._left_of_period(xp, xp.minimum(step, self.steps)))
        cut = self.periods if self.zero_after is None else self.zero_after
        if cut > self.periods:
            return value
        return xp.where(step >= _first_step(cut, self.periods, self.steps), 0.0, value)

    def _left_of_period(self, xp: Ops, step: Array) -> Array:
        """1 − frac(periods·f), in integers where they fit, so that a restart falls on its step."""
        period = Fraction(self.steps / self.periods).limit_denominator(10**4) or Fraction(1)
        length, stride = period.as_integer_ratio()
        if length * stride < 2**31:
            return xp.real(length - step % length * stride % length) / length
        return 1 - xp.real(step) * float(stride) % float(length) / float(length)


def _first_step(period: float, periods: float, steps: int) -> int:
    """The first step by which `period` of the `periods` in `steps` have passed."""
    return math.ceil(round(period / periods * steps, 6))
