"""Spells a kernel for Triton: one program a tile."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from talweg.torch._kernels.kernel import TILE_FIELDS, Grid, Kernel, Launcher, Line, Write
from talweg.torch._kernels.spelling import OPERATORS, indent
from talweg.torch._kernels.tables import address_word, number_word
from talweg.torch._kernels.trace import Unfusable

NAME = "Triton"

# Rows and columns at a time: eight elements for each of a program's 128 threads. Sixteen spill.
_FLAT_BLOCK, _MATRIX_BLOCK = (1, 1024), (16, 64)
_LENGTHS = ("start", "stride", "width")  # the fields of a tile that decide its alignment
_SPELLING = OPERATORS | {
    "invert": "{0} == 0",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sign": "({0} > 0).to(real) - ({0} < 0).to(real)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "round_to": "round_{1}({0}).to(real)",
}
# The offset of each kind of operand, and which of its elements exist.
_PLACE = {
    "scattered": ("start + row * stride + column", "inside"),
    "gathered": ("(first + row) * width + column", "inside"),
    "stack": ("(first + row) * width + column", "inside"),
    "row": ("first + row", "row < height"),
    "column": ("item * width + column", "column < width"),
    "item": ("item", None),
    "uniform": ("0", None),
    "rows": ("first + row", "row < height"),
    "columns": ("tile * width + column", "column < width"),
    "all": ("tile", None),
}
# Triton's interpreter truncates to bfloat16 where a GPU rounds, so the rounding is spelled out.
_PRELUDE = """\
import triton
import triton.language as tl

@triton.jit
def round_float16(x):
    return x.to(tl.float16).to(tl.float32)

