"""Some of the blocks of one parameter: where they lie, and copies of them in and out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from talweg.layout import View
from talweg.ops.torch import xp
from talweg.torch._kernels.tables import upload


class Blocks(NamedTuple):
    """The blocks from `start` to `stop` of one `stack` of an `entry`, as its `view` cuts it."""

    entry: int
    view: View
    stack: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def origins(self) -> np.ndarray:
        """Where each of their matrices starts in a parameter that `is_arranged`."""
        by_block = self.view.origins(self.stack).reshape(self.view.stacks[self.stack][0], -1)
        return by_block[self.start : self.stop].ravel()

    def read(self, x: Tensor) -> Tensor:
        """Their values in a tensor of the parameter's shape. It may be a view of that."""
        view = self.view
        if view.is_plain_reshape and self.length == view.dims[0]:  # the usual case, in one call
            return x.reshape(view.dims)
        grid = view.grid(xp, view.arrange(xp, x), self.stack)
        return grid[self._index(grid)].reshape(-1, *view.stacks[self.stack][1:])

    def write(self, x: Tensor, values: Tensor) -> None:
        """The inverse of `read`."""
        arranged = self.view.arrange(xp, x)
        grid = self.view.grid(xp, arranged, self.stack)
        index = self._index(grid)
        grid[index] = values.view(grid.shape) if index is ... else values
        if arranged.data_ptr() != x.data_ptr():  # no view could put it in order
            x.copy_(self.view.restore(xp, arranged))

    def _index(self, grid: Tensor) -> Any:
        blocks, *block = self.view.stacks[self.stack]
        if self.length == blocks:
            return ...
        places = np.unravel_index(range(self.start, self.stop), grid.shape[: -len(block)])
        return tuple(upload(np.stack(places), grid.device))


def gather(members: Sequence[Blocks], tensors: Sequence[Tensor]) -> Tensor:
    """The members' blocks as one stack, from a tensor for each entry. It may be a view."""
    return xp.concat([member.read(tensors[member.entry]) for member in members])


def scatter(members: Sequence[Blocks], tensors: Sequence[Tensor], stack: Tensor) -> None:
    """The inverse of `gather`."""
    parts = torch.split(stack, [member.length for member in members])
    for member, part in zip(members, parts, strict=True):
        member.write(tensors[member.entry], part)


def is_arranged(param: Tensor, view: View) -> bool:
    """Whether the parameter's memory is in the view's order, so that a kernel can work in it."""
    return param.is_contiguous() and param.permute(view.order).is_contiguous()
