"""Spells a kernel as Python for Numba to compile, and runs it on torch's threads."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import torch

from talweg.ops.strips import BY_INDEX, STRIP
from talweg.torch._kernels import native, threads
from talweg.torch._kernels.kernel import (
    TILE_ELEMENTS,
    TILE_FIELDS,
    Grid,
    Kernel,
    Launcher,
    Level,
    Write,
)
from talweg.torch._kernels.spelling import FIRST_STRIP, OPERATORS, indent
from talweg.torch._kernels.tables import address_word, number_word
from talweg.torch._kernels.trace import LOGICAL

NAME = "Numba"

_ELEMENTS_PER_THREAD = 32_768  # fewer are done before another thread has woken up
_CACHE_LINE, _PREFETCH_DISTANCE = 64, 2 * STRIP  # in bytes, and in elements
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
    "round_between": "nearest(at_most(at_least({0}, real({1})), real({2})))",
    "round_to_bfloat16": "real(cut_to_bfloat16({0}, {1} * real(65535) + real(32767.5)))",
    "power_of_two": "at_least(exponent_alone({0}), real({1}))",
    "noise": "real(noise(seed{index} + skipped, j))",
    "strip_max": "real(from_bits(largest{index}))",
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
_CUTS = ("sqrt", "round_to")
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
    """The source of a kernel's function, which each thread runs until no tile is left to claim.

    Its argument is a block of words: the next tile to claim, the number of tiles, their address,
    the table's, and those of the direct operands.
    """
    levels, code = kernel.levels(), _Code()
    for index, line in enumerate(kernel.lines):
        if levels[index] < Level.STRIP:
            code.before[levels[index]].append(_assignment(kernel, index))
        if line.op == "noise":
            seed = f"int64(numbers[{number_word(len(kernel.scattered), line.static[0])}])"
            first = _PLACE["scattered" if kernel.flat else "stack"]
            code.before[Level.ROW].append(f"seed{index} = {seed} + ({first}) * {BY_INDEX}")
    _add_pointers(kernel, code)
    _add_sums(kernel, code)
    if kernel.has_strips:
        along_row = _strip_by_strip(kernel, code)
    else:
        inner = [index for index, level in enumerate(levels) if level == Level.ELEMENT]
        statements = _statements(kernel, inner, kernel.writes)
        along_row = ["skipped = 0", "for i in range(width):", *indent(["j = i", *statements])]
    row = [*code.before[Level.ROW], *along_row, *code.after[Level.ROW]]
    tile = [
        *_tile_fields(),
        *code.before[Level.TILE],
        "for row in range(height):",
        *indent(row),
        *code.after[Level.TILE],
    ]
    body = [
        "mode = flush_denormals()",
        "table, numbers = pointer_int64(block[3], 0), pointer_float64(block[3], 0)",
        "tensors, number_stride = table[0], table[1]",
        *code.before[Level.LAUNCH],
        "tile = claim(block)",
        "while tile < block[1]:",
        *indent([*tile, "tile = claim(block)"]),
    ]
    lines = [f"real = {kernel.dtype}", "def kernel(block):", *indent([*body, "restore(mode)"])]
    return "\n".join(lines) + "\n"


class _Code:
    """The statements that come before and after the loop of each level."""

    def __init__(self) -> None:
        self.before: dict[Level, list[str]] = defaultdict(list)
        self.after: dict[Level, list[str]] = defaultdict(list)


def _add_pointers(kernel: Kernel, code: _Code) -> None:
    sums = {write.operand: write.how for write in kernel.writes if write.how != "store"}
    for index, (kind, dtype, by_strip) in enumerate(kernel.operands):
        if kind == "scattered":
            address = f"table[{address_word(kernel.scattered.index(index))}]"
        else:
            address = f"block[{4 + kernel.direct.index(index)}]"
        place = FIRST_STRIP[kind] if by_strip else _PLACE[sums.get(index, kind)]
        level = Level.LAUNCH if kind == "uniform" else Level.ROW if "row" in place else Level.TILE
        code.before[level].insert(0, f"p{index} = pointer_{dtype}({address}, {place})")


def _add_sums(kernel: Kernel, code: _Code) -> None:
    for how, operand, _ in kernel.writes:
        name, total = f"sum{operand}", f"total{operand}"
        if how in ("rows", "all"):
            code.before[Level.ROW].append(f"{name} = real(0)")
            end = f"{total} += {name}" if how == "all" else f"p{operand}[0] = {name}"
            code.after[Level.ROW].append(end)
        if how == "all":
            code.before[Level.TILE].append(f"{total} = 0.0")
            code.after[Level.TILE].append(f"p{operand}[0] = {total}")


def _strip_by_strip(kernel: Kernel, code: _Code) -> list[str]:
    """The code for a row of 8-bit state: several loops over each strip.

    The last loop does what needs the strip's largest values. What one loop takes from another waits
    on the stack, and so stays in the nearest cache.
    """
    lines, levels, late = kernel.lines, kernel.levels(), set[int]()
    for index, line in enumerate(lines):
        if line.op == "strip_max" or late.intersection(line.args):
            late.add(index)
    maxima = {i: line.args[0] for i, line in enumerate(lines) if line.op == "strip_max"}
    inner = {i for i, level in enumerate(levels) if level == Level.ELEMENT}
    writes: dict[tuple[bool, bool], list[Write]] = defaultdict(list)
    for write in kernel.writes:
        writes[kernel.operands[write.operand].by_strip, write.line in late].append(write)

    *early, last = [*_short_chains(kernel, inner - late), inner & late]
    results = {*maxima.values(), *(write.line for write in writes[False, False])}
    loops = [_Loop.of(kernel, x, results if x is early[-1] else set()) for x in early]
    loops.append(_Loop.of(kernel, last, set()))
    kept = set().union(*(loop.taken for loop in loops))
    code.before[Level.LAUNCH] += [f"kept{i} = strip_of_{kernel.dtype}()" for i in sorted(kept)]
    *bodies, after = (loop.statements(kernel, kept) for loop in loops)
    bodies[-1] += _statements(kernel, (), writes[False, False])
    bodies[-1] += [
        f"largest{i} = larger_bits(largest{i}, float32(v{x}))" for i, x in maxima.items()
    ]
    after += _statements(kernel, (), writes[False, True])

    def of_strip(is_late: bool) -> list[str]:
        chosen = (i for i, at in enumerate(levels) if at == Level.STRIP and (i in late) == is_late)
        return _statements(kernel, chosen, writes[True, is_late])

    def strip(length: str) -> list[str]:
        loop = [f"for j in range({length}):", f"    i = strip * {STRIP} + j"]
        return [
            f"skipped = strip * {STRIP * BY_INDEX}",
            *of_strip(is_late=False),
            *(f"largest{i} = int32(0)" for i in maxima),
            *(statement for body in bodies for statement in (*loop, *indent(body))),
            *(_prefetches(kernel) if late else ()),
            *of_strip(is_late=True),
            *([*loop, *indent(after)] if late else []),
        ]

    # A loop of a known length is a tenth quicker, so the short strip at the end has its own code.
    return [
        f"for strip in range(width // {STRIP}):",
        *indent(strip(str(STRIP))),
        f"for strip in range(width // {STRIP}, (width + {STRIP - 1}) // {STRIP}):",
        *indent(strip(f"width % {STRIP}")),
    ]


def _short_chains(kernel: Kernel, todo: set[int]) -> Iterator[set[int]]:
    """Divide these lines among several loops, cut before a root and before a rounding.

    In one long chain of slow operations, a core cannot reach the next elements while it waits.
    """
    lines = kernel.lines
    for op in _CUTS:
        after: set[int] = set()
        for index in sorted(todo):
            if lines[index].op == op or after.intersection(lines[index].args):
                after.add(index)
        # A turn has all that leads to the cut, and to the new slots, whose magnitudes are taken.
        before = {arg for i in todo if lines[i].op == op for arg in lines[i].args} - after
        before |= {lines[i].args[0] for i in todo - after if lines[i].op == "abs" and after}
        for index in sorted(todo, reverse=True):
            before |= set(kernel.lines[index].args if index in before else ())
        if before := before & todo:
            yield before
            todo = todo - before
    yield todo


class _Loop(NamedTuple):
    """The lines that one loop over a strip computes, and those `taken` from earlier loops."""

    lines: set[int]
    taken: set[int]

    @classmethod
    def of(cls, kernel: Kernel, own: set[int], results: set[int]) -> Self:
        """The loop for these lines. It redoes noise and absolute values, which is cheapest."""
        levels, lines = kernel.levels(), kernel.lines
        wanted = results | {arg for i in own for arg in lines[i].args}
        own = own | {i for i in wanted if lines[i].op in ("noise", "abs")}
        own = {i for i in own if levels[i] == Level.ELEMENT}
        wanted |= {arg for i in own for arg in lines[i].args}
        return cls(own, {i for i in wanted - own if levels[i] == Level.ELEMENT})

    def statements(self, kernel: Kernel, kept: set[int]) -> list[str]:
        loads = (
            f"v{i} = kept{i}[j]" + " != 0" * _is_logical(kernel, i) for i in sorted(self.taken)
        )
        stores = (f"kept{i}[j] = v{i}" for i in sorted(kept & self.lines))
        return [*loads, *_statements(kernel, sorted(self.lines), ()), *stores]


def _prefetches(kernel: Kernel) -> Iterator[str]:
    """Code that prefetches later strips during the last loop, when memory would lie idle."""
    for index, (kind, dtype, by_strip) in enumerate(kernel.operands):
        if kind in ("scattered", "gathered") and not by_strip:
            for offset in range(0, STRIP, _CACHE_LINE // getattr(torch, dtype).itemsize):
                yield f"prefetch(p{index}, strip * {STRIP} + {_PREFETCH_DISTANCE + offset})"


def _is_logical(kernel: Kernel, index: int) -> bool:
    op, args, static = kernel.lines[index]
    if op in ("load", "number"):
        return kernel.operands[static[0]].dtype == "bool" if op == "load" else static[1]
    return op in LOGICAL or (op == "where" and _is_logical(kernel, args[-1]))


def _tile_fields() -> Iterator[str]:
    yield f"fields = pointer_int64(block[2], tile * {len(TILE_FIELDS)})"
    for index, name in enumerate(TILE_FIELDS):
        yield f"{name} = fields[{index}]"


def _statements(kernel: Kernel, lines: Iterable[int], writes: Iterable[Write]) -> list[str]:
    return [*(_assignment(kernel, i) for i in lines), *(_write(kernel, x) for x in writes)]


def _assignment(kernel: Kernel, index: int) -> str:
    op, args, static = kernel.lines[index]
    if op == "number":
        value = f"numbers[{number_word(len(kernel.scattered), static[0])}]"
        value = f"{value} != 0" if static[1] else f"real({value})"
    elif op == "load":
        value = _load(kernel, static[0])
    else:
        value = SPELLING[op].format(*(f"v{arg}" for arg in args), *static, index=index)
    return f"v{index} = {value}"


def _element(kernel: Kernel, operand: int) -> str:
    kind, _, by_strip = kernel.operands[operand]
    return (
        f"p{operand}[{'strip' if by_strip else 0 if kind in ('uniform', 'item', 'row') else 'i'}]"
    )


def _load(kernel: Kernel, operand: int) -> str:
    value, dtype = _element(kernel, operand), kernel.operands[operand].dtype
    if dtype == "bool":
        return f"{value} != 0"
    value = f"widen_{dtype}({value})" if dtype in _HALVES else value
    return value if dtype == kernel.dtype else f"real({value})"


def _write(kernel: Kernel, write: Write) -> str:
    value, dtype = f"v{write.line}", kernel.operands[write.operand].dtype
    if write.how == "store" and kernel.is_rounded(write):
        return f"p{write.operand}[i] = top_half({value})"
    if write.how == "store":
        value = f"narrow_{dtype}({value})" if dtype in (*_HALVES, "int8", "uint8") else value
        return f"{_element(kernel, write.operand)} = {value}"
    if write.how == "columns":
        return f"p{write.operand}[i] += {value}"
    return f"sum{write.operand} = add_in_any_order(sum{write.operand}, {value})"
