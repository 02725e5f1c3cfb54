"""How the pure executor applies a rule that has a view: to buckets of blocks, a chunk at a time.

A chunk is a run of whole parameters that are cut into blocks, updated and joined again together.
Its size bounds the temporaries of a step.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from talweg.engine import phases
from talweg.engine.plan import Entry
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, State

Refresh = Callable[[State], tuple[State, Array]]
"""Takes and returns arrays whose first axis runs over the blocks of a bucket."""

Share = Callable[[Refresh], Refresh]
"""Divides a refresh among devices."""

# The weights in a chunk. An accelerator needs larger batches to be kept busy.
_ON_CPU, _ON_ACCELERATOR = 2**21, 2**26
# Each chunk is compiled anew, so the chunks of a large model grow rather than multiply.
_CHUNKS_OF_A_LARGE_MODEL = 16


class Refreshes(NamedTuple):
    """Whether any block was refreshed, and on how many a solver failed."""

    happened: Array
    failures: Array

    def plus(self, other: "Refreshes") -> "Refreshes":
        return Refreshes(self.happened | other.happened, self.failures + other.failures)

    @classmethod
    def none(cls, xp: Ops) -> "Refreshes":
        return cls(xp.full((), False, "bool"), xp.full((), 0, "int32"))


def make_chunks(
    entries: Sequence[Entry], indices: Sequence[int], accelerated: bool
) -> list[list[int]]:
    """Divide these entries into chunks, keeping those with blocks of one shape together."""
    sizes = {i: entries[i].parameter.layout.size for i in indices}
    least = _ON_ACCELERATOR if accelerated else _ON_CPU
    limit = max(least, sum(sizes.values()) // _CHUNKS_OF_A_LARGE_MODEL)
    chunks: list[list[int]] = []
    room = 0
    for i in sorted(indices, key=lambda i: [shape[1:] for shape in entries[i].stacks]):
        if sizes[i] > room:
            chunks.append([])
            room = limit
        chunks[-1].append(i)
        room -= sizes[i]
    return chunks


def update_bucket(
    xp: Ops,
    rule: Rule,
    grad: Array,
    param: Array,
    state: State,
    c: Scalars,
    ok: Array,
    share: Share,
) -> tuple[Array, State, Refreshes]:
    """The delta and the next slots of a bucket's blocks. Nothing is refreshed unless `ok`."""
    state, refreshes = state | phases.observe(xp, rule, grad, state, c), Refreshes.none(xp)
    if rule.refreshed:
        for flags, due in _cases(xp, c):
            renewed, more = _refresh(xp, rule, state, Scalars(**vars(c) | flags), due & ok, share)
            state, refreshes = state | renewed, refreshes.plus(more)
    delta, changed = rule.update(xp.on_stacks, grad, param, state, c)
    return delta, state | changed, refreshes


def varies(scalar: Array) -> bool:
    """Whether one of a rule's scalars has a value for each parameter or block."""
    return len(getattr(scalar, "shape", ())) > 0


def _cases(xp: Ops, c: Scalars) -> Iterator[tuple[dict[str, bool], Array]]:
    """Yield each combination of a rule's flags, with the blocks that are due and have it.

    A rule branches on its flags in a refresh, and the blocks of one bucket may need different
    branches.
    """
    arrays = {name: x for name, x in vars(c).items() if name != "refresh" and hasattr(x, "dtype")}
    flags = {name: x for name, x in arrays.items() if xp.dtype(x) == "bool"}
    for values in itertools.product((True, False), repeat=len(flags)):
        case, due = dict(zip(flags, values, strict=True)), c.refresh
        for name, flag in flags.items():
            due = due & (flag if case[name] else ~flag)
        yield case | {"refresh": True}, due


def _refresh(
    xp: Ops, rule: Rule, state: State, c: Scalars, due: Array, share: Share
) -> tuple[State, Refreshes]:
    """Refresh the blocks that are `due`. The other blocks' slots come back as they were."""
    old = {key: state[key] for key in rule.refreshed}
    # Scalars that differ by block travel with the slots, so that both are divided alike.
    by_block = {f"scalar {name}": x for name, x in vars(c).items() if varies(x)}

    def refresh(blocks: State) -> tuple[State, Array]:
        own = Scalars(**{name: blocks.get(f"scalar {name}", x) for name, x in vars(c).items()})
        return phases.refresh(xp, rule, {key: blocks[key] for key in state}, own)

    def renew() -> tuple[State, Array]:
        new, failed = share(functools.partial(xp.by_block, refresh))(state | by_block)
        new = {key: xp.where(due, new[key], old[key]) if varies(due) else new[key] for key in old}
        return new, xp.astype(xp.sum(xp.astype(failed & due, "int32")), "int32")

    wanted = ~xp.all(~due)
    new, failures = xp.cond(wanted, renew, lambda: (old, xp.full((), 0, "int32")))
    return new, Refreshes(wanted, failures)
