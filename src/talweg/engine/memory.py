"""Refuses a preconditioner that cannot fit, before any of it is allocated."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from talweg.engine.plan import Entry
from talweg.engine.report import format_bytes

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WORKSPACE = 4  # a solver's copies of the largest matrix


class TooLarge(MemoryError, ValueError):
    """Settings whose state would not fit in memory."""


def host_memory() -> float:
    """The bytes of main memory that this process may use; infinite where that is unknown."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_fits(entries: Iterable[Entry], capacity: float) -> None:
    """Raise if the preconditioners among these entries need more than `capacity` bytes."""
    entries = [entry for entry in entries if entry.preconditioned]
    if not entries:
        return
    largest = [max(spec.nbytes for spec in entry.state.values()) for entry in entries]
    worst = entries[largest.index(max(largest))]
    needed = sum(entry.state_bytes for entry in entries) + _WORKSPACE * max(largest)
    if needed > capacity and worst.view:
        raise TooLarge(
            f"{type(worst.rule).__name__} would need {format_bytes(needed)} of memory, and there "
            f"is {format_bytes(capacity)}. The most goes to {worst.name} {worst.parameter.shape}. "
            f"Lower block_size (now {worst.view.block_size}), or give it another rule in overrides."
        )
