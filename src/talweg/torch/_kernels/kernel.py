"""What a kernel computes and how it is launched, whatever the device.

A kernel walks over tiles, each a run of rows of one matrix, or a stretch of one flat tensor. Its
only argument is a block of int64: see `pack`.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from talweg.layout import Shape

TILE_ELEMENTS = 16_384
TILE_FIELDS = ("tensor", "start", "stride", "item", "first", "height", "width")
HEADER = 3  # of a block: the next tile to claim, the number of tiles, and their address

Words: TypeAlias = "array[int]"
Kind: TypeAlias = Literal["scattered", "stack", "row", "column", "item", "uniform", "sums"]
How: TypeAlias = Literal["store", "rows", "columns", "all"]


class Operand(NamedTuple):
    """Memory that a kernel reads or writes.

    A "scattered" operand is a list of tensors, each where its owner keeps it. The others are one
    contiguous tensor, with a value for each element ("stack"), row, column or matrix ("item"), or
    one for all ("uniform"). "sums" receives a reduction.
    """

    kind: Kind
    dtype: str


class Scattered(NamedTuple):
    """The addresses of a scattered operand, and whatever keeps its tensors alive."""

    addresses: Words
    owner: object


class Line(NamedTuple):
    """A pointwise operation on earlier lines, or the "load" of an operand, or a "number"."""

    op: str
    args: tuple[int, ...]
    static: tuple[Any, ...] = ()


class Write(NamedTuple):
    """Stores a line, or its sum: over each row, or a tile's share of each column or of all."""

    how: How
    operand: int
    line: int


class Kernel(NamedTuple):
    dtype: str
    flat: bool
    operands: tuple[Operand, ...]
    numbers: int
    lines: tuple[Line, ...]
    writes: tuple[Write, ...]

    def word(self, operand: int) -> int:
        """Where the block has the operand's address, or the position of its list of addresses."""
        return HEADER + self.numbers + operand

    def level(self, line: Line) -> int:
        """How often an input changes: 0 never, 1 by tile, 2 by row, 3 by element."""
        if line.op != "load":
            return 0 if line.op == "number" else 3
        return {"uniform": 0, "item": 1, "row": 2}.get(self.operands[line.static[0]].kind, 3)


@dataclass
class Grid:
    """The tiles of a launch, a row of `TILE_FIELDS` each.

    `tensor`, `start` and `stride` place a tile in the scattered operands. `item` counts matrices
    and `first` rows, through a stack of this `shape`.
    """

    tiles: np.ndarray
    shape: Shape
    device: torch.device
    elements: int = field(init=False)
    on_device: torch.Tensor = field(init=False)
    header: Words = field(init=False)

    def __post_init__(self) -> None:
        self.elements = int(self.tiles[:, -2] @ self.tiles[:, -1])
        self.on_device = upload(self.tiles, self.device)
        self.header = array("q", [0, len(self.tiles), self.on_device.data_ptr()])

    @classmethod
    def flat(cls, sizes: Sequence[int], device: torch.device) -> "Grid":
        lengths = np.array(sizes, np.int64)
        counts = -(-lengths // TILE_ELEMENTS)
        tensor = np.repeat(np.arange(len(lengths)), counts)
        start = (np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor]) * TILE_ELEMENTS
        width = np.minimum(lengths[tensor] - start, TILE_ELEMENTS)
        return cls(_table(tensor, start, 0, 0, 0, 1, width), (), device)

    @classmethod
    def matrices(
        cls, places: Sequence[tuple[np.ndarray, int]], shape: Shape, tall: int, device: torch.device
    ) -> "Grid":
        """Tiles `tall` rows high, given where each tensor's matrices start, and its row stride."""
        counts, (rows, columns) = [len(origins) for origins, _ in places], shape[-2:]
        tensor = np.repeat(np.arange(len(places)), counts)[:, None]
        stride = np.repeat([stride for _, stride in places], counts)[:, None]
        item, row = np.arange(math.prod(shape[:-2]))[:, None], np.arange(0, rows, tall)
        start = np.concatenate([origins for origins, _ in places])[:, None] + row * stride
        height = np.minimum(rows - row, tall)
        return cls(
            _table(tensor, start, stride, item, item * rows + row, height, columns), shape, device
        )


Launcher: TypeAlias = Callable[[Grid, Words], Callable[[], object]]
"""Takes a grid and a block, and returns the launch itself, which allocates nothing."""


class Backend(Protocol):
    NAME: str

    def tile_height(self, columns: int) -> int: ...

    def build(self, kernel: Kernel, device: torch.device) -> Launcher:
        """Compile, or raise `Unfusable`."""


def pack(grid: Grid, numbers: Sequence[float], operands: Sequence[Any]) -> Words:
    """The header, the numbers as float64, a word for each operand, then the lists of addresses."""
    block, lists = grid.header[:], array("q")
    block.frombytes(array("d", numbers).tobytes())
    end = len(block) + len(operands)
    for operand in operands:
        if type(operand) is Scattered:
            block.append(end + len(lists))
            lists += operand.addresses
        else:
            block.append(operand.data_ptr())
    return block + lists


def upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
    """A table on the device, without waiting for it."""
    tensor = torch.from_numpy(table)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _table(*fields: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*fields), -1, dtype=np.int64).reshape(-1, len(fields))
