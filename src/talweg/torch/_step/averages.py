"""Moves the weights' averages where no kernel does, and swaps them in for the weights."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from talweg.engine import averages
from talweg.engine.plan import Plan
from talweg.engine.state import AVERAGE
from talweg.ops.torch import xp
from talweg.rules.base import TO_AVERAGE
from talweg.torch._distributed import shards
from talweg.torch._distributed.ownership import Ownership, Transfer
from talweg.torch._step.inputs import StepInputs
from talweg.torch._step.interrupts import Uninterrupted
from talweg.torch._step.state import InPlaceState


def move_the_rest(
    state: InPlaceState, params: Sequence[Tensor], fused: Container[int], step: StepInputs
) -> None:
    """Move the averages of the parameters that are not among the `fused`.

    Those are the ones that had no gradient, and the ones that a single rank updates for all.
    """
    ok = step.verdict.ok
    for index, (param, arrays) in enumerate(zip(params, state.arrays, strict=True)):
        if index not in fused:
            average = arrays[AVERAGE]
            share = step.share if ok is None else ok.to(average) * step.share
            average.lerp_(param.to(average.dtype), share)


@contextmanager
def swapped_in(
    plan: Plan,
    state: InPlaceState,
    parts: Sequence[Tensor],
    params: Sequence[Tensor],
    ownership: Ownership | None,
) -> Iterator[None]:
    """A context in which the parameters hold their averages.

    `parts` has this rank's part of each parameter. A copy of the weights waits on their device.
    """
    with torch.no_grad():
        originals = [part.clone() for part in parts]
    try:
        with torch.no_grad():
            for index, part in enumerate(parts):
                part.copy_(_averaged(plan, state, index, originals[index], ownership))
            torch.autograd.graph.increment_version(params)
        yield
    finally:
        with torch.no_grad(), Uninterrupted():
            for param, original in zip(params, originals, strict=True):
                shards.local(param, param).copy_(original)
            torch.autograd.graph.increment_version(params)


def _averaged(
    plan: Plan, state: InPlaceState, index: int, part: Tensor, ownership: Ownership | None
) -> Tensor:
    entry, arrays = plan.entries[index], dict(state.arrays[index])
    if entry.view and any(spec.slot == TO_AVERAGE for spec in entry.state.values()):
        owner = ownership.owners.get(index) if ownership else None
        here = not ownership or index not in ownership.elsewhere
        offset = averages.offset_of(xp, entry, state.own[index]) if here else None
        if ownership and owner is not None:
            whole, offset = offset, torch.empty_like(part, dtype=getattr(torch, entry.dtype))
            ownership.deliver([Transfer(index, owner, offset)], [whole])
        arrays[TO_AVERAGE] = offset
    return averages.averaged(xp, part, int(state.counts[index]), arrays)