@triton.jit
def round_bfloat16(x):
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
"""


def tile_height(columns: int) -> int:
    return _MATRIX_BLOCK[0]


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Launcher:
    try:
        function = define(kernel)
        # A launch with no tile compiles now, while a failure can still take the eager path.
        _launch(function, Grid.flat([1], device), 0, [0] * len(kernel.direct), tiles=0)
    except Exception as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise Unfusable(f"Triton cannot be used: {reason}") from error
    return functools.partial(_launch, function)


def define(kernel: Kernel) -> Any:
    """The Triton function, `kernel(tiles, *arguments)`."""
    text = source(kernel)
    name = f"talweg_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)  # Triton reads it there
    names: dict[str, Any] = {"__name__": name}
    exec(compile(text, name, "exec"), names)
    return names["kernel"]


def source(kernel: Kernel) -> str:
    """Each program sweeps its tile with 128-bit accesses if it is aligned, or element by element.

    Each tile is checked, so a gradient at an odd place in DDP's bucket slows only itself.
    """
    names = arguments(kernel)
    constants = ", ".join(f"{name}: tl.constexpr" for name in ("BYTES", "RUN", "COLUMNS"))
    sweep = ["@triton.jit", f"def sweep({_passed(kernel)}, {constants}):", *indent(_sweep(kernel))]
    # Triton would otherwise compile again, in mid-step, for an address with other low bits.
    main = [
        f"@triton.jit(do_not_specialize={names})",
        f"def kernel(tiles, {', '.join(f'{name}: tl.int64' for name in names)}):",
        *indent(_choose_sweep(kernel)),
    ]
    return "\n".join([_PRELUDE, *sweep, "", *main, ""])


def arguments(kernel: Kernel) -> list[str]:
    """The whole numbers that follow the tiles: how many there are, and then addresses."""
    return ["count", "table_address", *(f"address{index}" for index in kernel.direct)]


def _passed(kernel: Kernel) -> str:
    """What `kernel` hands to `sweep`."""
    return ", ".join(["tiles, tile, table, tensors", *arguments(kernel)[2:]])


def _choose_sweep(kernel: Kernel) -> list[str]:
    """A tile is aligned if every row of every operand is a whole number of 128-bit words."""
    swept = _swept(kernel)
    halves = any(kernel.operands[index].dtype in ("float16", "bfloat16") for index in swept)
    run, (_, columns) = 8 if halves else 4, _block(kernel)
    addresses = " | ".join(_address(kernel, index) for index in swept) or "0"
    lengths = " | ".join(map(_field, _LENGTHS))
    return [
        "tile = tl.program_id(0).to(tl.int64)",
        "if tile < count:",
        "    table = table_address.to(tl.int64).to(tl.pointer_type(tl.int64))",
        "    tensors = tl.load(table)",
        f"    tensor = {_field('tensor')}",
        f"    if (({addresses}) % 16 == 0) & (({lengths}) % {run} == 0):",
        f"        sweep({_passed(kernel)}, 16, {run}, {columns})",
        "    else:",
        f"        sweep({_passed(kernel)}, 1, 1, {columns // 2})",  # more would cost registers
    ]


def _sweep(kernel: Kernel) -> list[str]:
    """The compiler is told that addresses are multiples of `BYTES`, and lengths of `RUN`."""
    rows, _ = _block(kernel)
    before = [f"real: tl.constexpr = tl.{kernel.dtype}", "number_stride = tl.load(table + 1)"]
    for name in TILE_FIELDS:
        before.append(f"{name} = {_field(name)}" + " // RUN * RUN" * (name in _LENGTHS))
    before += [f"row = tl.arange(0, {rows})[:, None]", "done = width * 0"]
    for index, (_, dtype) in enumerate(kernel.operands):
        element = "int8" if dtype == "bool" else dtype
        before.append(f"p{index} = {_address(kernel, index)}.to(tl.pointer_type(tl.{element}))")
    before += [f"p{index} = tl.multiple_of(p{index}, BYTES)" for index in _swept(kernel)]
    loop = ["column = done + tl.arange(0, COLUMNS)[None, :]", "done += COLUMNS"]
    loop.append("inside = (row < height) & (column < width)")
    for index, line in enumerate(kernel.lines):
        (loop if kernel.level(line) == 3 else before).append(f"v{index} = {_value(kernel, line)}")
    after = []
    for write in kernel.writes:
        name = f"sum{write.operand}"
        if write.how in ("rows", "all"):
            before.append(f"{name} = tl.zeros(({rows}, COLUMNS), real)")
            loop.append(f"{name} += tl.where(inside, v{write.line}, 0)")
            total = f"tl.sum({name})" if write.how == "all" else f"tl.sum({name}, 1)[:, None]"
            after.append(_store(write.operand, write.how, total))
        else:
            loop.append(_write(kernel, write))
    return [*before, "while done < width:", *indent(loop), *after]


def _block(kernel: Kernel) -> tuple[int, int]:
    return _FLAT_BLOCK if kernel.flat else _MATRIX_BLOCK


def _swept(kernel: Kernel) -> list[int]:
    """The operands that are read or written along a row."""
    sums = {write.operand: write.how for write in kernel.writes if write.how != "store"}
    places = (_PLACE[sums.get(index, kind)] for index, (kind, _) in enumerate(kernel.operands))
    return [index for index, (offset, _) in enumerate(places) if "column" in offset]


def _field(name: str) -> str:
    return f"tl.load(tiles + tile * {len(TILE_FIELDS)} + {TILE_FIELDS.index(name)})"


def _address(kernel: Kernel, operand: int) -> str:
    if operand in kernel.direct:
        return f"address{operand}.to(tl.int64)"
    return f"tl.load(table + {address_word(kernel.scattered.index(operand))})"


def _launch(
    function: Any, grid: Grid, table: int, operands: Sequence[int], tiles: int | None = None
) -> None:
    count = len(grid.tiles) if tiles is None else tiles
    device = grid.stack.device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        function[(len(grid.tiles),)](grid.on_device, count, table, *operands)


def _value(kernel: Kernel, line: Line) -> str:
    if line.op == "number":
        index, logical = line.static
        word = number_word(len(kernel.scattered), index)
        value = f"tl.load(table + {word}).to(tl.float64, bitcast=True)"
    elif line.op == "load":
        kind, dtype = kernel.operands[line.static[0]]
        (offset, mask), logical = _PLACE[kind], dtype == "bool"
        value = f"tl.load(p{line.static[0]} + {offset}, {mask})"
    elif line.op in _SPELLING:
        return _SPELLING[line.op].format(*(f"v{arg}" for arg in line.args), *line.static)
    else:
        raise Unfusable(f"the rule uses {line.op}")
    return f"{value} != 0" if logical else f"{value}.to(real)"


def _write(kernel: Kernel, write: Write) -> str:
    value, (kind, dtype) = f"v{write.line}", kernel.operands[write.operand]
    if write.how == "columns":
        return _store(write.operand, "columns", f"tl.sum(tl.where(inside, {value}, 0), 0)[None, :]")
    return _store(write.operand, kind, f"round_bfloat16({value})" if dtype == "bfloat16" else value)


def _store(operand: int, place: str, value: str) -> str:
    offset, mask = _PLACE[place]
    return f"tl.store(p{operand} + {offset}, {value}, {mask})"
