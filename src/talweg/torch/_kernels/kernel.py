"""What a kernel computes and how it is launched, whatever the device.

A kernel walks over tiles, each a run of rows of one matrix, or a stretch of one flat tensor. It is
given the tiles, a table of addresses and numbers, and the address of each operand not in the table.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from talweg.layout import Shape
from talweg.torch._kernels.tables import upload

TILE_ELEMENTS = 16_384
TILE_FIELDS = ("tensor", "start", "stride", "item", "first", "height", "width")

Kind: TypeAlias = Literal[
    "scattered", "gathered", "stack", "row", "column", "item", "uniform", "sums"
]
How: TypeAlias = Literal["store", "rows", "columns", "all"]


class Operand(NamedTuple):
    """Memory that a kernel reads or writes.

    A "scattered" operand is a list of tensors, each where its owner keeps it, and a "gathered" one
    is a copy of their blocks in one stack. The others are one contiguous tensor too, with a value
    for each element ("stack"), row, column or matrix ("item"), or one for all ("uniform"). "sums"
    receives a reduction. One that is `by_strip` has a value for each strip, and not each element.
    """

    kind: Kind
    dtype: str
    by_strip: bool = False


class Line(NamedTuple):
    """A pointwise operation on earlier lines, the "load" of an operand, a "number" or "noise".

    "strip_max" gives every element the largest value in its strip, or 0 if that is larger.
    """

    op: str
    args: tuple[int, ...]
    static: tuple[Any, ...] = ()


class Write(NamedTuple):
    """Stores a line, or its sum: over each row, or a tile's share of each column or of all."""

    how: How
    operand: int
    line: int


class Level(IntEnum):
    """How often a value changes: once a launch, a tile, a row, a strip or an element."""

    LAUNCH, TILE, ROW, STRIP, ELEMENT = range(5)


_LEVELS = {"uniform": Level.LAUNCH, "item": Level.TILE, "row": Level.ROW}
_LEVELS |= {"number": Level.TILE, "strip_max": Level.STRIP}


class Kernel(NamedTuple):
    dtype: str
    flat: bool
    operands: tuple[Operand, ...]
    numbers: int
    lines: tuple[Line, ...]
    writes: tuple[Write, ...]

    @property
    def scattered(self) -> list[int]:
        """The operands whose addresses are in the table, in its order."""
        return [i for i, operand in enumerate(self.operands) if operand.kind == "scattered"]

    @property
    def direct(self) -> list[int]:
        """The other operands, whose addresses a launch is given in this order."""
        return [i for i, operand in enumerate(self.operands) if operand.kind != "scattered"]

    @property
    def has_strips(self) -> bool:
        return any(operand.by_strip for operand in self.operands)

    def is_rounded(self, write: Write) -> bool:
        """Whether what it stores is a bfloat16 value already."""
        return self.lines[write.line].op == "round_to_bfloat16"

    def levels(self) -> list[Level]:
        """How often each line changes."""
        levels: list[Level] = []
        for op, args, static in self.lines:
            if op == "load":
                kind, _, by_strip = self.operands[static[0]]
                levels.append(Level.STRIP if by_strip else _LEVELS.get(kind, Level.ELEMENT))
            else:
                inherited = max((levels[arg] for arg in args), default=Level.ELEMENT)
                levels.append(_LEVELS.get(op, inherited))
        return levels


class Stack(NamedTuple):
    """The blocks of several tensors, taken as one array. `owners` has the tensor of each block."""

    shape: Shape
    device: torch.device
    owners: np.ndarray

    def spread(self, numbers: np.ndarray, dtype: str) -> torch.Tensor:
        """A number or a flag for each tensor, as a tensor that broadcasts over the stack."""
        values = numbers[self.owners].astype(bool if numbers.dtype == bool else dtype)
        return upload(values.reshape(-1, *[1] * (len(self.shape) - 1)), self.device)


@dataclass
class Grid:
    """The tiles of a launch, a row of `TILE_FIELDS` each.

    `tensor`, `start` and `stride` place a tile in the scattered operands. `item` counts matrices
    and `first` rows, through the `stack`.
    """

    tiles: np.ndarray
    stack: Stack
    elements: int = field(init=False)
    on_device: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.elements = int(self.tiles[:, -2] @ self.tiles[:, -1])
        self.on_device = upload(self.tiles, self.stack.device)

    @classmethod
    def flat(cls, sizes: Sequence[int], device: torch.device) -> "Grid":
        lengths = np.array(sizes, np.int64)
        counts = -(-lengths // TILE_ELEMENTS)
        tensor = np.repeat(np.arange(len(lengths)), counts)
        start = (np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor]) * TILE_ELEMENTS
        width = np.minimum(lengths[tensor] - start, TILE_ELEMENTS)
        return cls(_table(tensor, start, 0, 0, 0, 1, width), Stack((), device, tensor))

    @classmethod
    def matrices(cls, places: Sequence[tuple[np.ndarray, int]], stack: Stack, tall: int) -> "Grid":
        """Tiles `tall` rows high, given where each tensor's matrices start, and its row stride."""
        counts, (rows, columns) = [len(origins) for origins, _ in places], stack.shape[-2:]
        tensor = np.repeat(np.arange(len(places)), counts)[:, None]
        stride = np.repeat([stride for _, stride in places], counts)[:, None]
        item, row = np.arange(math.prod(stack.shape[:-2]))[:, None], np.arange(0, rows, tall)
        start = np.concatenate([origins for origins, _ in places])[:, None] + row * stride
        height = np.minimum(rows - row, tall)
        return cls(_table(tensor, start, stride, item, item * rows + row, height, columns), stack)


Launcher: TypeAlias = Callable[[Grid, int, Sequence[int]], object]
"""Launches on a grid, given the addresses of a table and of the `direct` operands."""


class Backend(Protocol):
    NAME: str

    def tile_height(self, columns: int) -> int: ...

    def build(self, kernel: Kernel, device: torch.device) -> Launcher:
        """Compile, or raise `Unfusable`."""


def _table(*fields: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*fields), -1, dtype=np.int64).reshape(-1, len(fields))
