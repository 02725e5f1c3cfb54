"""The state that the schema lists, as tensors that a step updates in place."""

import re
from collections.abc import Container, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from talweg.engine.buckets import Bucket
from talweg.engine.narrow import has_8_bits, is_scales, scales_of
from talweg.engine.plan import Entry
from talweg.engine.state import AVERAGE, OWN_ARRAYS
from talweg.engine.validation import check_entry, misfit, scale_differences
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch._distributed import shards
from talweg.torch._step import narrow, tensors

ParameterState: TypeAlias = dict[str, Any]
"""A parameter's state by key: its count as "step", the schema's arrays, and others' own keys."""


class InPlaceState:
    """Completes each entry's table of state, and lays its tensors out for the kernels.

    A tensor that already has the right layout stays, unless its id is among the `borrowed`. The
    others are replaced by copies one at a time, so the state is never held twice, and an error in
    between loses nothing. `elsewhere` has the entries that another rank updates. `whole` has those
    that a single rank updates, whose carry is therefore not sharded.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        params: Sequence[Tensor],
        tables: Sequence[ParameterState],
        buckets: Sequence[Bucket],
        *,
        elsewhere: Container[int],
        whole: Container[int],
        borrowed: Container[int],
    ) -> None:
        self._entries, self._params, self._borrowed = entries, params, borrowed
        for entry, table in zip(entries, tables, strict=True):
            check_table(entry, table)
        self._with_copies = [
            i for i, entry in enumerate(entries) if any(x.is_copy for x in entry.state.values())
        ]
        self.counts = np.array([int(table.get("step", 0)) for table in tables], np.int64)
        self.own: list[State] = [{} for _ in entries]
        """The tensors of each table that are the step's."""
        self._tables = tables
        for index in range(len(entries)):
            # Each has a storage of its own, or a pickle would hold all the counts once for each.
            self._show(index, "step", torch.from_numpy(self.counts[index : index + 1].reshape(())))
        for index, entry in enumerate(entries):
            for key in entry.state:
                if key == "carry" or index not in elsewhere:
                    self._recode(index, key, unsharded=index in whole)
        self.stacks = {id(bucket): self._bucket(bucket) for bucket in buckets}
        """The slots of each bucket, by its id."""
        self.arrays: list[State] = [{} for _ in entries]
        """This rank's part of each array that is laid out like its parameter."""
        for index, entry in enumerate(entries):
            for key, spec in entry.state.items():
                if key in ("mask", AVERAGE) or not (
                    index in elsewhere or (entry.view and spec.slot)
                ):
                    like = self._like(index, key, unsharded=key == "carry" and index in whole)
                    self.arrays[index][key] = self._lay_out(index, key, like)
            ours = {*entry.state, *OWN_ARRAYS, *filter(is_scales, tables[index])}
            for key in ours - self.own[index].keys():
                tables[index].pop(key, None)
        del self._tables, self._borrowed
        self._watched = [shards.local(x, x) for own in self.own for x in own.values()]
        self._addresses = tensors.addresses(self._watched)
        arrays = (x for x in self._watched if x.ndim and tensors.is_plain(x))
        self._storages = list({id(x): x for x in map(Tensor.untyped_storage, arrays)}.values())
        self._sizes = list(map(torch.UntypedStorage.nbytes, self._storages))

    def copy_parameters(self) -> None:
        """Until a parameter's first update, fill the slots that start as a copy of it.

        Every rank must call this, since all of them gather a matrix for its owner.
        """
        for index in (i for i in self._with_copies if not self.counts[i]):
            entry, param = self._entries[index], self._params[index]
            for key, spec in entry.state.items():
                if spec.is_copy:
                    in_blocks = spec.axes == "blocks"
                    source = shards.whole(param) if in_blocks else shards.local(param, param)
                    if (x := self.own[index].get(key)) is not None:
                        shards.local(x, x).copy_(spec.initial(xp, source, entry.view))

    def has_moved(self) -> bool:
        """Whether a tensor has shrunk, or been pointed at other memory as `.data =` does."""
        sizes = list(map(torch.UntypedStorage.nbytes, self._storages))
        return sizes != self._sizes or tensors.addresses(self._watched) != self._addresses

    def is_shown_in(self, tables: Sequence[Mapping[str, Any]]) -> bool:
        pairs = zip(self.own, tables, strict=True)
        return all(table.get(key) is x for own, table in pairs for key, x in own.items())

    def _show(self, index: int, key: str, x: Tensor) -> None:
        table = self._tables[index]
        table[key] = x
        # Keras' tables keep their own tensor and point it at the memory of `x`, so read it back.
        self.own[index][key] = table[key]

    def _bucket(self, bucket: Bucket) -> State:
        first, stacks = bucket.members[0], {}
        device, entry = self._params[first.entry].device, self._entries[first.entry]
        for name, first_key in entry.slots_of(first.stack).items():
            places = [
                (m.entry, self._entries[m.entry].slots_of(m.stack)[name], m.blocks)
                for m in bucket.members
            ]
            spec, olds = entry.state[first_key], [self._old(i, key) for i, key, _ in places]
            shape, dtype = (bucket.shape[0], *spec.shape[1:]), getattr(torch, spec.dtype)
            stack = self._stack_of(olds, [blocks for *_, blocks in places])
            if stack is None or not _fits(
                stack, torch.empty(shape, dtype=dtype, device="meta"), device
            ):
                stack = torch.empty(shape, dtype=dtype, device=device)
                for old, (index, key, blocks) in zip(olds, places, strict=True):
                    self._fill(stack[blocks], index, key, old if old is None else shards.whole(old))
            for index, key, blocks in places:
                self._show(index, key, stack[blocks])
            stacks[name] = stack
        return stacks

    def _stack_of(self, olds: Sequence[Any], blocks: Sequence[slice]) -> Tensor | None:
        """The stack of which these tensors already are the parts, if there is one."""
        if any(x is None or id(x) in self._borrowed or not tensors.is_plain(x) for x in olds):
            return None
        base = olds[0].detach() if len(olds) == 1 else getattr(olds[0], "_base", None)
        if base is None or not base.ndim or any(x.device != base.device for x in olds):
            return None
        pairs = zip(olds, blocks, strict=True)
        return base if all(tensors.same_memory(x, base[part]) for x, part in pairs) else None

    def _recode(self, index: int, key: str, unsharded: bool) -> None:
        """Encode an array anew if it came in another width, or with strips for another layout."""
        entry, table = self._entries[index], self._tables[index]
        if is_scales(key) or key == "mask":
            return
        if self._old(index, key) is None:
            for stale in scales_of(key, table):
                table.pop(stale)
        elif entry.state[key].code or has_8_bits(table[key]):
            like = self._like(index, key, unsharded)
            narrow.recode(entry, table, key, like, self._params[index])

    def _like(self, index: int, key: str, unsharded: bool) -> Tensor:
        """A tensor with the shape, the order of axes and the sharding that an array should have."""
        entry, param = self._entries[index], self._params[index]
        spec = entry.state[key]
        if is_scales(key):
            shape = narrow.local_scales_shape(entry, shards.local(param, param))
            return torch.empty(shape, device="meta")
        by_row = spec.slot and spec.code and entry.storage.by_row and not shards.is_sharded(param)
        if spec.axes != "param" or by_row or (unsharded and shards.is_sharded(param)):
            return torch.empty(spec.shape, device="meta")
        return param

    def _lay_out(self, index: int, key: str, like: Tensor) -> Tensor:
        param, old = self._params[index], self._old(index, key)
        dtype = getattr(torch, self._entries[index].state[key].dtype)
        wanted = torch.empty_like(shards.local(like, like), dtype=dtype, device="meta")
        values = None if old is None else shards.local(old, like)
        reusable = id(old) not in self._borrowed and shards.are_alike(old, like)
        if reusable and values is not None and _fits(values, wanted, param.device):
            shown = old
        else:
            # Not `DTensor.from_local`, which would move an offloaded shard to its mesh's device.
            shown = torch.empty_like(like, dtype=dtype, device=param.device)
            self._fill(shards.local(shown, like), index, key, values)
        self._show(index, key, shown)
        # The step keeps a handle of its own, which no one can point at other memory.
        return shards.local(shown, like).detach()

    def _fill(self, new: Tensor, index: int, key: str, old: Tensor | None) -> None:
        if old is not None:
            new.copy_(old)
        elif (
            (spec := self._entries[index].state[key]).is_copy
            and spec.axes == "param"
            and self.counts[index]
        ):
            new.copy_(
                shards.local(param := self._params[index], param)
            )  # it was deleted in mid-run
        else:
            new.fill_(0 if spec.is_copy else float(spec.fill))

    def _old(self, index: int, key: str) -> Any:
        old = self._tables[index].get(key)
        if old is not None and not tensors.is_allocated(old):
            raise ValueError(f"the memory of {self._entries[index].name}'s {key} has been freed")
        return None if old is None or old.is_meta else old


