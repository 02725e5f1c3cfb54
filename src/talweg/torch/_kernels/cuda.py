"""Spells a kernel for Triton: one program a tile."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from talweg.ops.strips import BY_INDEX, STRIP
from talweg.torch._kernels.kernel import TILE_FIELDS, Grid, Kernel, Launcher, Level, Line, Write
from talweg.torch._kernels.spelling import FIRST_STRIP, OPERATORS, indent
from talweg.torch._kernels.tables import address_word, number_word
from talweg.torch._kernels.trace import Unfusable

NAME = "Triton"

# Rows and columns at a time: eight elements for each of a program's 128 threads. Sixteen spill.
_FLAT_BLOCK, _MATRIX_BLOCK = (1, 1024), (16, 64)
_LENGTHS = ("start", "stride", "width")  # the fields of a tile that decide its alignment
_NARROW = ("float16", "bfloat16", "int8", "uint8")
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
    "round_between": "tl.floor(tl.minimum(tl.maximum({0}, {1}), {2}) + 0.5)",
    "round_to_bfloat16": "cut_to_bfloat16({0}, {1} * 65535 + 32767.5).to(real)",
    "power_of_two": "tl.maximum(exponent_alone({0}), {1})",
    "strip_max": "tl.max(tl.where(inside & ({0} > 0), {0}, 0), 1)[:, None]",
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

@triton.jit
def cut_to_bfloat16(x, added):
    bits = x.to(tl.float32).to(tl.int32, bitcast=True) + added.to(tl.int32)
    return tl.where(x == x, (bits >> 16 << 16).to(tl.float32, bitcast=True), x)

@triton.jit
def exponent_alone(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
"""


def tile_height(columns: int) -> int:
    return _MATRIX_BLOCK[0]


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Launcher:
    try:
        launch = functools.partial(_launch, define(kernel), warps(kernel))
        # A launch with no tile compiles now, while a failure can still take the eager path.
        launch(Grid.flat([1], device), 0, [0] * len(kernel.direct), tiles=0)
    except Exception as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise Unfusable(f"Triton cannot be used: {reason}") from error
    return launch


def warps(kernel: Kernel) -> int:
    """How many warps a program has, so that each thread takes eight elements at a time."""
    return 8 if kernel.has_strips and not kernel.flat else 4


def define(kernel: Kernel) -> Any:
    """The Triton function, `kernel(tiles, *arguments)`."""
    text = source(kernel)
    name = f"talweg_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)  # Triton reads it there
    names: dict[str, Any] = {"__name__": name}
    exec(compile(text, name, "exec"), names)
    return names["kernel"]


def source(kernel: Kernel) -> str:
    """The source of a kernel for Triton.

    Each program sweeps its tile with 128-bit accesses if it is aligned, or else element by element.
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
    """The code that picks a tile's sweep, by whether its rows are whole wide accesses."""
    swept = _swept(kernel)
    narrow = any(kernel.operands[index].dtype in _NARROW for index in swept)
    run, (_, columns) = 8 if narrow else 4, _block(kernel)
    fewer = max(columns // 2, STRIP * kernel.has_strips)  # more would cost registers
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
        f"        sweep({_passed(kernel)}, 1, 1, {fewer})",
    ]


def _sweep(kernel: Kernel) -> list[str]:
    """The code that walks a tile. Addresses are multiples of `BYTES`, and lengths of `RUN`."""
    rows, _ = _block(kernel)
    before = [f"real: tl.constexpr = tl.{kernel.dtype}", "number_stride = tl.load(table + 1)"]
    for name in TILE_FIELDS:
        before.append(f"{name} = {_field(name)}" + " // RUN * RUN" * (name in _LENGTHS))
    before += [f"row = tl.arange(0, {rows})[:, None]", "done = width * 0"]
    for index, (_, dtype, _) in enumerate(kernel.operands):
        element = "int8" if dtype == "bool" else dtype
        before.append(f"p{index} = {_address(kernel, index)}.to(tl.pointer_type(tl.{element}))")
    before += [f"p{index} = tl.multiple_of(p{index}, BYTES)" for index in _swept(kernel)]
    loop, shape = ["column = done + tl.arange(0, COLUMNS)[None, :]"], f"({rows}, COLUMNS)"
    if kernel.has_strips:  # each line of the block is then one strip
        within, strips = f"tl.arange(0, {STRIP})[None, :]", f"COLUMNS // {STRIP}"
        loop = [
            f"strip = done // {STRIP} + tl.arange(0, {strips})[:, None]",
            f"column = strip * {STRIP} + {within}",
        ]
        shape = f"({rows} * {strips}, {STRIP})"
    loop += ["done += COLUMNS", "inside = (row < height) & (column < width)"]
    for index, (line, level) in enumerate(zip(kernel.lines, kernel.levels(), strict=True)):
        (loop if level >= Level.STRIP else before).append(f"v{index} = {_value(kernel, line)}")
    after = []
    for write in kernel.writes:
        name = f"sum{write.operand}"
        if write.how in ("rows", "all"):
            before.append(f"{name} = tl.zeros({shape}, real)")
            loop.append(f"{name} += tl.where(inside, v{write.line}, 0)")
            total = f"tl.sum({name})" if write.how == "all" else f"tl.sum({name}, 1)[:, None]"
            after.append(_store(kernel, write.operand, total))
        else:
            loop.append(_write(kernel, write))
    return [*before, "while done < width:", *indent(loop), *after]


