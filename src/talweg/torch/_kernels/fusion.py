"""Cuts a trace into kernels, and the operations that run between them.

Pointwise operations on arrays of the full shape are fused, and so are the sums of their results.
Anything else runs as a torch operation. A kernel recomputes what it needs rather than have an
earlier one store it, and only the last kernel writes to parameters and state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from talweg.layout import Shape
from talweg.torch._kernels.kernel import How, Kernel, Kind, Line, Operand, Write
from talweg.torch._kernels.trace import POINTWISE, Trace, Unfusable


class Call(NamedTuple):
    """A kernel, with the node behind each of its numbers and operands, and those it makes."""

    kernel: Kernel
    numbers: list[int]
    operands: list[int]
    scattered: list[int]
    makes: dict[int, How]


class Fusion:
    """The order of work for a trace whose `outputs` map input nodes to their new values.

    `steps` are nodes and calls that write nothing. They are followed by the matrix products that
    accumulate `in_place`, the `last` call, and the `copies` of results smaller than `shape`.
    `weights` are the inputs that only kernels can read, in their own types: see `Operand`.
    The last call also sums each of the nodes that are `measured`, tile by tile.
    """

    def __init__(
        self,
        trace: Trace,
        shape: Shape,
        weights: Mapping[int, Operand],
        outputs: Mapping[int, int],
        measured: Sequence[int] = (),
    ) -> None:
        self.trace, self.nodes, self.shape, self.weights = trace, trace.nodes, shape, weights
        outputs = {old: new for old, new in outputs.items() if old != new}
        self.measured, users = measured, self._users([*outputs.values(), *measured])
        self._inlined = self._cheap_to_inline(users, set(outputs.values()))
        self.inputs = [i for i in {*users, *outputs} if self.nodes[i].op == "input"]
        self.in_place = [new for old, new in outputs.items() if self._adds_to(old, new, users)]
        rest = {old: new for old, new in outputs.items() if new not in self.in_place}
        self.copies = {old: new for old, new in rest.items() if self.nodes[old].shape != shape}
        self.steps: list[int | Call] = []
        self._stored: set[int] = set()
        self._order(users)
        overwrites = {old: new for old, new in rest.items() if old not in self.copies}
        self.last = self._call({}, overwrites, measured)

    def _users(self, results: Sequence[int]) -> dict[int, list[int]]:
        """The nodes that matter, in order, each with those that read it."""
        users: dict[int, list[int]] = {index: [] for index in results}
        for index in reversed(range(len(self.nodes))):
            for arg in self.nodes[index].args if index in users else ():
                users.setdefault(arg, []).append(index)
        return dict(sorted(users.items()))

    def _adds_to(self, old: int, new: int, users: Mapping[int, list[int]]) -> bool:
        """Whether `new` is a product added to `old`, and nothing else needs either."""
        op, args = self.nodes[new][:2]
        if op != "gram_add" or args[0] != old or users[old] != [new] or users[new]:
            return False
        return len(self.shape) == 3 and all(self.nodes[arg].shape is None for arg in args[2:])

    def _cheap_to_inline(self, users: Mapping[int, list[int]], outputs: set[int]) -> set[int]:
        """Pointwise nodes with one value a row or fewer, which only kernels read."""
        inlined: set[int] = set()
        for index, readers in reversed(list(users.items())):
            op, _, _, shape = self.nodes[index][:4]
            cheap = op in POINTWISE and shape and shape[-1] == 1 and index not in outputs
            if cheap and all(i in inlined or self._is_full(i) for i in readers):
                inlined.add(index)
        return inlined

    def _is_full(self, index: int) -> bool:
        return self.nodes[index].op in POINTWISE and self.nodes[index].shape == self.shape

    def is_fused(self, index: int) -> bool:
        """Whether the node exists only inside kernels, unless one stores it."""
        return index in self.weights or index in self._inlined or self._is_full(index)

    def _sum(self, index: int) -> How | None:
        node, rank = self.nodes[index], len(self.shape)
        if node.op != "sum" or node.half or self.nodes[node.args[0]].shape != self.shape:
            return None
        kinds: dict[Shape, How] = {(rank - 1,): "rows", (rank - 2,): "columns"}
        kinds[rank - 2, rank - 1] = "all"
        return kinds.get(node.static[0])

    def _order(self, users: Mapping[int, list[int]]) -> None:
        """Run each node as early as it can. `inside` and `outside` count the kernels before it."""
        inside: dict[int, int] = {}
        outside: dict[int, int] = {}
        between: dict[int, list[int]] = {}
        makes: dict[int, dict[int, How]] = {}
        for index, readers in users.items():
            args = self.nodes[index].args
            if (how := self._sum(index)) or self.is_fused(index):
                stage = max((inside[arg] for arg in args), default=0)
                inside[index], outside[index] = stage + bool(how), stage + 1
                if how or not all(self.is_fused(i) or self._sum(i) for i in readers):
                    makes.setdefault(stage, {})[index] = how or "store"
            else:
                inside[index] = outside[index] = max((outside[arg] for arg in args), default=0)
                if self.nodes[index].op != "input" and index not in self.in_place:
                    between.setdefault(outside[index], []).append(index)
        if makes and self.trace.flat:
            raise Unfusable("the rule is not element-wise, but has no view")
        for stage in range(max(outside.values()) + 1):
            self.steps += between.get(stage, [])
            if stage in makes:
                self.steps.append(self._call(makes[stage], {}))
                self._stored |= makes[stage].keys()

    def _call(
        self, makes: dict[int, How], overwrites: Mapping[int, int], measured: Sequence[int] = ()
    ) -> Call:
        writer = _Writer(self, self._stored)
        for old, new in overwrites.items():
            writer.writes.append(Write("store", writer.source(old), writer.line(new)))
        for index, how in makes.items():
            line = writer.line(index if how == "store" else self.nodes[index].args[0])
            operand = Operand("stack" if how == "store" else "sums", self.dtype(index))
            writer.writes.append(Write(how, writer.operand(index, operand), line))
        for place, index in enumerate(measured):  # their sums are no nodes, and count from -1
            sums = writer.operand(~place, Operand("sums", self.trace.work))
            writer.writes.append(Write("all", sums, writer.line(index)))
        operands = tuple(operand for _, operand in writer.operands)
        parts = len(writer.numbers), tuple(writer.lines), tuple(writer.writes)
        kernel = Kernel(self.trace.work, self.trace.flat, operands, *parts)
        nodes = [index for index, _ in writer.operands]
        return Call(kernel, writer.numbers, nodes, [nodes[i] for i in kernel.scattered], makes)

    def dtype(self, index: int) -> str:
        return self.trace.dtype_of(index)


@dataclass
class _Writer:
    """Collects the lines of one kernel."""

    fusion: Fusion
    stored: set[int]
    numbers: list[int] = field(default_factory=list)
    operands: list[tuple[int, Operand]] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    done: dict[int, int] = field(default_factory=dict)

    def line(self, index: int) -> int:
        node = self.fusion.nodes[index]
        if node.op == "astype" and not node.half and self._is_computed(index):
            return self.line(node.args[0])  # a kernel widens whatever it loads
        if index not in self.done:
            self.lines.append(self._spell(index))
            self.done[index] = len(self.lines) - 1
        return self.done[index]

    def _spell(self, index: int) -> Line:
        node = self.fusion.nodes[index]
        if node.shape is None:
            self.numbers.append(index)
            return Line("number", (), (len(self.numbers) - 1, node.logical))
        if node.op == "noise":  # its seed is a whole number, which the working type would round
            self.numbers.append(node.args[0])
            return Line("noise", (), (len(self.numbers) - 1,))
        if self._is_computed(index):
            op = "round_to" if node.op == "astype" else node.op
            return Line(op, tuple(map(self.line, node.args)), node.static)
        return Line("load", (), (self.source(index),))

    def _is_computed(self, index: int) -> bool:
        """Whether this kernel computes the node, and does not load it."""
        fused = self.fusion.nodes[index].op != "input" and self.fusion.is_fused(index)
        return fused and index not in self.stored

    def source(self, index: int) -> int:
        """The operand that holds a node."""
        fusion = self.fusion
        if index in fusion.weights:
            return self.operand(index, fusion.weights[index])
        kind = _kind(fusion.nodes[index].shape or (), fusion.shape)
        return self.operand(index, Operand(kind, fusion.dtype(index)))

    def operand(self, index: int, operand: Operand) -> int:
        if (index, operand) not in self.operands:
            self.operands.append((index, operand))
        return self.operands.index((index, operand))


def _kind(shape: Shape, full: Shape) -> Kind:
    if shape in ((), full):
        return "stack" if shape else "uniform"
    rows, columns = (1, *shape)[-2:]
    if rows > 1:
        return "stack" if columns > 1 else "row"
    return "column" if columns > 1 else "item"
