"""Turns nodes of a trace into the interpreter's instructions for one block."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from talweg.torch._kernels import blas
from talweg.torch._kernels.fusion import Fusion
from talweg.torch._kernels.interpreter import BINARY, OPERATIONS, UNARY, WORDS, Place
from talweg.torch._kernels.trace import Unfusable

_SUPPORTED = {*UNARY, *BINARY, "input", "sum", "transpose", "matmul", "quadratic"}
_BAND = 64  # rows of a symmetric product that are computed together
_ALIGNMENT = 16  # elements: a cache line


class Matrix(NamedTuple):
    """One block's value of a node. A `transposed` one is a view of another."""

    place: Place
    rows: int
    columns: int
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        place = self.place._replace(
            row_stride=self.place.column_stride, column_stride=self.place.row_stride
        )
        return Matrix(place, self.columns, self.rows, not self.transposed)

    @property
    def stride(self) -> int:
        """From one row to the next, as it is stored."""
        return self.place.column_stride if self.transposed else self.place.row_stride

    def part(self, rows: range, columns: range) -> "Matrix":
        place = self.place
        offset = place.offset + rows.start * place.row_stride + columns.start * place.column_stride
        return Matrix(place._replace(offset=offset), len(rows), len(columns), self.transposed)


class Assembly:
    """The `code` that computes the `results` of a fusion's trace, or else `Unfusable`.

    A launch's arrays are the scratch memory, the `results`, and the `direct` inputs, in that order.
    Its table has the `scattered` inputs and the `numbers`.
    """

    def __init__(self, fusion: Fusion, results: Sequence[int]) -> None:
        self._fusion, self._nodes, self.results = fusion, fusion.nodes, list(results)
        self.direct: list[int] = []
        self.scattered: list[int] = []
        self.numbers: list[int] = []
        self.scratch = 0
        self._rows: list[list[int]] = []
        self._values: dict[int, Matrix] = {}
        self._free: dict[int, list[int]] = {}
        self._polynomial_in: dict[int, int] = {}
        last_use = self._last_uses()
        for index in sorted(last_use):
            self._check(index)
            self._values[index] = self._assemble(index)
            for done in (i for i, last in last_use.items() if last == index and i != index):
                self._release(done)
        self.code = np.array([row + [0] * (WORDS - len(row)) for row in self._rows], np.int64)
        self.operations = {OPERATIONS[row[0]] for row in self._rows}

    def _last_uses(self) -> dict[int, int]:
        """For each node that is needed, the last one that reads it, or reads a view of it."""
        last = dict.fromkeys(self.results, len(self._nodes))
        for index in reversed(range(len(self._nodes))):
            node = self._nodes[index]
            for arg in node.args if index in last and node.shape is not None else ():
                last[arg] = max(last.get(arg, 0), last[index] if node.op == "transpose" else index)
        return last

    def _check(self, index: int) -> None:
        node, weight = self._nodes[index], self._fusion.weights.get(index)
        if node.shape is None:
            return
        plain = (weight.dtype if weight else self._fusion.dtype(index)) == "float32"
        by_block = len(node.shape) == 3 and node.shape[0] == self._fusion.shape[0]
        if not (node.op in _SUPPORTED and plain and by_block) or 0 in self._summed_axes(index):
            raise Unfusable(f"the interpreter cannot run this {node.op}")

    def _summed_axes(self, index: int) -> Sequence[int]:
        return self._nodes[index].static[0] if self._nodes[index].op == "sum" else ()

    def _assemble(self, index: int) -> Matrix:
        node, weight = self._nodes[index], self._fusion.weights.get(index)
        if node.shape is None:
            out = self._allocate(1, 1)
            self._emit("number", out, parameters=[_position(self.numbers, index)])
            return out
        size, args = node.shape[1:], [self._values[arg] for arg in node.args]
        if node.op == "input" and not (weight and weight.kind == "scattered"):
            return _stacked(1 + len(self.results) + _position(self.direct, index), *size)
        if node.op == "transpose" and index not in self.results:
            return args[0].T
        is_result = index in self.results
        out = _stacked(1 + self.results.index(index), *size) if is_result else self._allocate(*size)
        if node.op == "input":
            self._emit("load", out, parameters=[_position(self.scattered, index)])
        elif node.op == "transpose":
            self._emit("copy", out, args[0].T)
        elif node.op == "matmul":
            self._product(out, *args, symmetric=self._note_symmetry(index))
        elif node.op == "quadratic":
            self._quadratic(out, args[0], *node.static, symmetric=self._note_symmetry(index))
        elif node.op == "sum":
            self._sum(out, self._upright(args[0]), self._summed_axes(index))
        else:
            self._note_symmetry(index)
            self._pointwise(node.op, out, list(map(self._upright, args)))
        return out

    def _note_symmetry(self, index: int) -> bool:
        """Whether a node is a polynomial in some XXᵀ or XᵀX.

        Those in the same one commute, so their products are symmetric too.
        """
        op, args = self._nodes[index][:2]
        matrices = [i for i in args if (self._nodes[i].shape or (1, 1))[-2:] != (1, 1)]
        roots = {self._polynomial_in.get(i) for i in matrices}
        scaled = op == "mul" and len(matrices) == 1
        if op == "matmul" and any(
            self._nodes[a][:2] == ("transpose", (b,)) for a, b in (args, args[::-1])
        ):
            self._polynomial_in[index] = index
        elif (scaled or op in ("matmul", "quadratic")) and len(roots) == 1 and None not in roots:
            self._polynomial_in[index] = self._polynomial_in[matrices[0]]
        return index in self._polynomial_in

    def _product(
        self,
        out: Matrix,
        a: Matrix,
        b: Matrix,
        *,
        symmetric: bool,
        scale: float = 1,
        keep: float = 0,
    ) -> None:
        """Emit a matrix product. A symmetric one is computed up to the diagonal, and mirrored."""
        bands, depth = max(out.rows // _BAND, 1) if symmetric else 1, range(a.columns)
        edges = [out.rows * band // bands for band in range(bands + 1)]
        for start, stop in itertools.pairwise(edges):
            rows, columns = range(start, stop), range(stop if symmetric else out.columns)
            words = blas.arguments(
                (a.transposed, b.transposed),
                (len(rows), len(columns), len(depth)),
                (a.stride, b.stride, out.stride),
                scale,
                keep,
            )
            parts = out.part(rows, columns), a.part(rows, depth), b.part(depth, columns)
            self._emit("product", *parts, parameters=words)
            if start:
                self._emit("copy", out.part(range(start), rows), out.part(rows, range(start)).T)

    def _quadratic(
        self, out: Matrix, x: Matrix, a: float, b: float, c: float, *, symmetric: bool
    ) -> None:
        self._emit("copy", out, x)
        self._product(out, x, x, symmetric=symmetric, scale=c, keep=b)
        self._emit("add_to_diagonal", out, parameters=[blas.bits(a)])

    def _sum(self, out: Matrix, x: Matrix, axes: Sequence[int]) -> None:
        if len(axes) == 2:
            self._sum(by_row := self._allocate(x.rows, 1), x, [2])
            x, axes = _flat(by_row), [2]
        total = out.place._replace(row_stride=1 if axes[0] == 2 else 0)
        self._emit("sum_rows" if axes[0] == 2 else "sum_columns", x._replace(place=total), x)

    def _pointwise(self, op: str, out: Matrix, args: Sequence[Matrix]) -> None:
        """Emit a pointwise operation, as one long row where no operand is broadcast by line."""
        if all(x[1:3] in (out[1:3], (1, 1)) for x in args):
            out, args = _flat(out), list(map(_flat, args))
        self._emit(op, out, *map(_broadcast, args))

    def _upright(self, x: Matrix) -> Matrix:
        """The matrix with its rows contiguous, which takes a copy if it is transposed."""
        if x.transposed:
            self._emit("copy", copy := self._allocate(x.rows, x.columns), x)
        return copy if x.transposed else x

    def _emit(self, op: str, out: Matrix, *args: Matrix, parameters: Sequence[int] = ()) -> None:
        places = [x.place for x in (out, *args)] + [Place()] * (2 - len(args))
        head = OPERATIONS.index(op), out.rows, out.columns
        self._rows.append([*head, *itertools.chain(*places), *parameters])

    def _allocate(self, rows: int, columns: int) -> Matrix:
        """Take scratch memory, first what was released last, since that is still in the cache."""
        if free := self._free.get(rows * columns):
            offset = free.pop()
        else:
            offset = self.scratch
            self.scratch += -(-rows * columns // _ALIGNMENT) * _ALIGNMENT
        return Matrix(Place(0, offset, 0, columns, 1), rows, columns)

    def _release(self, index: int) -> None:
        x = self._values[index]
        if x.place.array == 0 and self._nodes[index].op != "transpose":
            self._free.setdefault(x.rows * x.columns, []).append(x.place.offset)


def _stacked(array: int, rows: int, columns: int) -> Matrix:
    return Matrix(Place(array, 0, rows * columns, columns, 1), rows, columns)


def _flat(x: Matrix) -> Matrix:
    return Matrix(x.place, 1, x.rows * x.columns)


def _broadcast(x: Matrix) -> Matrix:
    """The matrix with a stride of 0 on each axis of length 1, so that it repeats along it."""
    strides = {"row_stride": x.stride * (x.rows > 1), "column_stride": int(x.columns > 1)}
    return x._replace(place=x.place._replace(**strides))


def _position(known: list[int], index: int) -> int:
    known.append(index)
    return len(known) - 1
