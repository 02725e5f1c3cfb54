"""Counts the weights that are not zero, in tensors that may be sharded."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from talweg.ops.torch import xp
from talweg.torch import _internals
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import Collectives


class NonzeroCounts:
    """Counts the weights of each pruned tensor that are not zero.

    Whole tensors are counted when they are read. Shards are counted at each step, where all ranks
    take part, so that one rank can read alone.
    """

    def __init__(self, weights: Mapping[str, Tensor], collectives: Collectives | None) -> None:
        self._weights = {name: x for name, x in weights.items() if not x.is_meta}
        self._collectives = collectives if any(map(shards.is_sharded, weights.values())) else None
        self.count_shards()

    def count_shards(self) -> None:
        if self._collectives and self._weights:
            size = self._collectives.size
            counts = torch.stack(
                [_count(x).double() * (shards.pieces(x) / size) for x in self._weights.values()]
            )
            self._totals, self._counted = self._collectives.total(counts).round(), self._versions()

    def read(self) -> dict[str, int]:
        if not (self._collectives and self._weights):
            return {name: int(_count(x)) for name, x in self._weights.items()}
        if self._versions() != self._counted:
            try:
                self._collectives.meet("Counting sharded weights that were loaded")
            except RuntimeError as alone:
                warnings.warn(f"the sparsity is that of the last step. {alone}", stacklevel=4)
            else:
                self.count_shards()
        return dict(zip(self._weights, map(int, self._totals.tolist()), strict=True))

    def _versions(self) -> list[object]:
        return list(map(_internals.version, self._weights.values()))


def _count(x: Tensor) -> Tensor:
    return xp.count(shards.local(x, x).detach())
