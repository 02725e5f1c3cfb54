"""The counters that a run keeps about itself, and the warnings that they give."""

import math
import warnings
from typing import Any, NamedTuple

from talweg.ops import Array, Ops

LONG_SKIP_STREAK = 20
LONG_FAILURE_STREAK = 10

# People check state for NaN, and so does `jax_debug_nans`. So a non-finite norm is stored
# as one of these negative numbers.
_NAN, _INF = -1.0, -2.0


class Counters(NamedTuple):
    """A run's counts of steps, skips and failed roots, with its last rate and gradient norm.

    They are Python numbers in torch, and arrays of shape () in a compiled step.
    """

    step: Array = 0
    skipped: Array = 0
    skip_streak: Array = 0
    root_failures: Array = 0
    failure_streak: Array = 0
    lr: Array = 0.0
    grad_norm: Array = _NAN

    def after(
        self, xp: Ops, ok: Array, lr: Array, grad_norm: Array, refreshed: Array, failures: Array
    ) -> "Counters":
        """The counters once a step has been applied, or skipped if not `ok`."""
        zero = self.step * 0
        streak = xp.where(failures > 0, self.failure_streak + 1, zero)
        return Counters(
            step=xp.where(ok, self.step + 1, self.step),
            skipped=xp.where(ok, self.skipped, self.skipped + 1),
            skip_streak=xp.where(ok, zero, self.skip_streak + 1),
            root_failures=xp.where(ok, self.root_failures + failures, self.root_failures),
            failure_streak=xp.where(ok & refreshed, streak, self.failure_streak),
            lr=xp.where(ok, lr, self.lr),
            grad_norm=storable(xp, grad_norm),
        )

    def alarming(self, before: "Counters") -> Array:
        """Whether a streak has become long since `before`."""
        return _crossed(before.skip_streak, self.skip_streak, LONG_SKIP_STREAK) | _crossed(
            before.failure_streak, self.failure_streak, LONG_FAILURE_STREAK
        )

    def begins_skipping(self, before: "Counters") -> Array:
        """Whether a streak of skipped steps has begun since `before`."""
        is_new = (before.skip_streak == 0) | (self.step != before.step)
        return (self.skipped > before.skipped) & is_new

    def warn(self, before: "Counters") -> None:
        """Warn of each streak that has become long since `before`."""
        if _crossed(before.skip_streak, self.skip_streak, LONG_SKIP_STREAK):
            warnings.warn(
                f"talweg has skipped {int(self.skip_streak)} steps in a row since step "
                f"{int(self.step)}, because the gradient's norm is non-finite "
                f"({self._norm()}). The weights are not changing: look for NaN or inf in "
                "the data and the loss.",
                RuntimeWarning,
                stacklevel=2,
            )
        if _crossed(before.failure_streak, self.failure_streak, LONG_FAILURE_STREAK):
            warnings.warn(
                f"talweg: an inverse root or eigenbasis has failed in {int(self.failure_streak)} "
                f"refreshes in a row, up to step {int(self.step)}, and a fallback was used. The "
                "statistics are singular or non-finite: raise relative_damping, or set clip.",
                RuntimeWarning,
                stacklevel=2,
            )

    def stats(self) -> dict[str, Any]:
        """The public counts as Python numbers. The norm is None unless it was measured."""
        unmeasured = math.isnan(self._norm()) and not self.skip_streak
        return {
            "step": int(self.step),
            "lr": float(self.lr),
            "grad_norm": None if unmeasured else self._norm(),
            "skipped": int(self.skipped),
            "root_failures": int(self.root_failures),
        }

    def _norm(self) -> float:
        return readable(self.grad_norm)


def storable(xp: Ops, norm: Array) -> Array:
    norm = xp.where(norm == math.inf, _INF, norm)
    return xp.where(xp.isfinite(norm), norm, _NAN)


def readable(stored: Array) -> float:
    """The inverse of `storable`."""
    return {_NAN: math.nan, _INF: math.inf}.get(float(stored), float(stored))


def _crossed(before: Array, after: Array, limit: int) -> Array:
    return (before < limit) & (after >= limit)
