"""Moves a run's state between a torch optimiser and a `talweg.Snapshot`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from talweg._config import WrongType
from talweg.snapshot import ImportReport, Snapshot
from talweg.snapshot.renaming import Names
from talweg.snapshot.transfer import check_snapshot
from talweg.torch._optimizer import Optimizer
from talweg.torch._snapshots import native, own


@torch.no_grad()
def export_state(
    optimizer: torch.optim.Optimizer,
    model: nn.Module | None = None,
    *,
    layouts: Mapping[str, str] | None = None,
    step: int | None = None,
) -> Snapshot:
    """Take a snapshot of the optimiser's state, for another framework or optimiser to go on from.

    In a distributed run every rank must call this, and each gets the whole snapshot.

    Args:
        optimizer: talweg's, or `torch.optim`'s Adam, AdamW or SGD.
        model: Gives the parameters their names and axes, if the optimiser was not built from it.
        layouts: For torch's own optimisers: the meaning of each axis, by name pattern, where the
            model does not show it.
        step: For torch's SGD, which does not count its steps: how many it has taken.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> tw.torch.export_state(optimizer, model)
        <Snapshot of 2 parameters at step 1, from torch: adamw>
    """
    found = _unwrapped(optimizer, model, layouts=layouts, step=step)
    if isinstance(found, Optimizer):
        return own.export(found, model)
    return native.export(found, model, layouts, step)


@torch.no_grad()
def import_state(
    optimizer: torch.optim.Optimizer,
    snapshot: Snapshot,
    model: nn.Module | None = None,
    *,
    names: Names = None,
    strict: bool = True,
    layouts: Mapping[str, str] | None = None,
) -> ImportReport:
    """Have the optimiser go on from a snapshot. Load the model's weights first.

    The optimiser keeps its own recipe, groups and rates. A snapshot that does not fit is a
    ValueError, and changes nothing. In a distributed run every rank must call this.

    Args:
        optimizer: talweg's, or `torch.optim`'s Adam, AdamW or SGD.
        snapshot: From any framework's `export_state`, or from `Snapshot.load`.
        model: Gives the parameters their names and axes, if the optimiser was not built from it.
        names: Maps the snapshot's names to the optimiser's, where they differ by more than a
            framework's habits. A mapping may rename whole modules, and a function may give None
            for a name that stays.
        strict: If False, a parameter whose rule has changed or that the snapshot lacks starts
            afresh, and the result says which did.
        layouts: For torch's own optimisers: the meaning of each axis, by name pattern, where the
            model does not show it.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> snapshot = tw.torch.export_state(tw.torch.Optimizer(model, tw.AdamW()))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> tw.torch.import_state(optimizer, snapshot, model).kept
        ('weight', 'bias')
    """
    check_snapshot(snapshot)
    found = _unwrapped(optimizer, model, layouts=layouts)
    if isinstance(found, Optimizer):
        return own.take(found, snapshot, model, names, strict)
    return native.take(found, snapshot, model, layouts, names, strict)


def _unwrapped(optimizer: Any, model: object, **for_native: object) -> torch.optim.Optimizer:
    """The optimiser inside Accelerate's or Lightning's wrapper, with the arguments checked."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise WrongType(f"expected a torch optimiser, got a {type(optimizer).__name__}")
    if model is not None and not isinstance(model, nn.Module):
        raise WrongType(f"model must be an nn.Module, got a {type(model).__name__}")
    for key, value in for_native.items():
        if value is not None and isinstance(optimizer, Optimizer):
            raise TypeError(f"{key}= is for torch's own optimisers; talweg's knows that already")
    return optimizer
