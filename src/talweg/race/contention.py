"""Notices when other work takes the processors that a race needs."""

import os
from time import perf_counter, process_time

import psutil
import torch

_LEAST_SECONDS = 1.0  # the system counts its processors' time in hundredths of a second
_NOT_WORK = ("idle", "iowait", "guest", "guest_nice")  # a guest's time is in `user` as well


class ContentionMeter:
    """Compares what the machine's processors have done since it was made with what we have done.

    Time that a virtual machine lost to its neighbours counts as other work.
    """

    def __init__(self, device: torch.device) -> None:
        self._ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._start = self._read()

    def contention(self) -> float:
        """How many of the processors that the race needed were taken by other work."""
        seconds, busy, own = (x - y for x, y in zip(self._read(), self._start, strict=True))
        if seconds < _LEAST_SECONDS:
            return 0.0
        cores = len(_processor_times())
        needed = min(self._ranks * self._threads, cores)
        free = cores - (busy - self._ranks * own) / seconds
        return min(max(needed - free, 0.0), needed)

    @staticmethod
    def _read() -> tuple[float, float, float]:
        """The clock, the processors' work, and ours, with that of data loaders' workers."""
        busy = sum(
            x for row in _processor_times() for key, x in row.items() if key not in _NOT_WORK
        )
        process, own = psutil.Process(), process_time()
        times = process.cpu_times()
        own += times.children_user + times.children_system
        own += sum(map(_work_of, process.children(recursive=True)))
        return perf_counter(), busy, own


def _processor_times() -> list[dict[str, float]]:
    """The times that the system reports for each processor that this process may use."""
    rows = [times._asdict() for times in psutil.cpu_times(percpu=True)]
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(rows))
    return [rows[index] for index in allowed if index < len(rows)] or rows


def _work_of(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.Error:  # it has just ended
        return 0.0
