"""State whose slots with a value for each weight are in their parameter's shape, not in blocks.

Such a slot is one array under the slot's own name, however many stacks the parameter has. That is
how JAX keeps them, so that whatever shards a parameter can shard its state.
"""

from collections.abc import Mapping
from dataclasses import replace

from talweg.engine.narrow import is_scales, scales_of
from talweg.engine.state import ArraySpec
from talweg.layout import View
from talweg.ops import Ops
from talweg.ops.strips import scales_shape
from talweg.rules.base import State

Specs = Mapping[str, ArraySpec]


def merge_specs(specs: Specs, view: View | None) -> dict[str, ArraySpec]:
    """The specs of one parameter's merged arrays."""
    if view is None:
        return dict(specs)
    merged = {key: x for key, x in specs.items() if x.axes != "blocks" and not is_scales(key)}
    for slot, keys in block_keys(specs).items():
        merged[slot] = replace(specs[keys[0]], shape=view.shape, axes="param")
        for key in scales_of(keys[0], specs):
            shape = scales_shape(view.shape, by_row=False)
            merged[str(specs[key].slot)] = replace(specs[key], shape=shape)
    return merged


def merge(xp: Ops, specs: Specs, view: View | None, arrays: State) -> State:
    """Some or all of a parameter's arrays, merged. Narrow ones must be decoded first."""
    merged = {key: x for key, x in arrays.items() if specs[key].axes != "blocks"}
    for slot, keys in block_keys(specs).items():
        if view and keys[0] in arrays:
            merged[slot] = view.merge(xp, [arrays[key] for key in keys])
    return merged


def split(xp: Ops, specs: Specs, view: View, merged: State) -> State:
    """The inverse of `merge`."""
    arrays = dict(merged)
    for slot, keys in block_keys(specs).items():
        arrays |= zip(keys, view.split(xp, arrays.pop(slot)), strict=True)
    return arrays


def block_keys(specs: Specs) -> dict[str, list[str]]:
    """For each slot that is cut into blocks, its key in each stack."""
    keys: dict[str, list[str]] = {}
    for key, spec in specs.items():
        if spec.slot and spec.axes == "blocks":
            keys.setdefault(spec.slot, []).append(key)
    return keys
