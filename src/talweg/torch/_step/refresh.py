"""A preconditioner's refresh on a stack, of which only some blocks may be due."""

import math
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


def spread(c: Scalars, stack: Stack, dtype: str) -> Scalars:
    """The scalars, with a tensor over the stack for each one that differs among the members."""
    found = vars(c).items()
    return Scalars(**{k: stack.spread(x, dtype) if _varies(x) else x for k, x in found})


def refresh(
    rule: Preconditioner, state: State, c: Scalars, stack: Stack, dtype: str
) -> tuple[State, Tensor]:
    """The refreshed slots of the whole stack, and the number of blocks on which a solver failed."""
    flags = {key: x for key, x in vars(c).items() if _varies(x) and x.dtype == bool}
    c = spread(c, stack, dtype)
    if not flags:
        new, failed = _on_threads(rule, state, c, math.prod(stack.shape[1:]))
        return new, failed.sum()
    # Blocks with the same flags are refreshed together, so that the rule may branch on them.
    rows, failures = np.stack(list(flags.values()), 1)[stack.owners], []
    new = {key: state[key].clone() for key in rule.refreshed}
    for row in sorted(set(map(tuple, rows.tolist()))):
        alike = vars(c) | dict(zip(flags, row, strict=True))
        if alike["refresh"]:
            index = upload(np.flatnonzero((rows == row).all(1)), stack.device)
            some, numbers = _taken(state, index), Scalars(**_taken(alike, index))
            part, failed = _on_threads(rule, some, numbers, math.prod(stack.shape[1:]))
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


def _varies(x: object) -> bool:
    return type(x) is np.ndarray and x.ndim > 0
