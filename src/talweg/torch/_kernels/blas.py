"""The matrix product of the BLAS that torch is linked with, for a kernel to call."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

ARGUMENTS = 10
"""How many of sgemm's arguments are not matrices. Each is passed as the address of a word."""


def arguments(
    transposed: tuple[bool, bool],
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int],
    scale: float,
    keep: float,
) -> list[int]:
    """The words for C ← scale·AB + keep·C, of row-major A, B and C with these `strides`.

    C has the first two `sizes`, and the third is summed over. BLAS is column-major, and so is
    asked for Cᵀ = BᵀAᵀ.
    """
    (rows, columns, depth), (a, b, c) = sizes, strides
    letters = [ord("T" if flag else "N") for flag in reversed(transposed)]
    return [*letters, columns, rows, depth, bits(scale), b, a, bits(keep), c]


def in_order(words: Sequence[T], a: T, b: T, c: T) -> list[T]:
    """sgemm's arguments, given the addresses of the words from `arguments` and of the matrices."""
    return [*words[:6], b, words[6], a, words[7], words[8], c, words[9]]


def bits(x: float) -> int:
    """The word whose first four bytes are this float32."""
    return struct.unpack("<I", struct.pack("<f", x))[0]


@functools.cache
def sgemm() -> int | None:
    """The function's address, or None unless it is there and gets a small product right."""
    try:
        function = ctypes.CDLL(torch._C.__file__).sgemm_
    except (OSError, AttributeError):
        return None
    a, b, c = (np.arange(n, dtype="float32") for n in (6, 12, 8))
    expected = 2 * a.reshape(2, 3) @ b.reshape(4, 3).T + 3 * c.reshape(2, 4)
    words = np.array(arguments((False, True), (2, 4, 3), (3, 3, 4), 2, 3), "<i8")
    at = [words.ctypes.data + 8 * i for i in range(ARGUMENTS)]
    function(*map(ctypes.c_void_p, in_order(at, *(x.ctypes.data for x in (a, b, c)))))
    right = np.array_equal(c.reshape(2, 4), expected)
    return ctypes.cast(function, ctypes.c_void_p).value if right else None
