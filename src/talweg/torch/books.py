"""Keeps the tally without waiting for the device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from talweg.engine.tally import Tally
from talweg.ops import host
from talweg.torch import kernels


class _Pending(NamedTuple):
    counts: np.ndarray
    present: list[int]
    lr: float
    readings: list[Tensor | float]
    arrivals: list[torch.Event]


class Books:
    """A step on an accelerator is booked as applied, and its outcome is read one step later."""

    def __init__(self, tally: Tally, guarded: bool) -> None:
        self._tally, self._guarded = tally, guarded
        self._pending: _Pending | None = None

    def __reduce__(self) -> tuple[type, tuple[Tally, bool]]:
        return Books, (self.settle(), self._guarded)

    def enter(
        self,
        counts: np.ndarray,
        present: list[int],
        lr: float,
        norm: Tensor | float | None,
        refreshes: Tensor | float,
        failures: Tensor | float,
    ) -> None:
        """Book a step of the entries that are `present`."""
        counts[present if len(present) < len(counts) else ...] += 1
        readings = [math.nan if norm is None else norm, refreshes, failures]
        remote = {x.device for x in readings if isinstance(x, Tensor)}
        readings = [
            x.to("cpu", non_blocking=True) if isinstance(x, Tensor) else x for x in readings
        ]
        arrivals = [_mark(device) for device in remote if device.type != "cpu"]
        self._pending = _Pending(counts, present, lr, readings, arrivals)
        if all(map(kernels.on_host, remote)):
            self.settle()

    def settle(self) -> Tally:
        """The tally with every step in it."""
        if self._pending:
            counts, present, lr, readings, arrivals = self._pending
            for arrival in arrivals:
                arrival.synchronize()
            norm, refreshes, failures = (
                x.tolist() if isinstance(x, Tensor) else x for x in readings
            )
            ok = not self._guarded or math.isfinite(norm)  # type: ignore[arg-type]
            if not ok:
                counts[present] -= 1
            before, self._pending = self._tally, None
            self._tally = before.after(host, ok, lr, norm, refreshes > 0, int(failures))  # type: ignore[operator, arg-type]
            self._tally.warn(before)
        return self._tally


def _mark(device: torch.device) -> torch.Event:
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event
