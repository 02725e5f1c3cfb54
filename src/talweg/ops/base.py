"""The operations of an array namespace, written here for a library with NumPy's names."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from talweg.ops.strips import BY_INDEX, STRIP, wrapped

Array: TypeAlias = Any
"""An array of any framework, or a Python number standing in for one of shape ()."""

Axes: TypeAlias = int | tuple[int, ...] | None
T = TypeVar("T")


class Ops:
    """The array operations that rules and schedules may use, besides operators and slices.

    Their methods are handed one as `xp`, for whichever framework is running, so there is no need to
    build one. Most operations mean what they do in NumPy.

    Data types are named by strings such as "float32". Reductions over given axes keep them, with
    length 1; `axis=None` gives shape (). Matrix operations act on the last two axes. Use `matmul`
    and not `@`, which runs at reduced precision in JAX on accelerators.

    Examples:
        >>> @dataclass(frozen=True)
        ... class Floored(tw.schedules.Schedule):
        ...     def at(self, xp: tw.rules.Ops, step):
        ...         return xp.maximum(1 / xp.sqrt(xp.real(step) + 1), 0.1)
        >>> Floored()(3), Floored()(torch.tensor(3)).item(), Floored()(jnp.array(3)).item()
        (0.5, 0.5, 0.5)
    """

    lib: Any

    # Types and creation

    def dtype(self, x: Array) -> str:
        return str(x.dtype)

    def astype(self, x: Array, dtype: str) -> Array:
        return self.lib.asarray(x, dtype=dtype)

    def widest_float(self, like: Array = None) -> str:
        """float64 where the framework and the device of `like` allow it, else float32."""
        return "float64"

    def wide_types(self) -> AbstractContextManager[Any]:
        """A context in which float64 and int64 exist even if the framework has them turned off."""
        return nullcontext()

    def in_host_memory(self, x: Array) -> bool:
        """Whether `numpy.asarray` can read `x` now and without a transfer."""
        return False

    def on_accelerator(self, x: Array) -> bool:
        """Whether `x` is on a GPU or the like, as far as can be told before anything runs."""
        return False

    def by_device(self, x: Array, cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
        """Run the branch for the device of `x`. Both return the same shapes and types."""
        return accelerator() if self.on_accelerator(x) else cpu()

    def bitcast(self, x: Array, dtype: str) -> Array:
        """The same bits, read as another type of the same width."""
        return x.view(dtype)

    def real(self, x: Array) -> Array:
        """`x`, typically a step count, in the widest float type."""
        return self.astype(x, self.widest_float(x))

    def widen(self, x: Array) -> Array:
        """`x` in float32 or wider."""
        return x if self.dtype(x) == "float64" else self.astype(x, "float32")

    def round_to(self, x: Array, dtype: str) -> Array:
        """The values that `x` would have if stored as `dtype`, still in its own type."""
        return self.astype(self.astype(x, dtype), self.dtype(x))

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array = None) -> Array:
        """A constant array, on the device of `like`."""
        return self.lib.full(tuple(shape), value, dtype=dtype)

    def arange(self, n: int, like: Array = None) -> Array:
        """0 to n − 1 as int32, on the device of `like`."""
        return self.lib.arange(n, dtype="int32")

    def eye(self, n: int, like: Array) -> Array:
        """The identity matrix, with the type and device of `like`."""
        return self.lib.eye(n, dtype=like.dtype)

    # Element-wise

    def sqrt(self, x: Array) -> Array:
        return self.lib.sqrt(x)

    def sign(self, x: Array) -> Array:
        return self.lib.sign(x)

    def exp(self, x: Array) -> Array:
        return self.lib.exp(x)

    def expm1(self, x: Array) -> Array:
        return self.lib.expm1(x)

    def log(self, x: Array) -> Array:
        return self.lib.log(x)

    def sin(self, x: Array) -> Array:
        return self.lib.sin(x)

    def floor(self, x: Array) -> Array:
        return self.lib.floor(x)

    def isfinite(self, x: Array) -> Array:
        return self.lib.isfinite(x)

    def maximum(self, a: Array, b: Array) -> Array:
        return self.lib.maximum(a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return self.lib.minimum(a, b)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return self.lib.where(condition, a, b)

    def one_minus_power(self, base: Array, exponent: Array) -> Array:
        """1 − base^exponent for base ≥ 0, without the cancellation near base = 1."""
        return -self.expm1(self.real(exponent) * self.log_of_beta(base))

    def log_of_beta(self, beta: Array) -> Array:
        """log(beta), kept finite at 0. For a Python number it is always taken in float64."""
        if isinstance(beta, int | float):
            return math.log(max(beta, 1e-30))
        return self.log(self.maximum(self.real(beta), 1e-30))

    # Reductions

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return self.lib.sum(x, axis=axis, keepdims=axis is not None)

    def max(self, x: Array, axis: Axes = None) -> Array:
        return self.lib.max(x, axis=axis, keepdims=axis is not None)

    def all(self, x: Array, axis: Axes = None) -> Array:
        return self.lib.all(x, axis=axis, keepdims=axis is not None)

    def count(self, x: Array) -> Array:
        """How many elements of a boolean array are true, as int64. Needs `wide_types`."""
        return self.astype(self.sum(self.astype(x, _counter(x))), "int64")

    def running_count(self, x: Array) -> Array:
        """How many elements of a boolean vector are true, up to and including each."""
        return self.lib.cumsum(self.astype(x, _counter(x)), 0)

    def mean(self, x: Array, axis: int | tuple[int, ...]) -> Array:
        axes = (axis,) if isinstance(axis, int) else axis
        return self.sum(x, axes) / math.prod(x.shape[i] for i in axes)

    def norm(self, x: Array) -> Array:
        """The Frobenius norm of each matrix."""
        return self.sqrt(self.sum(x * x, (-2, -1)))

    def totals(self, *arrays: Array) -> Sequence[Array]:
        """In a rule's `update`: the sum of each array over the parameter, with all of its shards.

        Under a rule that has a view, it is the sum over each block. Each call costs a pass over
        the weights, so ask for several sums at once.
        """
        return [self.sum(x) for x in arrays]

    def with_totals(self, totals: Callable[..., Sequence[Array]]) -> Self:
        """A copy of this namespace whose `totals` is the given function."""
        twin = copy.copy(self)
        vars(twin)["totals"] = totals
        return twin

    @functools.cached_property
    def on_stacks(self) -> Self:
        """The namespace for a rule with a view, whose `totals` sums each block by itself."""
        return self.with_totals(
            lambda *arrays: [self.sum(x, tuple(range(1, len(x.shape)))) for x in arrays]
        )

    # For narrow state. `ops.strips` says what a strip is.

    def round_between(self, x: Array, low: int, high: int) -> Array:
        """The nearest whole number from `low` to `high`."""
        return self.minimum(self.maximum(self.lib.round(x), low), high)

    def round_to_bfloat16(self, x: Array, noise: Array) -> Array:
        """Round to bfloat16 values after adding `noise`, in units of the last digit, to |x|."""
        bits = self.bitcast(self.astype(x, "float32"), "int32")
        bits = bits + self.astype(noise * 65535 + 32767.5, "int32")
        return self.astype(self.bitcast(bits & -65536, "float32"), self.dtype(x))

    def power_of_two(self, x: Array, least: float) -> Array:
        """The largest power of two that is not above |x|, but at least `least`. `x` is float32."""
        return self.maximum(self.bitcast(self.bitcast(x, "int32") & 0x7F800000, "float32"), least)

    def noise(self, seed: Array, like: Array) -> Array:
        """A number from −½ to ½ for each element of `like`, set by its index and an int32 seed."""
        bits, stride, shape = seed, BY_INDEX, self.shape(like)
        for after, length in enumerate(reversed(shape)):
            steps = self.reshape(self.arange(length, like), (-1, *[1] * after))
            bits = bits + steps * stride
            stride = wrapped(stride * length) if after + 1 < len(shape) else 0
        return self.astype(bits, self.dtype(like)) * 2.0**-32

    def strip_max(self, x: Array, scales: Array) -> Array:
        """The largest value in each strip, in the shape of `scales`. A negative one may give 0."""
        *rows, count = self.shape(scales)
        width = _row_width(x, scales)
        x = self.reshape(x, (*rows, width))
        if count > 1 and width % STRIP:
            x = self.concat([x, self.full((*rows, -width % STRIP), 0.0, self.dtype(x), x)], -1)
        x = self.reshape(x, (*rows, count, min(width, STRIP)))
        return self.reshape(self.max(x, -1), (*rows, count))

    def over_strips(self, scales: Array, like: Array) -> Array:
        """For each element of `like`, the value that `scales` has for its strip."""
        *rows, count = self.shape(scales)
        width = _row_width(like, scales)
        repeated = self.broadcast_to(scales[..., None], (*rows, count, min(width, STRIP)))
        by_row = self.reshape(repeated, (*rows, count * min(width, STRIP)))
        return self.reshape(by_row[..., :width], self.shape(like))

    # Rearranging

    def shape(self, x: Array) -> tuple[Array, ...]:
        """`x.shape`, with an array for a length that is known only when a graph runs."""
        return tuple(x.shape)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return self.lib.reshape(x, tuple(shape))

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return self.lib.transpose(x, tuple(axes))

    def transpose(self, x: Array) -> Array:
        rank = len(x.shape)
        return self.permute(x, (*range(rank - 2), rank - 1, rank - 2))

    def broadcast_to(self, x: Array, shape: Sequence[int]) -> Array:
        return self.lib.broadcast_to(x, tuple(shape))

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return arrays[0] if len(arrays) == 1 else self.lib.concat(list(arrays), axis)

    def argsort(self, x: Array) -> Array:
        """The stable ascending order along the last axis."""
        return self.lib.argsort(x, axis=-1, stable=True)

    def take(self, vectors: Sequence[Array], index: int | Sequence[int]) -> list[Array]:
        """This element, or these elements, of each vector."""
        return [x[np.asarray(index)] for x in vectors]

    def take_columns(self, x: Array, order: Array) -> Array:
        """The columns of each matrix (..., r, c), in that matrix's `order` (..., 1, c)."""
        return self.lib.take_along_axis(x, order, axis=-1)

    # Matrices. A decomposition that does not converge returns NaN in place of raising.

    def full_precision(self) -> AbstractContextManager["Ops"]:
        """A context that gives a namespace whose products use no TF32 and no float16 sums."""
        return nullcontext(self)

    def matmul(self, a: Array, b: Array) -> Array:
        return self.lib.matmul(a, b)

    def wide_matmul(self, a: Array, b: Array) -> Array:
        """The product in float32 or wider, without a rounding to the type of its factors."""
        return self.matmul(self.widen(a), self.widen(b))

    def matmul_add(self, c: Array, a: Array, b: Array, keep: Array, scale: Array) -> Array:
        """keep·c + scale·ab, in one pass where the framework can."""
        return keep * c + scale * self.matmul(a, b)

    def quadratic(self, x: Array, a: float, b: float, c: float) -> Array:
        """aI + bX + cX² of stacks. The terms may cancel, so they are added in float32 or wider."""
        wide = self.widen(x)
        total = b * wide + c * self.wide_matmul(x, x) + a * self.eye(x.shape[-1], wide)
        return self.astype(total, self.dtype(x))

    def gram_add(self, c: Array, x: Array, keep: Array, scale: Array) -> Array:
        """keep·c + scale·xxᵀ, of which only the lower triangle need be right: see `mirror`."""
        return self.matmul_add(c, x, self.transpose(x), keep, scale)

    def mirror(self, a: Array) -> Array:
        """The symmetric matrices that have the lower triangles of `a`."""
        index = self.arange(a.shape[-1], a)
        return self.where(index[:, None] >= index, a, self.transpose(a))

    def eigh(self, a: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors in columns."""
        return self.lib.linalg.eigh(a)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        """U, the singular values and Vᵀ of square matrices."""
        return self.lib.linalg.svd(a)

    def qr(self, a: Array) -> Array:
        """The orthogonal factor of square matrices."""
        return self.lib.linalg.qr(a)[0]

    # Control flow. In an eager framework, each test of a device value waits for the device.

    def cond(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """Run one branch only. Both return the same structure, shapes and types."""
        return then() if condition else otherwise()

    def call(self, function: Callable[..., T], *arrays: Array) -> T:
        """`function(self, *arrays)`. A framework that traces may do so once for each shape."""
        return function(self, *arrays)

    def by_block(self, function: Callable[[Any], T], blocks: Any) -> T:
        """`function(blocks)`, for a function that treats each index of the first axis by itself.

        A framework may therefore run it on one block after another.
        """
        return function(blocks)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        """Iterate on a tuple of arrays that keep their shapes and types."""
        while condition(carry):
            carry = body(carry)
        return carry


def _row_width(x: Array, scales: Array) -> int:
    """How many elements of `x` a row of scales is for. A first axis that they share may be None."""
    shared = int(len(scales.shape) > 1 and x.shape[0] == scales.shape[0])
    return math.prod(x.shape[shared:]) // math.prod(scales.shape[shared:-1])


def _counter(x: Array) -> str:
    """The narrowest, hence fastest, type that can count the elements of `x`."""
    return "int32" if math.prod(x.shape) < 2**31 else "int64"
