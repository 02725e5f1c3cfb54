"""Records arithmetic as straight-line code, by running it on stand-ins for the arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import numpy as np

from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.ops.base import Axes

LOGICAL = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "invert"})
POINTWISE = LOGICAL | {"add", "sub", "mul", "truediv", "neg", "abs", "pow", "sqrt", "exp", "log"}
POINTWISE |= {"sign", "maximum", "minimum", "where", "round_to", "astype"}
POINTWISE |= {"round_between", "round_to_bfloat16", "power_of_two", "noise", "strip_max"}
"""The operations that a kernel can hold, by their names in `operator` or in the namespace."""


class Unfusable(Exception):
    """Why something has to take the eager path."""


class Node(NamedTuple):
    """One operation on earlier nodes. A number that the host knows has no `shape`.

    A `half` node is stored as float16. Inside a kernel it has the working type, as all values do.
    """

    op: str
    args: tuple[int, ...]
    static: tuple[Any, ...]
    shape: Shape | None
    logical: bool = False
    half: bool = False


def _operator(op: str, reflected: bool = False) -> Callable[..., "Tracer"]:
    def method(self: "Tracer", *others: Array) -> "Tracer":
        return self.trace.pointwise(op, *((*others, self) if reflected else (self, *others)))

    return method


class Tracer:
    """Stands in for an array or a number."""

    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators

    def __init__(self, trace: "Trace", index: int) -> None:
        self.trace, self.index = trace, index

    @property
    def shape(self) -> Shape:
        if self.trace.flat:
            raise Unfusable("the rule reads a shape, but has no view")
        return self.trace.nodes[self.index].shape or ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__, __or__, __rpow__ = _operator("and_"), _operator("or_"), _operator("pow", True)

    def __pow__(self, exponent: Array) -> "Tracer":
        if isinstance(exponent, int | float) and exponent in (2, 0.5):
            return self * self if exponent == 2 else self.trace.sqrt(self)
        return self.trace.pointwise("pow", self, exponent)

    def __bool__(self) -> NoReturn:
        raise Unfusable("the rule branches on a value")

    def __float__(self) -> NoReturn:
        raise Unfusable("the rule leaves the namespace")

    def __getitem__(self, _: object) -> NoReturn:
        raise Unfusable("the rule slices an array")


class _Library:
    """Reached by each operation of `Ops` that a trace does not define."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Unfusable(f"the rule uses {name}")


def _pointwise(op: str) -> Any:
    return lambda self, *args: self.pointwise(op, *args)


