"""Reads the state that JAX and Keras saved in format 1.

That format is one flat table of arrays, with one count for the whole run. A matrix rule's blocks of
one shape are stacked across parameters, and each such bucket is named after its first parameter.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.engine.parameters import listed
from talweg.engine.plan import Plan
from talweg.engine.state import ArraySpec, Storage
from talweg.layout import View
from talweg.ops import Array

_VERSION = "format version 1"


class Owner(NamedTuple):
    """A parameter, with what it takes to find its arrays in format 1.

    The blocks of parameters of one `kind` were stacked into one array.
    """

    name: str
    rule: str
    view: View | None
    kind: Hashable
    state: Mapping[str, ArraySpec]


class _Part(NamedTuple):
    """Where one array of one parameter lies in an array of format 1. No `blocks` means all."""

    owner: int
    key: str
    blocks: slice | None


def keys(plan: Plan) -> list[str]:
    """The names of the arrays, in the order in which they were saved."""
    return [_VERSION, *Counters._fields, *_locate(_owners(plan))]


def upgrade(plan: Plan, named: Mapping[str, Array]) -> OptimizerState:
    """Each parameter's own arrays, with every count at the run's step. A misfit is a ValueError."""
    return unstack(_owners(plan), named)


def unstack(owners: Sequence[Owner], named: Mapping[str, Array]) -> OptimizerState:
    """The same as `upgrade`, for a caller that has no plan."""
    places = _locate(owners)
    if misfits := list(_misfits(owners, places, named)):
        raise ValueError(
            "the optimiser's state does not fit these parameters and this recipe (each array is "
            "named by parameter, rule, block and slot): " + "; ".join(misfits)
        )
    arrays = [dict.fromkeys(owner.state) for owner in owners]
    for name, parts in places.items():
        for owner, key, blocks in parts:
            arrays[owner][key] = named[name][blocks] if len(parts) > 1 else named[name]
    counters = Counters(*(named[key] for key in Counters._fields))
    counts = np.full(len(owners), int(counters.step), "int32")
    return OptimizerState(counters, counts, arrays, run={})


def _owners(plan: Plan) -> list[Owner]:
    owners = []
    for entry in plan.entries:
        stacked = entry.batched
        kind = (entry.route.plain, entry.dtype, entry.parameter.device) if stacked else entry.name
        wide = replace(entry, storage=Storage())
        owners.append(Owner(entry.name, entry.rule.name, entry.view, kind, wide.state))
    return owners


def _locate(owners: Sequence[Owner]) -> dict[str, list[_Part]]:
    """The parts of each array, by its name: first the slots, then the masks, then the carries."""
    places: dict[str, list[_Part]] = {}
    buckets: dict[Hashable, str] = {}
    for index, owner in enumerate(owners):
        for key, spec in owner.state.items():
            if spec.slot is None:
                continue
            bucket, blocks = f"{owner.name} {owner.rule}", None
            if owner.view:
                count, *block = owner.view.stacks[spec.stack]
                bucket += " " + "x".join(map(str, block))
                bucket = buckets.setdefault((owner.kind, *block), bucket)
                before = places.get(f"{bucket} {spec.slot}")
                start = before[-1].blocks.stop if before and before[-1].blocks else 0
                blocks = slice(start, start + count)
            places.setdefault(f"{bucket} {spec.slot}", []).append(_Part(index, key, blocks))
    for key in ("mask", "carry"):
        holders = ((index, owner) for index, owner in enumerate(owners) if key in owner.state)
        places |= {f"{owner.name} {key}": [_Part(index, key, None)] for index, owner in holders}
    return places


def _misfits(
    owners: Sequence[Owner], places: Mapping[str, list[_Part]], named: Mapping[str, Array]
) -> Iterator[str]:
    expected = dict.fromkeys([_VERSION, *Counters._fields, *places])
    if missing := [repr(name) for name in expected if name not in named]:
        yield f"it lacks {listed(missing)}"
    if extra := [repr(name) for name in named if name not in expected]:
        yield f"it has {listed(extra)}, for which there is no use"
    unlike = []
    for name, parts in places.items():
        if name not in named:
            continue
        last = parts[-1]
        spec = owners[last.owner].state[last.key]
        if last.blocks:
            spec = replace(spec, shape=(last.blocks.stop, *spec.shape[1:]))
        shape, dtype = tuple(named[name].shape), str(named[name].dtype)
        if shape != spec.shape:
            # The parameter that changed may be another than the one that the bucket is named after.
            names = ", ".join(owners[part.owner].name for part in parts)
            sharers = f" (the blocks of {names})" if len(parts) > 1 else ""
            unlike.append(f"{name!r}{sharers} has shape {shape}, not {spec.shape}")
        elif dtype != spec.dtype:
            unlike.append(f"{name!r} is {dtype}, not {spec.dtype}")
    if unlike:
        yield listed(unlike)
