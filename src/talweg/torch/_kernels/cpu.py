"""Spells a kernel as Python for Numba to compile, and runs it on torch's threads."""

import functools
from array import array
from collections.abc import Iterator, Sequence

import torch

from talweg.torch._kernels import native, threads
from talweg.torch._kernels.kernel import (
    TILE_ELEMENTS,
    TILE_FIELDS,
    Grid,
    Kernel,
    Launcher,
    Line,
    Write,
)
from talweg.torch._kernels.spelling import OPERATORS, indent
from talweg.torch._kernels.tables import address_word, number_word

NAME = "Numba"

_ELEMENTS_PER_THREAD = 32_768  # fewer are done before another thread has woken up
SPELLING = OPERATORS | {
    "invert": "not {0}",
    "abs": "absolute({0})",
    "pow": "power({0}, {1})",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "log": "log({0})",
    "sign": "real({0} > real(0)) - real({0} < real(0))",
    "maximum": "select(({0} < {1}) | ({1} != {1}), {1}, {0})",
    "minimum": "select(({0} > {1}) | ({1} != {1}), {1}, {0})",
    "where": "select({0}, {1}, {2})",
    "round_to": "real(widen_{1}(narrow_{1}({0})))",
}
_PLACE = {
    "scattered": "start + row * stride",
    "gathered": "(first + row) * width",
    "stack": "(first + row) * width",
    "row": "first + row",
    "column": "item * width",
    "item": "item",
    "uniform": "0",
    "rows": "first + row",
    "columns": "tile * width",
    "all": "tile",
}
_HALVES = ("float16", "bfloat16")


def tile_height(columns: int) -> int:
    return max(TILE_ELEMENTS // columns, 32)


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Launcher:
    address = native.load(source(kernel))

    def launch(grid: Grid, table: int, operands: Sequence[int]) -> None:
        block = array("q", [0, len(grid.tiles), grid.on_device.data_ptr(), table, *operands])
        threads.run(address, block, grid.elements // _ELEMENTS_PER_THREAD)

    return launch


def source(kernel: Kernel) -> str:
    """Each thread runs this function, and claims tiles until none is left.

    Its block has the next tile to claim, the number of tiles, their address, the table's, and those
    of the direct operands.
    """
    levels: list[list[str]] = [[], [], [], []]
    for index, line in enumerate(kernel.lines):
        levels[kernel.level(line)].append(f"v{index} = {_expression(kernel, line)}")
    once, by_tile, by_row, by_element = levels
    sums = {write.operand: write.how for write in kernel.writes if write.how != "store"}
    for index, (kind, dtype) in enumerate(kernel.operands):
        if kind == "scattered":
            address = f"table[{address_word(kernel.scattered.index(index))}]"
        else:
            address = f"block[{4 + kernel.direct.index(index)}]"
        place = _PLACE[sums.get(index, kind)]
        level = once if kind == "uniform" else by_row if "row" in place else by_tile
        level.insert(0, f"p{index} = pointer_{dtype}({address}, {place})")
    after_row, after_tile = [], []
    for write in kernel.writes:
        by_element.append(_write(kernel, write))
        name, total = f"sum{write.operand}", f"total{write.operand}"
        if write.how in ("rows", "all"):
            by_row.append(f"{name} = real(0)")
            after_row.append(
                f"{total} += {name}" if write.how == "all" else f"p{write.operand}[0] = {name}"
            )
        if write.how == "all":
            by_tile.append(f"{total} = 0.0")
            after_tile.append(f"p{write.operand}[0] = {total}")
    row = [*by_row, "for i in range(width):", *indent(by_element), *after_row]
    tile = [*_tile_fields(), *by_tile, "for row in range(height):", *indent(row), *after_tile]
    body = [
        "mode = flush_denormals()",
        "table, numbers = pointer_int64(block[3], 0), pointer_float64(block[3], 0)",
        "tensors, number_stride = table[0], table[1]",
        *once,
        "tile = claim(block)",
        "while tile < block[1]:",
        *indent([*tile, "tile = claim(block)"]),
    ]
    lines = [f"real = {kernel.dtype}", "def kernel(block):", *indent([*body, "restore(mode)"])]
    return "\n".join(lines) + "\n"


def _tile_fields() -> Iterator[str]:
    yield f"fields = pointer_int64(block[2], tile * {len(TILE_FIELDS)})"
    for index, name in enumerate(TILE_FIELDS):
        yield f"{name} = fields[{index}]"


def _expression(kernel: Kernel, line: Line) -> str:
    if line.op == "number":
        index, logical = line.static
        value = f"numbers[{number_word(len(kernel.scattered), index)}]"
        return f"{value} != 0" if logical else f"real({value})"
    if line.op != "load":
        return SPELLING[line.op].format(*(f"v{arg}" for arg in line.args), *line.static)
    dtype = kernel.operands[line.static[0]].dtype
    value = f"p{line.static[0]}[{'i' if kernel.level(line) == 3 else 0}]"
    if dtype == "bool":
        return f"{value} != 0"
    value = f"widen_{dtype}({value})" if dtype in _HALVES else value
    return value if dtype == kernel.dtype else f"real({value})"


def _write(kernel: Kernel, write: Write) -> str:
    value, dtype = f"v{write.line}", kernel.operands[write.operand].dtype
    if write.how == "store":
        return f"p{write.operand}[i] = " + (
            f"narrow_{dtype}({value})" if dtype in _HALVES else value
        )
    if write.how == "columns":
        return f"p{write.operand}[i] += {value}"
    return f"sum{write.operand} = add_in_any_order(sum{write.operand}, {value})"
