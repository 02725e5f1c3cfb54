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
    """Adafactor's decay rate 1 − (max(s − offset, 0) + 1)^−exponent."""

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
    """The decay rate that has Adam's bias correction built in: β2(1 − β2^s)/(1 − β2^(s+1))."""

    beta2: Annotated[float, Range(0, 1, "[)")] = 0.999

    def at(self, xp: Ops, step: Array) -> Array:
        seen = xp.one_minus_power(self.beta2, step)
        return self.beta2 * seen / xp.one_minus_power(self.beta2, xp.real(step) + 1)


@dataclass(frozen=True, kw_only=True)
class SparsityRamp(Schedule):
    """The ramp of Zhu and Gupta (2017): final + (initial − final)(1 − r)^power.

    r rises from 0 at `begin` to 1 at `end`, in one jump if they are equal.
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
