"""A parameter's canonical (batch, out, in) view, and the blocks that a rule cuts it into."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from talweg.ops import Array, Ops

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """What each axis of a parameter means, so that rules see the same matrix in every framework.

    A dense weight is "oi" in torch and "io" in Keras and Flax, and a convolution "oihw" and "hwio".
    The canonical order is that of torch: b, o, i, and then the spatial axes.

    Args:
        shape: The parameter's shape.
        axes: One letter for each axis: `b` for a batch of independent matrices, `o` for outputs and
            `i` for inputs. Any other letter is spatial, and joins the inputs.
        parts: If several matrices are fused into the parameter, the number of outputs of each.

    Examples:
        A Keras convolution from 16 to 32 channels is one matrix of 32 by 144.

        >>> tw.rules.Layout((3, 3, 16, 32), "hwio").dims
        (1, 32, 144)
    """

    shape: Shape
    axes: str
    parts: Shape = ()

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The axes in canonical order."""
        rank = {"b": 0, "o": 1, "i": 2}
        return tuple(sorted(range(len(self.shape)), key=lambda i: rank.get(self.axes[i], 3)))

    @cached_property
    def dims(self) -> tuple[int, int, int]:
        """The sizes (batch, out, in)."""
        sizes = [1, 1, 1]
        for size, letter in zip(self.shape, self.axes, strict=True):
            sizes[{"b": 0, "o": 1}.get(letter, 2)] *= size
        return sizes[0], sizes[1], sizes[2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def matrices(self, block_size: int | None = None) -> "View":
        """The view of the parameter as (out, in) matrices, whole or cut into blocks.

        Args:
            block_size: The most rows and columns that a block may have. None leaves them whole.
        """
        return View(self.shape, self.order, self.dims, block_size, self.parts)


@dataclass(frozen=True)
class Cut:
    """`count` pieces of `size` along one axis, from `start` on."""

    start: int
    count: int
    size: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.count * self.size)

    @property
    def starts(self) -> np.ndarray:
        return self.start + self.size * np.arange(self.count)


@dataclass(frozen=True)
class View:
    """How a rule sees a parameter: as stacks (n, ..., rows, columns) of n independent blocks.

    `Layout.matrices` builds the usual one. Blocks are never padded, which would add false
    eigenvalues, so `block_size` makes up to four stacks: the whole blocks, and those along the
    right edge, along the bottom edge and in the corner.

    Args:
        shape: The parameter's shape.
        order: The order that its axes are put in first.
        dims: The shape that it is then given, which ends with rows and columns.
        block_size: The most rows and columns that a block may have. None leaves the matrices whole.
        parts: The number of rows of each fused matrix, if there are several. Each is cut by itself.

    Examples:
        A matrix of 300 by 256 has four whole blocks of 128, and two along its bottom edge.

        >>> tw.rules.Layout((300, 256), "oi").matrices(block_size=128).stacks
        ((4, 128, 128), (2, 44, 128))
    """

    shape: Shape
    order: tuple[int, ...]
    dims: Shape
    block_size: int | None = None
    parts: Shape = ()

    @cached_property
    def stacks(self) -> tuple[Shape, ...]:
        """The shape of each stack."""
        n, *inner = self.dims[:-2]
        return tuple(
            (n * rows.count * columns.count, *inner, rows.size, columns.size)
            for rows, columns in self._regions
        )

    @cached_property
    def is_plain_reshape(self) -> bool:
        """Whether its only stack is the parameter, with the elements in their own order."""
        return self.stacks == (self.dims,) and self.order == tuple(range(len(self.shape)))

    def arrange(self, xp: Ops, x: Array) -> Array:
        """The parameter as one array of shape `dims`."""
        return xp.reshape(xp.permute(x, self.order), self.dims)

    def restore(self, xp: Ops, x: Array) -> Array:
        """The inverse of `arrange`."""
        ordered = xp.reshape(x, [self.shape[axis] for axis in self.order])
        return xp.permute(ordered, [self.order.index(axis) for axis in range(len(self.shape))])

    def split(self, xp: Ops, x: Array) -> list[Array]:
        """The parameter's stacks."""
        x = self.arrange(xp, x)
        return [xp.reshape(self.grid(xp, x, i), shape) for i, shape in enumerate(self.stacks)]

    def grid(self, xp: Ops, arranged: Array, stack: int) -> Array:
        """One stack's blocks with their first axis not yet flattened, which needs no copy."""
        if self.stacks == (self.dims,):
            return arranged
        rows, columns = self._regions[stack]
        grid = (-1, rows.count, rows.size, columns.count, columns.size)
        return xp.permute(xp.reshape(arranged[:, rows.span, columns.span], grid), _SWAP)

    def origins(self, stack: int) -> np.ndarray:
        """Where each matrix of a stack starts among the arranged parameter's elements."""
        (height, width), (rows, columns) = self.dims[-2:], self._regions[stack]
        batch = np.arange(math.prod(self.dims[:-2]))[:, None, None]
        return ((batch * height + rows.starts[:, None]) * width + columns.starts).ravel()

    def merge(self, xp: Ops, stacks: Sequence[Array]) -> Array:
        """The inverse of `split`."""
        if self.stacks == (self.dims,):
            return self.restore(xp, stacks[0])
        remaining, bands = iter(stacks), []
        for rows in self._cuts(-2):
            band = []
            for columns in self._cuts(-1):
                grid = (-1, rows.count, columns.count, rows.size, columns.size)
                region = (-1, rows.count * rows.size, columns.count * columns.size)
                band.append(
                    xp.reshape(xp.permute(xp.reshape(next(remaining), grid), _SWAP), region)
                )
            bands.append(xp.concat(band, 2))
        return self.restore(xp, xp.concat(bands, 1))

    @cached_property
    def _regions(self) -> list[tuple[Cut, Cut]]:
        return list(itertools.product(self._cuts(-2), self._cuts(-1)))

    def _cuts(self, axis: int) -> list[Cut]:
        pieces: list[int] = []
        for length in self.parts if axis == -2 and self.parts else [self.dims[axis]]:
            size = self.block_size or length
            pieces += [size] * (length // size) + [length % size] * bool(length % size)
        cuts, start = [], 0
        for size, run in itertools.groupby(pieces):
            cuts.append(Cut(start, len(list(run)), size))
            start = cuts[-1].span.stop
        return cuts


_SWAP = (0, 1, 3, 2, 4)  # between a grid's (row, within row, column, within column) and its blocks
