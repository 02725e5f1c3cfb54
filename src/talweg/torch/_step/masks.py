"""The pruning masks of an executor's parameters, whole or sharded."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from talweg.engine.plan import Plan
from talweg.engine.state import AVERAGE
from talweg.layout import Layout
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.pruning import masks as pruning
from talweg.torch import _internals
from talweg.torch._distributed.ownership import Ownership, Transfer, balance
from talweg.torch._step.state import InPlaceState

Choice = Callable[[Sequence[Tensor], Sequence[Layout]], list[Tensor]]
"""A function that chooses the masks of whole, unsharded weights."""


class Masks:
    """Chooses and applies the pruning masks, for about `limit` bytes of weights at a time."""

    def __init__(
        self, plan: Plan, state: InPlaceState, ownership: Ownership | None, limit: int
    ) -> None:
        self._limit = limit
        self._entries, self._state, self._ownership = dict(plan.pruned()), state, ownership
        assert plan.recipe.prune is not None
        self._prune = plan.recipe.prune
        self._masks = {index: state.arrays[index]["mask"] for index in self._entries}
        self._checked: object = None
        self._unenforced: set[int] = set()

    def is_due(self, step: int) -> bool:
        return bool(pruning.due(host, self._prune, step))

    def renew(self, step: int, params: Sequence[Tensor]) -> None:
        """Choose this rank's part of each mask, and zero the weights that it prunes."""
        self._choose_anew(step, params)
        self.enforce(params, None)

    def enforce(self, params: Sequence[Tensor], indices: Iterable[int] | None) -> None:
        """Zero what new masks prune, in the entries at `indices` or else in all."""
        due = self._unenforced
        for index in list(due) if indices is None or not due else due.intersection(indices):
            for x in (params[index], self._state.arrays[index].get(AVERAGE)):
                if x is not None:
                    x.masked_fill_(~self._masks[index], 0)
            due.remove(index)

    def prepare(self, step: int, params: Sequence[Tensor]) -> None:
        """Before an update, mask the zeros that the model came with, or mend masks that were wiped.

        A mask that was zeroed with the rest of the state would prune all of its parameter. The
        weights stay as they are until `enforce`, since a backward pass may still need them.
        """
        if (step == 0 and pruning.inherits(self._prune)) or self._are_wiped(params):
            if (last := pruning.last_due(self._prune, step)) is None:
                self._replace(partial(pruning.inherit, xp, self._prune), params)
            else:
                self._choose_anew(last, params)

    def _choose_anew(self, step: int, params: Sequence[Tensor]) -> None:
        self._replace(partial(pruning.choose, xp, self._prune, step), params)
        self._unenforced = set(self._masks)

    def _are_wiped(self, params: Sequence[Tensor]) -> bool:
        if (marks := self._marks()) == self._checked:
            return False
        self._checked = marks
        empty = {i: params[i] for i, kept in self._count(self._masks).items() if not kept}
        return any(self._count(empty).values())

    def _replace(self, choice: Choice, params: Sequence[Tensor]) -> None:
        for batch in self._batches():
            self._choose(choice, params, batch)
        self._checked = self._marks()

    def _batches(self) -> Iterator[list[int]]:
        """Divide the pruned entries into batches whose masks are chosen together.

        Under a global scope they all form one batch. Otherwise each has an entry for every rank.
        """
        least, batch, size = self._ownership.size if self._ownership else 1, [], 0
        for index, entry in self._entries.items():
            batch.append(index)
            size += entry.weight_bytes
            if self._prune.scope != "global" and size >= self._limit and len(batch) >= least:
                yield batch
                batch, size = [], 0
        yield batch

    def _marks(self) -> object:
        """A value that changes when someone writes to a mask, or takes a count back to zero."""
        own, counts = self._state.own, self._state.counts.tolist()
        return [(_internals.version(own[i]["mask"]), counts[i] == 0) for i in self._entries]

    def _choose(self, choice: Choice, params: Sequence[Tensor], indices: list[int]) -> None:
        def choose(weights: dict[int, Tensor]) -> dict[int, Tensor]:
            layouts = [self._entries[index].parameter.layout for index in weights]
            return dict(zip(weights, choice(list(weights.values()), layouts), strict=True))

        ownership = self._ownership
        if not ownership or not ownership.sharded.intersection(indices):
            for index, mask in choose({index: params[index] for index in indices}).items():
                self._masks[index].copy_(mask)
            return
        # Weights that compete with one another have to meet on one rank.
        sizes = {index: self._entries[index].parameter.layout.size for index in indices}
        owners = balance(sizes, 1 if self._prune.scope == "global" else ownership.size, {})
        wholes = ownership.collect([Transfer(i, owner, params[i]) for i, owner in owners.items()])
        new = choose({i: x for i, x in zip(owners, wholes, strict=True) if x is not None})
        transfers = [Transfer(i, owner, self._masks[i]) for i, owner in owners.items()]
        ownership.deliver(transfers, [new.get(index) for index in owners])

    def _count(self, parts: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """How many elements of each whole tensor are not zero."""
        counts, ownership = {index: xp.count(x) for index, x in parts.items()}, self._ownership
        if not ownership or not ownership.sharded & counts.keys():
            return counts
        totals = ownership.total(*(x.double() * ownership.shares[i] for i, x in counts.items()))
        return dict(zip(counts, totals.round(), strict=True))
