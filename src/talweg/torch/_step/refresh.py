"""A preconditioner's refresh on a stack, of which only some blocks may be due."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from talweg.engine import narrow, phases
from talweg.ops.torch import xp
from talweg.rules.base import Rule, Scalars, State
from talweg.torch._kernels import threads
from talweg.torch._kernels.kernel import Stack
from talweg.torch._kernels.tables import upload

_WORTH_THREADS = 8192  # weights in a stack

Gradients = Callable[[Iterable[int]], Tensor]
"""The stacked gradients of some members of a job, as a rule should see them."""


class Renewal(NamedTuple):
    """New `slots` for the `blocks` at these places of a stack, and on how many a solver failed."""

    blocks: Tensor | slice
    slots: State
    failures: Tensor


def refresh(
    rule: Rule,
    state: State,
    codes: narrow.Codes,
    gradients: Gradients | None,
    c: Scalars,
    stack: Stack,
    dtype: str,
) -> Iterator[Renewal]:
    """Refresh the blocks of a stack that are due, and yield their new slots without writing them.

    Blocks with the same flags are refreshed together, so that the rule may branch on them. Those
    that are due observe the gradient first, which the update then does again for all blocks. A rule
    that observes nothing is given no `gradients`.
    """
    flags = {key: x for key, x in vars(c).items() if _varies(x) and x.dtype == bool}
    numbers = {key: stack.spread(x, dtype) if _varies(x) else x for key, x in vars(c).items()}
    everyone = np.ones(stack.owners[-1] + 1, bool)
    flags = {"refresh": everyone} | flags
    rows = np.stack(list(flags.values()), 1)
    for row in np.unique(rows[flags["refresh"]], axis=0):
        members = (rows == row).all(1)
        places = np.flatnonzero(members[stack.owners])
        blocks = slice(None) if members.all() else upload(places, stack.device)
        alike = Scalars(**_taken(numbers | dict(zip(flags, row.tolist(), strict=True)), blocks))
        stored = _taken(state, blocks)
        some = narrow.decode(xp, codes, stored, dtype)
        if gradients:
            some |= phases.observe(xp, rule, gradients(np.flatnonzero(members)), some, alike)
        new, failed = _on_threads(rule, some, alike, math.prod(stack.shape[1:]))
        yield Renewal(blocks, narrow.encode(xp, codes, stored, new), failed.sum())


def _on_threads(rule: Rule, state: State, c: Scalars, weights: int) -> tuple[State, Tensor]:
    """Run a refresh, on a CPU with the blocks divided among threads.

    That is faster than giving all threads to each decomposition, which hardly gains from them.
    """
    first = next(iter(state.values()))
    blocks, count = len(first), threads.spare() if first.is_cpu else 1
    if count == 1 or blocks <= max(count // 2, 1) or blocks * weights < _WORTH_THREADS:
        return phases.refresh(xp, rule, state, c)
    count = min(count, blocks)
    cuts = [slice(blocks * i // count, blocks * (i + 1) // count) for i in range(count)]
    parts = ((_taken(state, cut), Scalars(**_taken(vars(c), cut))) for cut in cuts)
    results = threads.each([partial(phases.refresh, xp, rule, *part) for part in parts])
    news, failed = zip(*results, strict=True)
    return {key: torch.cat([new[key] for new in news]) for key in news[0]}, torch.cat(failed)


def _taken(table: State, index: Tensor | slice) -> State:
    return {key: x[index] if isinstance(x, Tensor) else x for key, x in table.items()}


def _varies(x: object) -> bool:
    return type(x) is np.ndarray and x.ndim > 0
