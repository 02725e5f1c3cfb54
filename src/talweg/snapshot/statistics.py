"""Moves the slots that do not have a value for each weight, such as Shampoo's statistics.

They belong to the blocks of a view. A matrix rule's view is the same in every framework, so its
statistics move block by block. Adafactor's follows the framework's axes, so its rows and columns
go by way of the second moment that they stand for.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from talweg.layout import Shape
from talweg.ops import host
from talweg.snapshot.records import Record

Read: TypeAlias = Callable[[Record, str], np.ndarray]

FACTORS = {"rows": -1, "columns": -2}
"""Adafactor's slots, and the axis over which each is a mean."""


class Source(NamedTuple):
    """The `span` of a snapshot's parameter that answers to the importing one's `own` span."""

    record: Record
    span: range
    own: range


class Block(NamedTuple):
    record: Record
    stack: int
    position: int


def are_alike(sources: Sequence[Source], target: Record) -> bool:
    """Whether the snapshot has the target's very statistics, which then need only be copied."""
    source, span, _ = sources[0]
    if sources[1:] or len(span) != source.layout.size or source.statistics != target.statistics:
        return False
    are_numbers = source.view is target.view is None and {*target.statistics.values()} <= {(), (1,)}
    return not target.statistics or are_numbers or _arrangement(source) == _arrangement(target)


def find_blocks(sources: Sequence[Source], target: Record) -> list[list[Block]] | None:
    """For each of the target's stacks, its blocks in the snapshot. None if any is not there."""
    if not all(map(has_canonical_view, (target, *(x.record for x in sources)))):
        return None
    offered: dict[tuple[int, Shape], Block] = {}
    for record, span, own in sources:
        for stack, position, origin, shape in _blocks(record):
            if origin in span and origin + (shape[0] - 1) * record.dims[2] in span:
                offered[origin - span.start + own.start, shape] = Block(record, stack, position)
    found: dict[int, list[Block]] = {}
    for stack, _, origin, shape in _blocks(target):
        if (origin, shape) not in offered:
            return None
        found.setdefault(stack, []).append(offered[origin, shape])
    return list(found.values())


def gather(blocks: Sequence[Block], slot: str, read: Read) -> np.ndarray:
    """One slot of these blocks, as a stack."""
    rows: dict[int, np.ndarray] = {}
    for name, stack in {(x.record.name, x.stack): None for x in blocks}:
        members = {i: x for i, x in enumerate(blocks) if (x.record.name, x.stack) == (name, stack)}
        record = next(iter(members.values())).record
        found = read(record, record.key_of(slot, stack))[[x.position for x in members.values()]]
        rows |= zip(members, found, strict=True)
    return np.stack([rows[i] for i in range(len(blocks))])


def is_factored(record: Record) -> bool:
    """Whether it has Adafactor's rows and columns, whose view has an axis for all the others."""
    return bool(record.view and len(record.view.dims) == 4 and {*record.statistics} == {*FACTORS})


def second_moment(record: Record, read: Read) -> np.ndarray:
    """V = R·C/mean(R), flat and in canonical order. It is float64, where R·C cannot underflow."""
    assert record.view is not None
    rows, columns = (read(record, slot).astype("float64") for slot in FACTORS)
    mean = rows.mean(-2, keepdims=True)
    v = rows / np.where(mean > 0, mean, 1.0) * columns
    return record.to_canonical(record.view.restore(host, v)).reshape(-1)


def factor(record: Record, slot: str, v: np.ndarray) -> np.ndarray:
    """The rows or the columns of a second moment that has the record's own shape."""
    assert record.view is not None
    return record.view.arrange(host, v).mean(FACTORS[slot], keepdims=True)


def factored_sizes(record: Record) -> set[int]:
    return set(record.view.dims[-2:]) if record.view and is_factored(record) else set()


def _arrangement(record: Record) -> object:
    """Equal for two parameters whose rules see the same elements in the same places."""
    view, shape = record.view, record.layout.shape
    own = view.order if view else range(len(shape))
    order = [record.order.index(axis) for axis in own]
    if order == sorted(order):
        return view.stacks if view else shape, view and view.dims
    return view and view.stacks, record.canonical_shape, order


def has_canonical_view(record: Record) -> bool:
    """Whether its rule sees it as matrices of (outputs, inputs), as the matrix rules do."""
    view = record.view
    return view is not None and (view.order, view.dims) == (record.order, record.dims)


def _blocks(record: Record) -> list[tuple[int, int, int, Shape]]:
    """Each block's stack, its position there, the index of its first element, and its shape."""
    view = record.view
    assert view is not None
    return [
        (stack, position, origin, shape[1:])
        for stack, shape in enumerate(view.stacks)
        for position, origin in enumerate(view.origins(stack).tolist())
    ]