def _block(kernel: Kernel) -> tuple[int, int]:
    if kernel.flat:
        return _FLAT_BLOCK
    return (_MATRIX_BLOCK[0], STRIP) if kernel.has_strips else _MATRIX_BLOCK


def _place(kernel: Kernel, operand: int) -> tuple[str, str | None]:
    kind, _, by_strip = kernel.operands[operand]
    if by_strip:
        return f"{FIRST_STRIP[kind]} + strip", f"(row < height) & (strip * {STRIP} < width)"
    sums = (write.how for write in kernel.writes if write.operand == operand)
    return _PLACE[next(sums) if kind == "sums" else kind]


def _swept(kernel: Kernel) -> list[int]:
    """The operands that are read or written along a row."""
    return [i for i in range(len(kernel.operands)) if "column" in _place(kernel, i)[0]]


def _field(name: str) -> str:
    return f"tl.load(tiles + tile * {len(TILE_FIELDS)} + {TILE_FIELDS.index(name)})"


def _address(kernel: Kernel, operand: int) -> str:
    if operand in kernel.direct:
        return f"address{operand}.to(tl.int64)"
    return f"tl.load(table + {address_word(kernel.scattered.index(operand))})"


def _launch(
    function: Any,
    warps: int,
    grid: Grid,
    table: int,
    operands: Sequence[int],
    tiles: int | None = None,
) -> None:
    count = len(grid.tiles) if tiles is None else tiles
    device = grid.stack.device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        function[(len(grid.tiles),)](grid.on_device, count, table, *operands, num_warps=warps)


def _value(kernel: Kernel, line: Line) -> str:
    if line.op == "number":
        value, logical = _number(kernel, line.static[0]), line.static[1]
    elif line.op == "noise":
        seed = f"{_number(kernel, line.static[0])}.to(tl.int32)"
        index, _ = _PLACE["scattered" if kernel.flat else "stack"]
        return f"({seed} + ({index}).to(tl.int32) * {BY_INDEX}).to(real) * {2.0**-32}"
    elif line.op == "load":
        offset, mask = _place(kernel, line.static[0])
        value = f"tl.load(p{line.static[0]} + {offset}, {mask})"
        logical = kernel.operands[line.static[0]].dtype == "bool"
    elif line.op in _SPELLING:
        return _SPELLING[line.op].format(*(f"v{arg}" for arg in line.args), *line.static)
    else:
        raise Unfusable(f"the rule uses {line.op}")
    return f"{value} != 0" if logical else f"{value}.to(real)"


def _number(kernel: Kernel, index: int) -> str:
    word = number_word(len(kernel.scattered), index)
    return f"tl.load(table + {word}).to(tl.float64, bitcast=True)"


def _write(kernel: Kernel, write: Write) -> str:
    value = f"v{write.line}"
    if write.how == "columns":
        value = f"tl.sum(tl.where(inside, {value}, 0), 0)[None, :]"
    elif kernel.operands[write.operand].dtype == "bfloat16" and not kernel.is_rounded(write):
        value = f"round_bfloat16({value})"
    return _store(kernel, write.operand, value)


def _store(kernel: Kernel, operand: int, value: str) -> str:
    offset, mask = _place(kernel, operand)
    return f"tl.store(p{operand} + {offset}, {value}, {mask})"
