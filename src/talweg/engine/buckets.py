"""Batches blocks of one shape across parameters, in buckets of bounded size.

A bucket is how an executor runs, not how state is kept or saved. Working through one at a time
holds a step's temporaries to a few times the bucket's size, whatever the depth of the model.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from talweg.engine.plan import Entry
from talweg.layout import Shape


class Member(NamedTuple):
    """One stack of one entry, and the range of a bucket's blocks that it fills."""

    entry: int
    stack: int
    blocks: slice


@dataclass
class Bucket:
    """Stacks with one shape of block. `nbytes` counts their weights and their slots."""

    shape: Shape
    members: list[Member] = field(default_factory=list)
    nbytes: int = 0


def make_buckets(
    entries: Sequence[Entry], indices: Iterable[int], kind: Callable[[int], Hashable], limit: int
) -> list[Bucket]:
    """Buckets for these entries, which have views. Only entries of one `kind` share a bucket.

    A bucket exceeds `limit` bytes only if it has a single member.
    """
    buckets: list[Bucket] = []
    filling: dict[Hashable, Bucket] = {}
    for index in indices:
        for stack, shape in enumerate(entries[index].stacks):
            key, size = (kind(index), shape[1:]), stack_bytes(entries[index], stack)
            if key not in filling or filling[key].nbytes + size > limit:
                filling[key] = Bucket((0, *shape[1:]))
                buckets.append(filling[key])
            bucket = filling[key]
            start, stop = bucket.shape[0], bucket.shape[0] + shape[0]
            bucket.members.append(Member(index, stack, slice(start, stop)))
            bucket.shape, bucket.nbytes = (stop, *shape[1:]), bucket.nbytes + size
    return buckets


def stack_bytes(entry: Entry, stack: int) -> int:
    """The bytes of a stack's weights and slots in the working type, which its temporaries have."""
    shapes = entry.stacks[stack], *(slot.shape for slot in entry.slots[stack].values())
    return (8 if entry.dtype == "float64" else 4) * sum(map(math.prod, shapes))
