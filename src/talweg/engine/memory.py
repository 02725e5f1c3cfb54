"""How much memory a step works in, and the refusal of a preconditioner that cannot fit."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from talweg.engine.buckets import stack_bytes
from talweg.engine.plan import Entry
from talweg.engine.rendering import format_bytes
from talweg.pruning import Prune

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BUCKET_BYTES = {
    False: 2**24,
    True: 2**28,
}  # on a CPU, and on an accelerator, which needs more work
_TEMPORARIES = 3  # the most that a bucket's update or refresh allocates, in units of its size
_RANKING = 4  # the same for choosing a weight's mask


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


def bucket_limit(entries: Sequence[Entry], accelerated: bool) -> int:
    """The most bytes that a bucket should hold.

    It grows with the largest matrix, beside which a larger bucket costs little and batches more.
    """
    largest = max((entry.weight_bytes for entry in entries if entry.view), default=0)
    return max(_BUCKET_BYTES[accelerated], 3 * largest)


def workspace_bytes(
    entries: Sequence[Entry], limit: int, prune: Prune | None = None, pruned: Sequence[Entry] = ()
) -> int:
    """The bytes of temporaries that a step needs for its buckets, or for pruning if more."""
    stacks = [
        (stack_bytes(entry, stack), shape[0])
        for entry in entries
        if entry.batched
        for stack, shape in enumerate(entry.stacks)
    ]
    largest_block = max((size // blocks for size, blocks in stacks), default=0)
    bucket = min(sum(size for size, _ in stacks), max(limit, largest_block))
    pruned = [entry for entry in pruned if entry.pruned]
    ranking = _RANKING * max((entry.weight_bytes for entry in pruned), default=0)
    if prune and prune.scope == "global":  # all the new masks exist at once
        ranking += sum(entry.parameter.layout.size for entry in pruned)
    return max(_TEMPORARIES * bucket, ranking)


def check_fits(entries: Sequence[Entry], capacity: float, workspace: int | None = None) -> None:
    """Raise if the preconditioners among these entries need more than `capacity` bytes."""
    entries = [entry for entry in entries if entry.preconditioned]
    if not entries:
        return
    if workspace is None:
        workspace = workspace_bytes(entries, bucket_limit(entries, accelerated=False))
    worst = max(entries, key=lambda entry: max(spec.nbytes for spec in entry.state.values()))
    needed = sum(entry.state_bytes for entry in entries) + workspace
    if needed > capacity and worst.view:
        raise TooLarge(
            f"{worst.rule.title} would need {format_bytes(needed)} of memory, and there "
            f"is {format_bytes(capacity)}. The most goes to {worst.name} {worst.parameter.shape}. "
            f"Lower block_size (now {worst.view.block_size}), or give it another rule in overrides."
        )
