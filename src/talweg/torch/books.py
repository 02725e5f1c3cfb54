"""Keeps the tally without waiting for the device."""

import math
from typing import Any, NamedTuple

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
    readings: list[Any]
    arrivals: list[torch.cuda.Event]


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
        overflowed: Tensor | None,
    ) -> None:
        """Book a step of the entries that are `present`.

        One that `overflowed` under a loss scale is the scaler's affair, and leaves no trace here.
        """
        if len(present) == len(counts):
            counts += 1
        else:
            counts[present] += 1
        readings: list[Any] = [math.nan if norm is None else norm, refreshes, failures, overflowed]
        if Tensor not in map(type, readings):
            self._book(counts, present, lr, *readings)
            return
        devices = {x.device for x in readings if type(x) is Tensor}
        readings = [x.to("cpu", non_blocking=True) if _is_cuda(x) else x for x in readings]
        arrivals = [_mark(device) for device in devices if device.type == "cuda"]
        self._pending = _Pending(counts, present, lr, readings, arrivals)
        if all(map(kernels.on_host, devices)):
            self.settle()

    def settle(self) -> Tally:
        """The tally with every step in it."""
        if self._pending:
            counts, present, lr, readings, arrivals = self._pending
            for arrival in arrivals:
                arrival.synchronize()
            self._pending = None
            numbers: list[Any] = [x.tolist() if type(x) is Tensor else x for x in readings]
            self._book(counts, present, lr, *numbers)
        return self._tally

    def _book(self, counts: np.ndarray, present: list[int], lr: float, *readings: float) -> None:
        (norm, refreshes, failures, overflowed), before = readings, self._tally
        ok = not self._guarded or math.isfinite(norm)
        if overflowed or not ok:
            counts[present] -= 1
        if overflowed:
            return
        self._tally = before.after(host, ok, lr, norm, refreshes > 0, int(failures))
        if not ok or failures:
            self._tally.warn(before)


def _is_cuda(x: object) -> bool:
    """Only these readings are copied ahead. Those of other devices wait there until `settle`."""
    return type(x) is Tensor and x.is_cuda


def _mark(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event()
