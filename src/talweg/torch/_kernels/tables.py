"""The table that a launch reads: where its scattered tensors are, and its numbers.

A table is int64 words: the number of tensors; the numbers' stride from one tensor to the next,
which is 0 if all share them; a list of addresses for each scattered operand; and the numbers, as
float64. It holds nothing that a step allocates, so a step's tables go to a device in one copy.
"""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

Words: TypeAlias = "array[int]"

_HEADER = 2


class LaunchTable:
    """The addresses and the numbers that one launch reads.

    A number is a float, or an array with one for each of the `count` tensors.
    """

    __slots__ = ("address", "device", "memory", "words")

    def __init__(
        self, count: int, addresses: Iterable[Words], numbers: Sequence[Any], device: torch.device
    ) -> None:
        varying = np.ndarray in map(type, numbers)
        self.words, self.device = array("q", [count, len(numbers) * varying]), device
        for each in addresses:
            self.words += each
        if varying:
            rows = np.empty((count, len(numbers)))
            for column, number in enumerate(numbers):
                rows[:, column] = number
            self.words.frombytes(rows.tobytes())
        else:
            self.words.frombytes(array("d", numbers).tobytes())
        self.address = self.words.buffer_info()[0]
        """Where a kernel finds it: on the host, until it is uploaded."""
        self.memory: torch.Tensor | None = None


def address_word(column: int | str) -> str:
    """Source for the position of `tensor`'s address in one of the lists."""
    return f"{_HEADER} + {column} * tensors + tensor"


def number_word(lists: int | str, index: int) -> str:
    """Source for the position of one of `tensor`'s numbers, which follow that many lists."""
    return f"{_HEADER + index} + {lists} * tensors + tensor * number_stride"


def upload_tables(tables: Sequence[LaunchTable]) -> None:
    """Send the tables to their devices, in one copy for each device."""
    for device in {table.device for table in tables}:
        batch = [table for table in tables if table.device == device]
        memory = upload(np.concatenate([np.frombuffer(x.words, np.int64) for x in batch]), device)
        sizes = (len(table.words) * table.words.itemsize for table in batch)
        for table, address in zip(
            batch, itertools.accumulate(sizes, initial=memory.data_ptr()), strict=False
        ):
            table.address, table.memory = address, memory


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """An array on the device, without waiting for it."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
