"""Collects the sums that a rule needs before it updates, for each parameter."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from talweg.ops.torch import xp


class Sums:
    """The sums of one pass: of the rules' `summands` if `of_run`, else of a call of `xp.totals`.

    They are added up on the host, in a fixed order, so that replicas find the same bits.
    """

    def __init__(self, width: int, entries: int, of_run: bool) -> None:
        self._shape, self.of_run = (width, entries), of_run
        self._parts: list[tuple[np.ndarray, Tensor]] = []

    def add_tiles(self, indices: Sequence[int], members: np.ndarray, sums: Tensor) -> None:
        """Add a kernel's sums. For each tile, `members` has its entry's place among `indices`."""
        self._parts.append((np.asarray(indices)[members], sums))

    def add(self, index: int, arrays: Sequence[Tensor]) -> None:
        sums = [x.sum(dtype=getattr(torch, xp.widest_float(x))) for x in arrays]
        self._parts.append((np.array([index]), torch.stack(sums)[:, None]))

    def read(self) -> np.ndarray:
        """A row for each array and a column for each entry. It waits for the device."""
        table = np.zeros(self._shape)
        for owners, sums in self._parts:
            for row, values in zip(table, sums.cpu().numpy(), strict=False):
                np.add.at(row, owners, values)
        return table
