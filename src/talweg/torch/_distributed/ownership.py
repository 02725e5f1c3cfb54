"""Gives whole matrices to single ranks, and moves them there and back.

Under DDP this divides the work and the state of a matrix rule. Under FSDP2 it is also the only way
to apply a rule that must see a whole tensor.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from talweg.engine.plan import Entry
from talweg.ops.torch import xp
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import Collectives
from talweg.torch._step.tensors import TensorList, Weights


class Transfer(NamedTuple):
    """This rank's `part` of an array that is shaped and sharded like an `entry`."""

    entry: int
    owner: int
    part: Tensor


class Ownership:
    """Chooses the rank that updates each matrix for all, and moves arrays to it and back.

    `owners` has that rank, by the index of the entry.
    """

    def __init__(
        self,
        collectives: Collectives,
        entries: Sequence[Entry],
        params: Sequence[Tensor],
        settled: Mapping[str, int],
    ) -> None:
        """The entries that have an owner in `settled`, by name, keep it."""
        self.collectives, self._entries, self._device = collectives, entries, params[0].device
        self.size, self._rank = collectives.size, collectives.rank
        self.sharded = {index for index, param in enumerate(params) if shards.is_sharded(param)}
        costs = {
            index: _cost(entry)
            for index, entry in enumerate(entries)
            if entry.view and (index in self.sharded or (collectives.replicates and entry.batched))
        }
        known = {i: settled[entries[i].name] for i in costs if entries[i].name in settled}
        self.owners = balance(costs, collectives.size, known)
        self.shares = [shards.pieces(param) / collectives.size for param in params]
        """The share of each entry's squared norm that this rank adds to the total."""
        self._boxes = {
            index: self._find_boxes(entries[index], params[index])
            for index in self.sharded
            if index in self.owners or entries[index].pruned
        }

    @property
    def elsewhere(self) -> frozenset[int]:
        return frozenset(index for index, owner in self.owners.items() if owner != self._rank)

    def rounds(self, limit: int) -> list[list[int]]:
        """The owned entries in batches, so that an exchange of each moves about `limit` bytes."""
        rounds: list[list[int]] = [[]]
        filling, filled = [0] * self.size, [0] * self.size
        for index, owner in self.owners.items():
            size = self._entries[index].weight_bytes
            if filled[owner] and filled[owner] + size > limit // self.size:
                filling[owner], filled[owner] = filling[owner] + 1, 0
            if filling[owner] == len(rounds):
                rounds.append([])
            rounds[filling[owner]].append(index)
            filled[owner] += size
        return rounds

    def assembled_here(self, indices: Sequence[int]) -> list[int]:
        return [i for i in indices if i in self.sharded and self.owners[i] == self._rank]

    def assemble(self, weights: Weights, indices: Sequence[int]) -> Weights:
        """The weights, with whole tensors for the shards of those entries that this rank owns."""
        whole = {key: TensorList(column) for key, column in weights.items()}
        places = [
            (key, index)
            for index in sorted(self.sharded.intersection(indices))
            for key in ("grad", "param", "mask")
            if key == "grad" or weights[key][index] is not None
        ]

        def part(key: str, index: int) -> Tensor:  # even without a gradient, or the others hang
            x = weights[key][index]
            return torch.zeros_like(weights["param"][index]) if x is None else x

        transfers = [Transfer(index, self.owners[index], part(key, index)) for key, index in places]
        for (key, index), x in zip(places, self.collect(transfers), strict=True):
            whole[key][index] = None if weights[key][index] is None else x
        return whole

    def share(
        self, updated: Sequence[Tensor], parts: Sequence[Tensor], indices: Sequence[int]
    ) -> None:
        """Bring the owners' new weights of those entries into every rank's `parts`."""
        transfers = [Transfer(index, self.owners[index], parts[index]) for index in indices]
        mine = [updated[x.entry] if x.owner == self._rank else None for x in transfers]
        self.deliver(transfers, mine)

    def collect(self, transfers: Sequence[Transfer]) -> list[Tensor | None]:
        """The whole array of each transfer at its owner, and None at the other ranks."""
        me, wholes = self._rank, []
        sends, receives = defaultdict(list), defaultdict(list)
        for index, owner, part in transfers:
            whole = part if owner == me else None
            if boxes := self._boxes.get(index):
                holders = [rank for rank, box in enumerate(boxes) if boxes.index(box) == rank]
                if me in holders:
                    sends[owner].append(part)
                if owner == me:
                    whole = part.new_empty(self._entries[index].parameter.shape)
                    for rank in holders:
                        receives[rank].append(whole[boxes[rank]])
            wholes.append(whole)
        if any(transfer.entry in self._boxes for transfer in transfers):
            self.collectives.exchange(sends, receives, self._device)
        return wholes

    def deliver(self, transfers: Sequence[Transfer], wholes: Sequence[Tensor | None]) -> None:
        """Overwrite every rank's part of each transfer from its owner's whole array."""
        me = self._rank
        sends, receives = defaultdict(list), defaultdict(list)
        for (index, owner, part), whole in zip(transfers, wholes, strict=True):
            if whole is not part:
                receives[owner].append(part)
            if whole is not None:
                boxes = self._boxes.get(index)
                for rank in range(self.size):
                    if rank != me or whole is not part:
                        sends[rank].append(whole[boxes[rank]] if boxes else whole)
        if transfers:
            self.collectives.exchange(sends, receives, self._device)

    def total(self, *values: Tensor | float) -> Tensor:
        """The sum of each value over the ranks."""
        wide = [xp.astype(x, "float64").to(self._device, non_blocking=True) for x in values]
        return self.collectives.total(torch.stack(wide))

    def _find_boxes(self, entry: Entry, param: Tensor) -> list[shards.Box]:
        try:
            boxes = shards.boxes(param)
        except NotImplementedError as error:
            raise NotImplementedError(f"{entry.name}: {error}") from None
        if boxes.keys() != set(self.collectives.global_ranks):
            raise NotImplementedError(
                f"{entry.name} is sharded over other ranks than the rest of the model; only "
                "element-wise rules without pruning can train it"
            )
        return [boxes[rank] for rank in self.collectives.global_ranks]


def balance(costs: Mapping[int, int], ranks: int, settled: Mapping[int, int]) -> dict[int, int]:
    """An owner for each item, in their order: the dearest first, to the least loaded rank."""
    owners, loads = dict(settled), [0] * ranks
    for index, owner in owners.items():
        loads[owner] += costs[index]
    for index in sorted(costs.keys() - owners.keys(), key=lambda index: (-costs[index], index)):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return dict(sorted(owners.items()))


def _cost(entry: Entry) -> int:
    """A number in proportion to a matrix rule's work on this entry, for balancing the ranks."""
    return sum(n * (r + c) * (r * r + c * c) for n, *_, r, c in entry.stacks)
