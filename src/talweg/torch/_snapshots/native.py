"""Snapshots of `torch.optim`'s own optimisers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from talweg._config import Count, convert
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints, Parameter
from talweg.snapshot import ImportReport, Snapshot, native
from talweg.snapshot.contents import Contents, capture
from talweg.snapshot.native import Native
from talweg.snapshot.renaming import Names
from talweg.snapshot.transfer import Transfer
from talweg.torch import _parameters
from talweg.torch._distributed import shards


class _Member(NamedTuple):
    """One parameter that the optimiser trains."""

    param: Tensor
    parameter: Parameter
    group: Mapping[str, Any]
    kind: Native


def export(
    optimizer: torch.optim.Optimizer,
    model: nn.Module | None,
    layouts: Mapping[str, str] | None,
    step: int | None,
) -> Snapshot:
    hints, step = Hints.of(layouts, None), convert(step, Count | None, "step")
    everyone = _members(optimizer, model, hints)
    members = [x for x in everyone if x.param.requires_grad or optimizer.state.get(x.param)]
    tables = [optimizer.state.get(member.param, {}) for member in members]
    if step is None and not all(member.kind.counts for member in members):
        native.warn_of_unknown_step()
    counts = [_updates(x.kind, table, step) for x, table in zip(members, tables, strict=True)]
    if step is None:
        step = max((int(table.get("step", 0)) for table in tables), default=0)
    records = [
        member.kind.record(member.parameter, count=count, rate=float(member.group["lr"]))
        for member, count in zip(members, counts, strict=True)
    ]

    def array(index: int, key: str) -> np.ndarray:
        param, x = members[index].param, tables[index].get(members[index].kind.slots[key])
        dtype = torch.promote_types(param.dtype, torch.float32)
        x = torch.zeros(param.shape, device="cpu") if x is None else shards.whole(x).to_dense()
        return x.to("cpu", dtype).numpy(force=True)

    counters = Counters(step=step, lr=float(optimizer.param_groups[0]["lr"]))
    return capture(Contents("torch", None, counters, {}, records), hints, array)


def take(
    optimizer: torch.optim.Optimizer,
    snapshot: Snapshot,
    model: nn.Module | None,
    layouts: Mapping[str, str] | None,
    names: Names,
    strict: bool,
) -> ImportReport:
    members = _members(optimizer, model, hints := Hints.of(layouts, None))
    targets = [x.kind.record(x.parameter, rate=float(x.group["lr"])) for x in members]
    frozen = {index for index, member in enumerate(members) if not member.param.requires_grad}
    transfer = Transfer(
        snapshot, "torch", targets, hints, frozen=frozen, names=names, strict=strict
    )
    for index, (param, _, group, kind) in enumerate(members):
        optimizer.state.pop(param, None)  # torch makes it anew at a parameter's first update
        if not transfer.counts[index] or not transfer.keys(index):
            continue
        table = {}
        for key, x in transfer.arrays(index):
            table[kind.slots[key]] = new = torch.empty_like(param)
            shards.local(new, new).copy_(shards.local(torch.from_numpy(x), new))
        if kind.counts:
            device = param.device if group.get("fused") or group.get("capturable") else "cpu"
            table["step"] = torch.tensor(transfer.counts[index], dtype=torch.float32, device=device)
        optimizer.state[param] = table
    return transfer.report


def _members(
    optimizer: torch.optim.Optimizer, model: nn.Module | None, hints: Hints
) -> list[_Member]:
    groups = optimizer.param_groups
    kinds = [native.of_torch(optimizer, group) for group in groups]
    given = [
        (group["param_names"][at], x) if "param_names" in group else x
        for group in groups
        for at, x in enumerate(group["params"])
    ]
    known = dict(zip(*_parameters.survey(given, hints if model is None else None), strict=True))
    if model is not None:
        of_model = dict(zip(*_parameters.survey(model, hints), strict=True))
        if known.keys().isdisjoint(of_model):
            raise ValueError("the model has none of the optimiser's parameters")
        known |= of_model
    members = [
        _Member(x, known[x], group, kind)
        for group, kind in zip(groups, kinds, strict=True)
        for x in group["params"]
        if x.is_floating_point() or x.is_complex()
    ]
    for param, parameter, *_ in members:
        if param.is_complex() or param.is_meta or _parameters.is_flattened(param):
            raise ValueError(
                f"a snapshot needs real floating-point parameters in their own shapes, and "
                f"{parameter.name} is complex, on the meta device or a flattened shard"
            )
    return members


def _updates(kind: Native, table: Mapping[str, Any], step: int | None) -> int:
    """How many updates a parameter has had.

    SGD keeps no count. If `step` does not tell it, a momentum that has begun counts as one update,
    so that it does not begin again.
    """
    if kind.counts:
        return int(table.get("step", 0))
    if any(table.get(name) is None for name in kind.slots.values()):
        return 0
    return step or (1 if kind.slots else 0)
