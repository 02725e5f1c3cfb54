"""A CPU kernel that runs a list of instructions on each block of a stack, a block to a thread.

An instruction is a row of int64 words: its operation, a height and a width, three places (the
result and two operands), and the operation's own parameters. A place is in one of the launch's
arrays, of which the first is the thread's scratch memory.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from talweg.torch._kernels import blas
from talweg.torch._kernels.cpu import SPELLING
from talweg.torch._kernels.kernel import TILE_FIELDS
from talweg.torch._kernels.spelling import indent
from talweg.torch._kernels.tables import address_word, number_word

UNARY = ("neg", "abs", "sqrt")
BINARY = ("add", "sub", "mul", "truediv", "maximum", "minimum")
OPERATIONS = (
    *UNARY,
    *BINARY,
    "copy",
    "load",
    "number",
    "sum_rows",
    "sum_columns",
    "product",
    "add_to_diagonal",
)


class Place(NamedTuple):
    """Where a block's matrix is: its array, and its offset and strides in elements."""

    array: int = 0
    offset: int = 0
    block_stride: int = 0
    row_stride: int = 0
    column_stride: int = 0


class Header(NamedTuple):
    """What a launch is given, before the addresses of its arrays.

    `next_block` and `next_thread` are counters. `tiles` has `tiles_per_block` rows for each block,
    and the table has `lists` lists of addresses.
    """

    next_block: int
    next_thread: int
    blocks: int
    tiles: int
    tiles_per_block: int
    table_address: int
    lists: int
    code: int
    instructions: int
    scratch_per_thread: int
    sgemm: int


_PARAMETERS = 3 + 3 * len(Place._fields)
WORDS = _PARAMETERS + blas.ARGUMENTS


def source(operations: Collection[str]) -> str:
    """The interpreter's source, with only these operations, so that it compiles quickly."""
    cases = []
    for name in (name for name in OPERATIONS if name in operations):
        cases += [f"if operation == {OPERATIONS.index(name)}:", *indent(_case(name))]
    instruction = [
        f"words = pointer_int64(code, step * {WORDS})",
        "operation, height, width = words[0], words[1], words[2]",
        *(line for place, name in enumerate(("out", "a", "b")) for line in _decode(name, place)),
        *cases,
    ]
    one_block = [
        f"fields = pointer_int64(tiles, item * tiles_per_block * {len(TILE_FIELDS)})",
        *(f"{name} = fields[{TILE_FIELDS.index(name)}]" for name in ("tensor", "start", "stride")),
        "for step in range(instructions):",
        *indent(instruction),
        "item = claim(block)",
    ]
    body = [
        "mode = flush_denormals()",
        *(f"{name} = block[{index}]" for index, name in enumerate(Header._fields) if index > 1),
        "table, numbers = pointer_int64(table_address, 0), pointer_float64(table_address, 0)",
        "tensors, number_stride = table[0], table[1]",
        "item = claim(block)",
        "# Only a thread that has work takes scratch memory.",
        "scratch = claim(after(block)) * scratch_per_thread if item < blocks else 0",
        "while item < blocks:",
        *indent(one_block),
        "restore(mode)",
    ]
    return "\n".join(["real = float32", "def kernel(block):", *indent(body)]) + "\n"


def _decode(name: str, place: int) -> Iterator[str]:
    """The code that reads one of an instruction's places: its address and its two strides."""
    array, offset, block_stride, row, column = (
        f"words[{3 + place * len(Place._fields) + field}]" for field in range(len(Place._fields))
    )
    elements = f"{offset} + item * {block_stride} + (scratch if {array} == 0 else 0)"
    yield f"{name} = block[{len(Header._fields)} + {array}] + 4 * ({elements})"
    yield f"{name}_row, {name}_column = {row}, {column}"


def _case(name: str) -> list[str]:
    first = f"words[{_PARAMETERS}]"
    parameters = f"code + 8 * (step * {WORDS} + {_PARAMETERS})"
    if name in UNARY:
        return _by_row(_along(SPELLING[name].format("x[i]")))
    if name in BINARY:
        spell = SPELLING[name].format
        both, one_b, one_a = spell("x[i]", "y[i]"), spell("x[i]", "one"), spell("one", "y[i]")
        return _by_row(
            [
                "if a_column == b_column:",
                *indent(_along(both)),
                "elif b_column == 0:",
                *indent(["one = y[0]", *_along(one_b)]),
                "else:",
                *indent(["one = x[0]", *_along(one_a)]),
            ]
        )
    address = f"table[{address_word(first)}]"
    return {
        "copy": _by_row(_along("x[i * a_column]")),
        "load": _by_row([f"x = pointer_float32({address}, start + row * stride)", *_along("x[i]")]),
        "number": [f"pointer_float32(out, 0)[0] = numbers[{number_word('lists', 0)} + {first}]"],
        "sum_rows": _by_row(
            [
                "total = real(0)",
                "for i in range(width):",
                "    total = add_in_any_order(total, x[i])",
                "z[0] = total",
            ]
        ),
        "sum_columns": _by_row(["if row == 0:", *indent(_along("0")), *_along("z[i] + x[i]")]),
        "product": [f"call_sgemm(sgemm, {parameters}, a, b, out)"],
        "add_to_diagonal": _by_row([f"z[row] += pointer_float32({parameters}, 0)[0]"]),
    }[name]


def _by_row(lines: list[str]) -> list[str]:
    pairs = ("z", "out"), ("x", "a"), ("y", "b")
    rows = [f"{row} = pointer_float32({name}, row * {name}_row)" for row, name in pairs]
    return ["for row in range(height):", *indent([*rows, *lines])]


def _along(value: str) -> list[str]:
    return ["for i in range(width):", f"    z[i] = {value}"]
