"""Schedules for settings other than the rate: Adafactor's decay, and sparsity."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from talweg._config import Count, Fraction, Positive, Range
from talweg.ops import Array, Ops, framework_of
from talweg.schedules.base import Schedule, blend, remaining

Offset: TypeAlias = Annotated[int, Range(0, traceable=True)]


@dataclass(frozen=True)
class AdafactorPower(Schedule):
    """Adafactor's usual `decay`, which rises from 0 towards 1.

        1 − (max(s − offset, 0) + 1)^−exponent

    Args:
        exponent: How fast it rises. With 1, all steps so far count equally in the average.
        offset: The step at which it starts to rise.

    Examples:
        >>> sweep(tw.schedules.AdafactorPower(), 0, 1, 1000)
        [0.0, 0.426, 0.996]
    """

    exponent: Positive = 0.8
    offset: Offset = 0

    def at(self, xp: Ops, step: Array) -> Array:
        return 1 - (xp.real(xp.maximum(step - self.offset, 0)) + 1) ** -self.exponent

    def _samples(self) -> Iterable[float]:
        """With settings that `optax.inject_hyperparams` may be tracing, only the first is known."""
        injected = "jax" in map(framework_of, (self.exponent, self.offset))
        return [0.0] if injected else super()._samples()


@dataclass(frozen=True)
class AdafactorAdam(Schedule):
    """A `decay` for Adafactor that has Adam's bias correction built in.

        β2(1 − β2^s)/(1 − β2^(s+1))

    Args:
        beta2: β2, the value that it rises towards.

    Examples:
        >>> sweep(tw.schedules.AdafactorAdam(0.99), 0, 1, 1000)
        [0.0, 0.497, 0.99]
    """

    beta2: Annotated[float, Range(0, 1, "[)")] = 0.999

    def at(self, xp: Ops, step: Array) -> Array:
        seen = xp.one_minus_power(self.beta2, step)
        return self.beta2 * seen / xp.one_minus_power(self.beta2, xp.real(step) + 1)


@dataclass(frozen=True, kw_only=True)
class SparsityRamp(Schedule):
    """The ramp of Zhu and Gupta (2017) for a `Prune`'s sparsity: fast at first, and then slower.

        final + (initial − final)(1 − r)^power

    r rises in a line from 0 at `begin` to 1 at `end`, or in one jump if they are equal.

    Args:
        initial: The sparsity up to `begin`.
        final: The sparsity from `end` on.
        begin: The step at which the ramp starts.
        end: The step at which it reaches `final`. Steps count from 0, so train for more than this.
        power: The exponent. 1 gives a line.

    Examples:
        >>> sweep(tw.schedules.SparsityRamp(final=0.8, begin=100, end=300), 100, 200, 300)
        [0.0, 0.7, 0.8]
    """

    initial: Fraction = 0.0
    final: Fraction
    begin: Count = 0
    end: Count
    power: Positive = 3.0

    def _check(self) -> None:
        if self.end < self.begin:
            raise ValueError(f"SparsityRamp: end ({self.end}) is before begin ({self.begin})")

    def at(self, xp: Ops, step: Array) -> Array:
        left = remaining(xp, step, self.begin, self.end - self.begin)
        return blend(self.initial, self.final, left**self.power)