class Trace(Ops):
    """The namespace that records. Its arrays have the type `work`, or are float16 or boolean.

    Equal operations are recorded once. In a `flat` trace each array stands for tensors of any
    shapes, so only pointwise operations and the sum of everything make sense.
    """

    lib = _Library()

    def __init__(self, work: str, flat: bool, accelerated: bool) -> None:
        self.work, self.flat, self._accelerated = work, flat, accelerated
        self.needs_full_precision = False
        self._original = self  # `with_totals` makes copies, which record into the same nodes
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}

    def input(self, key: object, shape: Shape | None, logical: bool = False) -> Tracer:
        """An array, or a number if there is no `shape`, that each run is given under `key`."""
        return self._add(Node("input", (), (key,), shape, logical))

    def index(self, x: Array) -> int:
        if isinstance(x, Tracer):
            return x.index
        return self._add(Node("constant", (), (float(x),), None, isinstance(x, bool))).index

    def pointwise(self, op: str, *operands: Array, static: tuple[Any, ...] = ()) -> Tracer:
        args = tuple(map(self.index, operands))
        shapes = [shape for i in args if (shape := self.nodes[i].shape) is not None]
        shape = np.broadcast_shapes(*shapes) if shapes else None
        logical = op in LOGICAL or (op == "where" and self.nodes[args[-1]].logical)
        half = static == ("float16",) if op == "astype" else self._are_half(args)
        return self._add(Node(op, args, static, shape, logical, half and not logical))

    sqrt, exp, log, sign = map(_pointwise, ("sqrt", "exp", "log", "sign"))
    maximum, minimum = _pointwise("maximum"), _pointwise("minimum")

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if isinstance(condition, bool):
            return a if condition else b
        return self.pointwise("where", condition, a, b)

    def dtype(self, x: Array) -> str:
        return self.dtype_of(self.index(x))

    def dtype_of(self, index: int) -> str:
        node = self.nodes[index]
        return "bool" if node.logical else "float16" if node.half else self.work

    def astype(self, x: Array, dtype: str) -> Array:
        if dtype not in (self.work, "float16"):
            raise Unfusable(f"the rule converts to {dtype}")
        if self.dtype(x) == "bool":
            x = self.where(x, 1.0, 0.0)
        return x if self.dtype(x) == dtype else self.pointwise("astype", x, static=(dtype,))

    def widen(self, x: Array) -> Array:
        return self.astype(x, self.work)

    def on_accelerator(self, x: Array) -> bool:
        return self._accelerated

    def full_precision(self) -> AbstractContextManager[Ops]:
        """Ask for full precision in all of the trace's products, since they run only later."""
        self._original.needs_full_precision = True
        return nullcontext(self)

    def round_to(self, x: Array, dtype: str) -> Array:
        return self.pointwise("round_to", x, static=(dtype,))

    def round_between(self, x: Array, low: int, high: int) -> Array:
        return self.pointwise("round_between", x, static=(low, high))

    def round_to_bfloat16(self, x: Array, noise: Array) -> Array:
        return self.pointwise("round_to_bfloat16", x, noise)

    def power_of_two(self, x: Array, least: float) -> Array:
        return self.pointwise("power_of_two", x, static=(least,))

    def noise(self, seed: Array, like: Array) -> Array:
        return self._add(Node("noise", (self.index(seed),), (), self.nodes[like.index].shape))

    def strip_max(self, x: Array, scales: Array) -> Array:
        """Record each strip's largest value, in the full shape. A kernel keeps one a strip."""
        return self.pointwise("strip_max", x)

    def over_strips(self, scales: Array, like: Array) -> Array:
        return scales

    def sum(self, x: Array, axis: Axes = None) -> Array:
        if axis is None:
            raise Unfusable("the rule sums over a whole tensor")
        rank = len(x.shape)
        axes = tuple(sorted(i % rank for i in ((axis,) if isinstance(axis, int) else axis)))
        if all(i > 0 and x.shape[i] == 1 for i in axes):
            return x
        outer = tuple(i for i in axes if i < rank - 2)
        if outer and outer != axes:  # a kernel sums within matrices only
            return self.sum(self.sum(x, axes[len(outer) :]), outer)
        shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
        return self._whole("sum", [x], shape, axes)

    def transpose(self, x: Array) -> Array:
        return self._whole("transpose", [x], (*x.shape[:-2], x.shape[-1], x.shape[-2]))

    def matmul(self, a: Array, b: Array) -> Array:
        return self._whole("matmul", [a, b], _product_shape(a, b))

    def matmul_add(self, c: Array, a: Array, b: Array, keep: Array, scale: Array) -> Array:
        return self._whole("matmul_add", [c, a, b, keep, scale], _product_shape(a, b))

    def quadratic(self, x: Array, a: float, b: float, c: float) -> Array:
        return self._whole("quadratic", [x], x.shape, a, b, c)

    def gram_add(self, c: Array, x: Array, keep: Array, scale: Array) -> Array:
        return self._whole("gram_add", [c, x, keep, scale], c.shape)

    def eye(self, n: int, like: Array) -> Array:
        return self._whole("eye", [like], (n, n), n)

    def _whole(self, op: str, operands: list[Array], shape: Shape, *static: Any) -> Tracer:
        args = tuple(map(self.index, operands))
        return self._add(Node(op, args, static, shape, half=self._are_half(args)))

    def _are_half(self, args: tuple[int, ...]) -> bool:
        """Whether the arrays of numbers among these nodes are all float16, as their result is."""
        arrays = (self.nodes[i] for i in args if self.nodes[i].shape is not None)
        return {node.half for node in arrays if not node.logical} == {True}

    def _add(self, node: Node) -> Tracer:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return Tracer(self, self._known[node])


def _product_shape(a: Tracer, b: Tracer) -> Shape:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
