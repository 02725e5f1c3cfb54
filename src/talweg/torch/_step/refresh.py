"""A preconditioner's refresh on a stack, of which only some blocks may be due."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from talweg.engine import phases
from talweg.ops.torch import xp
from talweg.rules.base import Preconditioner, Scalars, State
from talweg.torch._kernels import threads
from talweg.torch._kernels.kernel import Stack
from talweg.torch._kernels.tables import upload

_WORTH_THREADS = 8192  # weights in a stack

Gradients = Callable[[Iterable[int]], Tensor]
"""The stacked gradients of some members of a job, as a rule should see them."""


def is_uniform(c: Scalars) -> bool:
    """Whether all members have the same flags, and so are refreshed at once or not at all."""
    return not _flags(c)


def refresh(
    rule: Preconditioner, state: State, gradients: Gradients, c: Scalars, stack: Stack, dtype: str
) -> tuple[State, Tensor]:
    """The refreshed slots of the whole stack, and the number of blocks on which a solver failed.

    If `c` is uniform, the observed slots come with them. Otherwise only the blocks that are due
    are observed here, and the update has yet to observe them all.
    """
    flags, weights = _flags(c), math.prod(stack.shape[1:])
    c = Scalars(**{k: stack.spread(x, dtype) if _varies(x) else x for k, x in vars(c).items()})

    def observe(members: Iterable[int], state: State, c: Scalars) -> State:
        if type(rule).observe is Preconditioner.observe:
            return {}
        return phases.observe(xp, rule, gradients(members), state, c)

    if not flags:
        observed = observe(range(stack.owners[-1] + 1), state, c)
        new, failed = _on_threads(rule, state | observed, c, weights)
        return observed | new, failed.sum()
    # Blocks with the same flags are refreshed together, so that the rule may branch on them.
    rows, failures = np.stack(list(flags.values()), 1), []
    new = {key: state[key].clone() for key in rule.refreshed}
    for row in np.unique(rows[flags["refresh"]] if "refresh" in flags else rows, axis=0):
        members = (rows == row).all(1)
        index = upload(np.flatnonzero(members[stack.owners]), stack.device)
        alike = vars(c) | dict(zip(flags, row.tolist(), strict=True))
        some, numbers = _taken(state, index), Scalars(**_taken(alike, index))
        some |= observe(np.flatnonzero(members).tolist(), some, numbers)
        part, failed = _on_threads(rule, some, numbers, weights)
        for key in rule.refreshed:
            new[key][index] = xp.astype(part[key], dtype)
        failures.append(failed.sum())
    return new, torch.stack(failures).sum()


def _on_threads(
    rule: Preconditioner, state: State, c: Scalars, weights: int
) -> tuple[State, Tensor]:
    """On a CPU, a decomposition hardly gains from threads, so each takes some of the blocks."""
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


def _flags(c: Scalars) -> dict[str, np.ndarray]:
    return {key: x for key, x in vars(c).items() if _varies(x) and x.dtype == bool}


def _varies(x: object) -> bool:
    return type(x) is np.ndarray and x.ndim > 0
