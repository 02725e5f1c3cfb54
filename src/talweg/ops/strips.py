"""Strips: stretches of up to 128 values that share one scale in 8-bit state.

The shape of the scales says how an array is cut. It is read as rows, one for each row of scales,
and each row is cut from its start, so that only its last strip may be short.
"""

import math
from collections.abc import Sequence
from typing import Any

STRIP = 128

# Fractions of 2³², as int32, from the golden and the plastic ratio. Their multiples fill the
# interval from 0 to 1 more evenly than random numbers do (Roberts, 2018).
BY_COUNT, BY_INDEX, BY_PARAMETER = -0x61C88647, -0x3EC05657, -0x6E1EF25B


def scales_shape(shape: Sequence[int], by_row: bool) -> tuple[int, ...]:
    """The shape of the scales for an array of this shape.

    Unless it is cut `by_row`, its strips run on from one row into the next. Rows of whole strips
    are the same either way. Their scales keep the array's axes, so that they can be sharded as it
    is.
    """
    if by_row or not shape[-1] % STRIP:
        return (*shape[:-1], -(-shape[-1] // STRIP))
    return (-(-math.prod(shape) // STRIP),)


def wrapped(x: Any) -> Any:
    """The int32 that has the same low 32 bits. It serves NumPy's int64 too."""
    return (x + 2**31) % 2**32 - 2**31