def slots_in(entry: Entry, table: Mapping[str, Any]) -> dict[str, Any]:
    """What a table holds under the names of the entry's slots, with or without a stack's number."""
    names = {spec.slot for spec in entry.state.values() if not is_scales(spec.slot)}
    return {key: x for key, x in table.items() if re.sub(r"_\d+$", "", str(key)) in names}


def check_table(entry: Entry, table: Mapping[str, Any]) -> None:
    """Raise unless a parameter's state fits its entry.

    Arrays may be missing or left over, as when momentum is turned on or off, but not both at once,
    and those that stay must keep their shapes.
    """
    needed = {key for key in entry.state if not is_scales(key)}
    found = slots_in(entry, table).keys() | (needed & table.keys())
    if found - needed and needed - found:
        raise ValueError(f"{entry.name} has the state {sorted(found)}, and needs {sorted(needed)}")
    # The scales of sharded codes are this rank's own, so only the codes' shape is for the whole.
    arrays = {key: x for key, x in table.items() if key in needed or is_scales(key)}
    local = {key: shards.local(x, x) for key, x in arrays.items()}
    shapes = {key: SimpleNamespace(shape=getattr(x, "shape", ())) for key, x in arrays.items()}
    check_entry(entry, shapes, optional=entry.state)
    for difference in (x for key in needed & found for x in scale_differences(local, key)):
        raise misfit(entry.name, difference)


def _fits(old: Tensor, wanted: Tensor, device: torch.device) -> bool:
    same = (old.shape, old.dtype, old.device) == (wanted.shape, wanted.dtype, device)
    return same and tensors.is_plain(old) and tensors.same_order(old, wanted)
