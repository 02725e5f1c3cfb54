"""The state of a plan: stacked for the step, and by parameter for `optimizer.state`."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from talweg.engine import memory
from talweg.engine.plan import Bucket, Entry, Plan
from talweg.layout import Shape
from talweg.rules.base import State
from talweg.torch._distributed import shards
from talweg.torch._step import tensors

Found = Mapping[str, Any]


class Ledger:
    """Allocates the state, taking values from what is `found` for each entry.

    Tensors that are already laid out as they should be are used as they are, unless `copy` is set.
    An entry in `whole` has its carry unsharded, since one rank updates all of it.
    """

    def __init__(
        self,
        plan: Plan,
        params: Sequence[Tensor],
        found: Sequence[Found],
        *,
        copy: bool,
        whole: Mapping[int, int],
    ) -> None:
        _check_fits(plan, params)
        self._plan, self._params, self._found, self._copy = plan, params, found, copy
        for index, entry in enumerate(plan.entries):
            _check_found(entry, found[index])
        self.counts = np.array([int(each.get("step", 0)) for each in found], np.int64)
        self.tables: list[State] = [{"step": x} for x in torch.from_numpy(self.counts)]
        """For each entry, views of its state."""
        self.slots = [self._bucket(bucket) for bucket in plan.buckets]
        self.masks: list[Any] = [None] * len(params)
        self.carries: list[Any] = [None] * len(params)
        for index, entry in enumerate(plan.entries):
            if entry.pruned:
                self.masks[index] = self._like_param(index, "mask", "bool", True)
            if entry.compensated and index not in plan.elsewhere:
                unsharded = index in whole and shards.is_sharded(params[index])
                self.carries[index] = self._like_param(index, "carry", entry.dtype, 0, unsharded)
        del self._found
        self._shown = [x for table in self.tables for x in table.values()]
        kept = (x for table in self.tables for key, x in table.items() if key != "step")
        self._watched = [shards.local(x, x) for x in kept]
        self._addresses = tensors.addresses(self._watched)

    def is_shown_in(self, state: Mapping[Tensor, Found]) -> bool:
        """Whether `optimizer.state` still holds these very tensors, where they were."""
        now = [x for table in state.values() for x in table.values()]
        same = len(now) == len(self._shown) and all(map(operator.is_, now, self._shown))
        return same and tensors.addresses(self._watched) == self._addresses

    def _bucket(self, bucket: Bucket) -> State:
        dtype = bucket.first.dtype
        if bucket.first.view is None:
            index = bucket.members[0].entry
            return {k: self._like_param(index, k, dtype, x.fill) for k, x in bucket.slots.items()}
        device, slots = self._params[bucket.members[0].entry].device, {}
        for key, slot in bucket.slots.items():
            places = [
                (m.entry, slot_name(self._plan.entries[m.entry], key, m.stack), m.blocks)
                for m in bucket.members
            ]
            olds = [self._old(index, name) for index, name, _ in places]
            stack = torch.empty(slot.shape, dtype=getattr(torch, dtype), device="meta")
            base = None if self._copy or olds[0] is None else getattr(olds[0], "_base", None)
            if base is not None and _fits(base, stack, device) and _are_parts(olds, base, places):
                stack = base
            else:
                stack = torch.full_like(stack, slot.fill, device=device)
                for old, (*_, blocks) in zip(olds, places, strict=True):
                    if old is not None:
                        stack[blocks] = shards.local(old, stack)
            for index, name, blocks in places:
                self.tables[index][name] = stack[blocks]
            slots[key] = stack
        return slots

    def _like_param(
        self, index: int, key: str, dtype: str, fill: float, unsharded: bool = False
    ) -> Tensor:
        param, old = self._params[index], self._old(index, key)
        like = torch.empty(param.shape, device="meta") if unsharded else param
        kind = getattr(torch, dtype)
        wanted = torch.empty_like(shards.local(like, like), dtype=kind, device="meta")
        values = None if old is None else shards.local(old, like)
        reusable = not self._copy and shards.are_alike(old, like)
        if reusable and values is not None and _fits(values, wanted, param.device):
            shown = old.detach()
        else:
            # Not `DTensor.from_local`, which would move an offloaded shard to its mesh's device.
            shown = torch.empty_like(like, dtype=kind, device=param.device)
            part = shards.local(shown, like)
            part.fill_(fill) if values is None else part.copy_(values)
        self.tables[index][key] = shown
        # The step keeps a handle of its own, which no one can point at other memory.
        return shards.local(shown, like).detach()

    def _old(self, index: int, key: str) -> Any:
        old = self._found[index].get(key)
        if old is not None and not tensors.is_allocated(old):
            raise ValueError(
                f"the memory of {self._plan.entries[index].name}'s {key} has been freed"
            )
        return None if old is None or old.is_meta else old


def slot_name(entry: Entry, key: str, stack: int) -> str:
    return key if len(entry.stacks) == 1 else f"{key}_{stack}"


def declared(entry: Entry) -> Iterator[tuple[str, Shape]]:
    """The name and the whole shape of each tensor of an entry's state."""
    yield "step", ()
    for stack, slots in enumerate(entry.slots):
        for key, slot in slots.items():
            yield slot_name(entry, key, stack), slot.shape
    for key, used in (("mask", entry.pruned), ("carry", entry.compensated)):
        if used:
            yield key, entry.parameter.shape


def _check_found(entry: Entry, found: Found) -> None:
    """Slots may come or go, as when momentum is turned on, but not change."""
    shapes = dict(declared(entry)) if found else {}
    if shapes.keys() - found.keys() and found.keys() - shapes.keys():
        raise ValueError(f"{entry.name} has the state {sorted(found)}, and needs {sorted(shapes)}")
    for key in shapes.keys() & found.keys() - {"step"}:
        if (shape := tuple(found[key].shape)) != shapes[key]:
            raise ValueError(f"{entry.name}'s {key} has shape {shape}, and needs {shapes[key]}")


def _check_fits(plan: Plan, params: Sequence[Tensor]) -> None:
    here: dict[torch.device, list[Entry]] = {}
    for index, entry in enumerate(plan.entries):
        if entry.view and index not in plan.elsewhere:
            here.setdefault(params[index].device, []).append(entry)
    for device, entries in here.items():
        total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
        memory.check_fits(entries, total or memory.host_memory())


def _fits(old: Tensor, wanted: Tensor, device: torch.device) -> bool:
    same = (old.shape, old.dtype, old.device) == (wanted.shape, wanted.dtype, device)
    return same and tensors.is_plain(old) and tensors.same_order(old, wanted)


def _are_parts(olds: Sequence[Any], base: Tensor, places: Sequence[tuple[int, str, slice]]) -> bool:
    parts = zip(olds, (base[blocks] for *_, blocks in places), strict=True)
    return all(
        old is not None and old.device == base.device and old.is_set_to(x) for old, x in parts
    )
