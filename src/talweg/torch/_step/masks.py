"""Chooses new masks for an optimiser's parameters, whole or sharded."""

from collections.abc import Sequence

from torch import Tensor

from talweg.engine.plan import Plan
from talweg.ops.torch import xp
from talweg.pruning import masks as pruning
from talweg.torch._distributed.ownership import Ownership, Transfer, balance


def renew_masks(
    plan: Plan,
    step: int,
    params: Sequence[Tensor],
    masks: Sequence[Tensor],
    division: Ownership | None,
) -> None:
    """Overwrite this rank's part of each mask, and zero the weights that it prunes."""
    prune, entries = plan.recipe.prune, dict(plan.pruned())
    assert prune is not None

    def choose(weights: dict[int, Tensor]) -> dict[int, Tensor]:
        layouts = [entries[index].parameter.layout for index in weights]
        chosen = pruning.choose(xp, prune, step, list(weights.values()), layouts)
        return dict(zip(weights, chosen, strict=True))

    if division and division.sharded & entries.keys():
        # Weights that compete with one another have to meet on one rank.
        sizes = {index: entry.parameter.layout.size for index, entry in entries.items()}
        owners = balance(sizes, 1 if prune.scope == "global" else division.team.size, {})
        wholes = division.collect([Transfer(i, owner, params[i]) for i, owner in owners.items()])
        new = choose({i: x for i, x in zip(owners, wholes, strict=True) if x is not None})
        parcels = [Transfer(index, owner, masks[index]) for index, owner in owners.items()]
        division.deliver(parcels, [new.get(index) for index in owners])
    else:
        for index, mask in choose({index: params[index] for index in entries}).items():
            masks[index].copy_(mask)
    for index in entries:
        params[index].masked_fill_(~masks[index], 0)


def count_kept(masks: Sequence[Tensor | None], division: Ownership | None) -> dict[int, Tensor]:
    """How many weights each whole mask keeps."""
    kept = {index: xp.count(mask) for index, mask in enumerate(masks) if mask is not None}
    if not division or not division.sharded & kept.keys():
        return kept
    totals = division.total(*(count.double() * division.weights[i] for i, count in kept.items()))
    return dict(zip(kept, totals.round(), strict=True))
