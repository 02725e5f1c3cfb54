"""Keeps a run's counters without waiting for the device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from talweg.engine.averages import while_swapped
from talweg.engine.counters import Counters
from talweg.engine.diagnostics import warn_of_skip
from talweg.engine.state import run_state
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.torch import _kernels
from talweg.torch._step.measurements import Measurements


class Outcome(NamedTuple):
    """What a step has found. On an accelerator, any of these may still be a tensor there."""

    norm: Any
    overflowed: Any
    refreshes: Any = 0
    failures: Any = 0


class _Pending(NamedTuple):
    counts: np.ndarray
    present: list[int]
    lr: float
    outcome: Outcome
    arrivals: list[torch.cuda.Event]


class StepCounter:
    """Counts a run's steps, and holds its run slots.

    So as not to wait for an accelerator, it counts a step there as applied, and corrects that when
    it reads the outcome one step later.

    Without `counters` and the slots of the `run`, it starts from the beginning. `damage` says why
    the state is not that of a whole step, if it is not.
    """

    def __init__(
        self,
        recipe: Recipe,
        counters: Counters | None = None,
        run: Mapping[str, float] | None = None,
        damage: str | None = None,
    ) -> None:
        self._counters = counters or Counters(lr=float(recipe.rate(host, recipe.rule, 0)))
        self.run = {key: spec.fill for key, spec in run_state(recipe).items()} | dict(run or {})
        self._guarded, self.damage = recipe.guarded, damage
        self._pending: _Pending | None = None
        self.measurements: Measurements | None = None
        """Those of the last step, if it had diagnostics."""
        self.is_swapped = False
        """Whether the parameters hold their averages."""

    @property
    def is_waiting(self) -> bool:
        return self._pending is not None

    @property
    def step(self) -> int:
        """The run's step, if the last one turns out to have been applied."""
        return self._counters.step + self.is_waiting

    def check_whole(self) -> None:
        if self.damage:
            raise self.refusal()
        if self.is_swapped:
            raise while_swapped("step or save")

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"{self.damage}, so the optimiser can neither step nor save. Load the weights and the "
            "optimiser's state from a checkpoint"
        )

    def count(self, counts: np.ndarray, present: list[int], lr: float, outcome: Outcome) -> None:
        """Count a step of the entries that are `present`."""
        if len(present) == len(counts):
            counts += 1
        else:
            counts[present] += 1
        if Tensor not in map(type, outcome):
            self._record(counts, present, lr, outcome)
            return
        devices = {x.device for x in outcome if type(x) is Tensor}
        outcome = Outcome(*(x.to("cpu", non_blocking=True) if _is_cuda(x) else x for x in outcome))
        arrivals = [
            torch.cuda.current_stream(x).record_event() for x in devices if x.type == "cuda"
        ]
        self._pending = _Pending(counts, present, lr, outcome, arrivals)
        if all(map(_kernels.on_host, devices)):
            self.settle()

    def settle(self) -> Counters:
        """Wait for the outcome of the last step if it is pending, and return the counters."""
        if self._pending:
            counts, present, lr, outcome, arrivals = self._pending
            for arrival in arrivals:
                arrival.synchronize()
            self._pending = None
            numbers = (x.tolist() if type(x) is Tensor else x for x in outcome)
            self._record(counts, present, lr, Outcome(*numbers))
        return self._counters

    def move_to(self, step: int) -> None:
        self._counters = self.settle()._replace(step=step)

    def _record(self, counts: np.ndarray, present: list[int], lr: float, outcome: Outcome) -> None:
        norm, before = math.nan if outcome.norm is None else outcome.norm, self._counters
        ok = not self._guarded or math.isfinite(norm)
        if outcome.overflowed or not ok:  # a count may have been reset in the meantime
            counts[present] = np.maximum(counts[present] - 1, 0)
        # A GradScaler keeps track of the steps that it skips, so the counters leave them out.
        if outcome.overflowed:
            return
        failures = int(outcome.failures)
        self._counters = before.after(host, ok, lr, norm, outcome.refreshes > 0, failures)
        if not ok or failures:
            self._counters.warn(before)
            if self.measurements and self._counters.begins_skipping(before):
                warn_of_skip(self.measurements.read(), self._counters)


def _is_cuda(x: object) -> bool:
    """Whether this is a CUDA tensor, the only kind that is copied to the host before `settle`."""
    return type(x) is Tensor and x.is_cuda
