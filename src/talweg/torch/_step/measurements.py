"""Collects the sums of squares behind a step's diagnostics, without waiting for the device."""

from collections.abc import Container, Sequence

import numpy as np
import torch
from torch import Tensor

from talweg.engine import diagnostics
from talweg.engine.plan import Entry
from talweg.ops.torch import xp
from talweg.torch._distributed.ownership import Ownership
from talweg.torch._kernels.tables import upload

_GRAD, _UPDATE, _WEIGHT = range(len(diagnostics.FIGURES))


class Measurements:
    """The sums of squares of each parameter's gradient, update and weights in one step.

    A fused kernel gives all three. The eager path gives the update's, and the rest is measured
    here.
    """

    def __init__(self, entries: Sequence[Entry], like: Tensor) -> None:
        self._entries = entries
        self._squares = xp.full((3, len(entries)), 0.0, xp.widest_float(like), like)
        self._fused: set[int] = set()

    def add_tiles(self, indices: Sequence[int], members: np.ndarray, squares: Tensor) -> None:
        """Add a kernel's sums. For each tile, `members` has its entry's place among `indices`."""
        owners = upload(np.asarray(indices)[members], self._squares.device)
        self._squares.index_add_(1, owners, squares.to(self._squares))
        self._fused.update(indices)

    def add_update(self, index: int, delta: Tensor) -> None:
        self._squares[_UPDATE, index] += _sum_of_squares(delta).to(self._squares)

    def add_gradients(
        self, indices: Sequence[int], grads: Sequence[Tensor], owned: Container[int]
    ) -> None:
        """After the update of these entries, measure the gradients that no kernel has."""
        for index in indices:
            if index in owned or index not in self._fused:
                self._squares[_GRAD, index] = _sum_of_squares(grads[index])

    def complete(self, params: Sequence[Tensor], ownership: Ownership | None) -> None:
        """Measure the weights that no kernel has, and add up the shards. Every rank must call."""
        owned = ownership.owners if ownership else {}
        for index, param in enumerate(params):
            if index in owned or index not in self._fused:
                self._squares[_WEIGHT, index] = _sum_of_squares(param)
        if ownership:
            shares = np.tile(ownership.shares, (3, 1))
            shares[_UPDATE, list(owned)] = 1  # only its owner has seen such an update
            self._squares *= upload(shares, self._squares.device)
            self._squares = ownership.collectives.total(self._squares)

    def rms(self) -> np.ndarray:
        """A row of `diagnostics.FIGURES` for each entry."""
        sizes = [max(entry.parameter.layout.size, 1) for entry in self._entries]
        return np.sqrt(self._squares.cpu().numpy() / sizes).T

    def read(self) -> diagnostics.Diagnostics:
        names = (entry.name for entry in self._entries)
        return diagnostics.read(dict(zip(names, self.rms().tolist(), strict=True)))


def _sum_of_squares(x: Tensor) -> Tensor:
    x = x.values() if x.is_sparse else x
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).square()
