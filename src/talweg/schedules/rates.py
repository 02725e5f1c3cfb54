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
    """Rises in a line to 1, and stays there.

    Args:
        steps: The step at which it reaches 1. With 0, it is 1 from the first step.
        start: The value at step 0.

    Examples:
        >>> sweep(tw.schedules.Warmup(100), 0, 50, 100, 200)
        [0.0, 0.5, 1.0, 1.0]
    """

    steps: Count
    _: KW_ONLY
    start: NonNegative = 0.0

    def at(self, xp: Ops, step: Array) -> Array:
        return blend(1, self.start, progress(xp, step, 0, self.steps))


@dataclass(frozen=True)
class Cosine(Schedule):
    """A linear warm-up from 0 to 1, and then half a cosine down to `final`, where it stays.

    Args:
        steps: The length of the whole schedule, warm-up included.
        warmup: The length of the warm-up.
        final: The last value.

    Examples:
        >>> sweep(tw.schedules.Cosine(1100, warmup=100), 0, 50, 100, 600, 1100)
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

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
    """A linear warm-up from 0, a plateau at 1, and a line down to `final`, where it stays.

    Args:
        steps: The length of the whole schedule.
        warmup: The length of the warm-up, at the start.
        decay: The length of the line down, at the end.
        final: The last value.

    Examples:
        >>> sweep(tw.schedules.WarmupStableDecay(1000, warmup=100, decay=200), 50, 800, 900, 1000)
        [0.5, 1.0, 0.5, 0.0]
    """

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
    """Falls from 1 to `final` along a power of the share of steps that are left.

        final + (1 − final)(1 − min(s/steps, 1))^power

    Args:
        steps: The step at which it reaches `final`.
        power: The exponent. 1 gives a line, and a higher one falls faster at first.
        final: The last value.

    Examples:
        >>> sweep(tw.schedules.Polynomial(100, power=2), 0, 50, 100)
        [1.0, 0.25, 0.0]
    """

    steps: Count
    power: Positive = 1.0
    final: NonNegative = 0.0

    def at(self, xp: Ops, step: Array) -> Array:
        return blend(1, self.final, remaining(xp, step, 0, self.steps) ** self.power)


@dataclass(frozen=True)
class InverseSqrt(Schedule):
    """A linear warm-up from 0 to 1, and then √(warmup/s) at step s.

    Args:
        warmup: The length of the warm-up. With 0, the schedule is 1/√max(s, 1).

    Examples:
        >>> sweep(tw.schedules.InverseSqrt(warmup=100), 50, 100, 400)
        [0.5, 1.0, 0.5]
    """

    warmup: Count = 0

    def at(self, xp: Ops, step: Array) -> Array:
        peak = max(self.warmup, 1)
        return progress(xp, step, 0, self.warmup) * xp.sqrt(peak / xp.real(xp.maximum(step, peak)))


@dataclass(frozen=True)
class Transformer(Schedule):
    """The rate of Vaswani et al. (2017): a warm-up, and then the inverse root of the step.

        hidden_size^−½ · min(1, s/warmup) / √max(s, warmup, 1)

    It is the paper's whole rate, so use it with `lr=1`.

    Args:
        hidden_size: The width of the model.
        warmup: The length of the warm-up, at whose end the rate peaks.

    Examples:
        >>> sweep(tw.schedules.Transformer(hidden_size=100, warmup=100), 50, 100, 400)
        [0.005, 0.01, 0.005]
    """

    hidden_size: Size
    warmup: Count

    def at(self, xp: Ops, step: Array) -> Array:
        peak = (self.hidden_size * max(self.warmup, 1)) ** -0.5
        return peak * InverseSqrt(self.warmup).at(xp, step)


@dataclass(frozen=True)
class Exponential(Schedule):
    """Falls smoothly from 1, as decay^(s/every) at step s.

    Args:
        decay: The factor by which it falls in `every` steps.
        every: The number of steps that this takes.

    Examples:
        >>> sweep(tw.schedules.Exponential(0.25, every=100), 0, 50, 100)
        [1.0, 0.5, 0.25]
    """

    decay: Annotated[float, Range(0, 1, "(]")]
    every: Size = 1

    def at(self, xp: Ops, step: Array) -> Array:
        return xp.exp(xp.real(step) * (math.log(self.decay) / self.every))


@dataclass(frozen=True)
class Staircase(Schedule):
    """Falls from 1 in jumps, as decay^⌊s/every⌋ at step s.

    Args:
        decay: The factor of each jump.
        every: The number of steps between jumps.

    Examples:
        >>> sweep(tw.schedules.Staircase(0.5, every=100), 99, 100, 200)
        [1.0, 0.5, 0.25]
    """

    decay: Annotated[float, Range(0, 1, "(]")] = 0.99
    every: Size = 1000

    def at(self, xp: Ops, step: Array) -> Array:
        return Exponential(self.decay).at(xp, step // self.every)


@dataclass(frozen=True)
class Annealing(Schedule):
    """Falls from 1 by a factor each step until it reaches a floor: max(factor^s, floor).

    Args:
        factor: What the value is multiplied by at each step.
        floor: The lowest value.

    Examples:
        >>> sweep(tw.schedules.Annealing(0.5, floor=0.2), 0, 1, 2, 3)
        [1.0, 0.5, 0.25, 0.2]
    """

    factor: Annotated[float, Range(0, 1, "(]")]
    floor: NonNegative

    def at(self, xp: Ops, step: Array) -> Array:
        return xp.maximum(Exponential(self.factor).at(xp, step), self.floor)


@dataclass(frozen=True)
class PiecewiseConstant(Schedule):
    """Jumps from one value to the next at given steps.

    Args:
        boundaries: The steps at which a new value begins, in rising order.
        values: The value before the first boundary, and the one from each boundary on.

    Examples:
        >>> sweep(tw.schedules.PiecewiseConstant((100, 200), (1.0, 0.1, 0.01)), 99, 100, 200)
        [1.0, 0.1, 0.01]
    """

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
    """Falls in a line from 1 to 0, and stays there.

    Args:
        steps: The step at which it reaches 0.

    Examples:
        >>> sweep(tw.schedules.LinearDecay(100), 0, 25, 100)
        [1.0, 0.75, 0.0]
    """

    steps: Count

    def at(self, xp: Ops, step: Array) -> Array:
        return remaining(xp, step, 0, self.steps)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """A cosine wave between 1 and 0, which by default falls once and stays at 0.

        ½(1 + cos 2π·periods·f),   f = min(s, steps)/steps

    Args:
        steps: The length of the schedule.
        periods: How many whole waves fit into `steps`.
        zero_after: The number of periods after which the value stays at 0, if any.

    Examples:
        >>> sweep(tw.schedules.CosineDecay(100, periods=1), 0, 25, 50, 100)
        [1.0, 0.5, 0.0, 1.0]
    """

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
    """Falls from 1 to 0 along half a cosine, and jumps back to 1 at the start of each period.

        ½(1 + cos(π·frac(periods·f))),   f = min(s, steps)/steps

    Args:
        steps: The length of the schedule.
        periods: How many falls fit into `steps`.
        zero_after: The number of periods after which the value stays at 0. By default that is
            `periods`, since the schedule would otherwise end back at 1.

    Examples:
        >>> sweep(tw.schedules.RestartDecay(200, periods=2), 0, 50, 100, 150, 200)
        [1.0, 0.5, 1.0, 0.5, 0.0]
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
