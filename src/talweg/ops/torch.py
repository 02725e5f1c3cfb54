"""The namespace on torch tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

from talweg.ops.base import Array, Axes, Ops
from talweg.ops.torch_precision import full_precision

_BAND = 128  # rows; thinner products lose more in speed than they save in work


def _device(like: Array) -> torch.device | str:
    """The device of `like`, or else the CPU. torch's default may not be the parameters' device."""
    return like.device if isinstance(like, torch.Tensor) else "cpu"


def _decompose(solver: Callable[[torch.Tensor], Any], a: torch.Tensor) -> Any:
    """The solver's results, or None if it did not converge. A fault of the device is raised."""
    try:
        results = solver(a.cpu() if a.is_mps else a)  # MPS lacks the decompositions
    except torch.linalg.LinAlgError:
        return None
    return tuple(x.to(a.device) for x in results)


def _is_slow_half(x: torch.Tensor) -> bool:
    """Whether `x` is float16 on a CPU, where products are quicker if it is widened first.

    That gives the same result, since their sums are kept in float32 anyway.
    """
    return x.dtype == torch.float16 and x.is_cpu


class TorchOps(Ops):
    lib = torch

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("torch.")

    def astype(self, x: Array, dtype: str) -> Array:
        return torch.as_tensor(x, dtype=getattr(torch, dtype), device=_device(x))

    def widest_float(self, like: Array = None) -> str:
        return "float32" if getattr(like, "is_mps", False) else "float64"

    def in_host_memory(self, x: Array) -> bool:
        return x.is_cpu

    def on_accelerator(self, x: Array) -> bool:
        return not x.is_cpu

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.detach().view(getattr(torch, dtype))

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array = None) -> Array:
        return torch.full(tuple(shape), value, dtype=getattr(torch, dtype), device=_device(like))

    def arange(self, n: int, like: Array = None) -> Array:
        return torch.arange(n, dtype=torch.int32, device=_device(like))

    def eye(self, n: int, like: Array) -> Array:
        return torch.eye(n, dtype=like.dtype, device=like.device)

    def maximum(self, a: Array, b: Array) -> Array:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return torch.maximum(a, b)  # unlike `clamp`, it takes a CPU scalar on any device
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            return max(a, b)
        return torch.clamp(a, min=b) if isinstance(a, torch.Tensor) else torch.clamp(b, min=a)

    def minimum(self, a: Array, b: Array) -> Array:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return torch.minimum(a, b)
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            return min(a, b)
        return torch.clamp(a, max=b) if isinstance(a, torch.Tensor) else torch.clamp(b, max=a)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if isinstance(condition, bool):
            return a if condition else b
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            a = self.full((), a, self.widest_float(condition), condition)
        return torch.where(condition, a, b)

    def max(self, x: Array, axis: Axes = None) -> Array:
        return x.max() if axis is None else x.amax(axis, keepdim=True)

    def count(self, x: Array) -> Array:
        return torch.count_nonzero(x)

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return x.permute(tuple(axes))

    def argsort(self, x: Array) -> Array:
        return x.argsort(dim=-1, stable=True)

    def take_columns(self, x: Array, order: Array) -> Array:
        return x.gather(-1, order.expand(x.shape))

    def transpose(self, x: Array) -> Array:
        return x.mT

    @contextmanager
    def full_precision(self) -> Iterator[Ops]:
        if torch.compiler.is_compiling():  # a compiled graph cannot set switches
            yield self
            return
        with full_precision():
            yield self

    def matmul(self, a: Array, b: Array) -> Array:
        if _is_slow_half(a):
            return self.wide_matmul(a, b).half()
        stacks = a.ndim == b.ndim == 3 and len(a) == len(b)
        return torch.bmm(a, b) if stacks else torch.matmul(a, b)

    def matmul_add(self, c: Array, a: Array, b: Array, keep: Array, scale: Array) -> Array:
        if a.ndim == 3 and isinstance(keep, int | float) and isinstance(scale, int | float):
            return torch.baddbmm(c, a, b, beta=keep, alpha=scale)
        return super().matmul_add(c, a, b, keep, scale)

    def quadratic(self, x: Array, a: float, b: float, c: float) -> Array:
        wide = x.float() if _is_slow_half(x) else x
        total = torch.baddbmm(wide, wide, wide, beta=b, alpha=c)
        if x.dtype != torch.float16:
            total.diagonal(0, -2, -1).add_(a)
            return total
        diagonal = (total := total.half()).diagonal(0, -2, -1)
        diagonal.copy_(diagonal.float() + a)  # `a` itself would be rounded
        return total

    def gram_add(self, c: Array, x: Array, keep: Array, scale: Array) -> Array:
        if isinstance(keep, int | float) and isinstance(scale, int | float):
            return accumulate_gram(c.clone(), x, keep, scale)
        return super().gram_add(c, x, keep, scale)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        return _decompose(torch.linalg.eigh, a) or (a[..., 0] * torch.nan, a * torch.nan)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        result = _decompose(torch.linalg.svd, a)
        return result or (a * torch.nan, a[..., 0] * torch.nan, a * torch.nan)

    def qr(self, a: Array) -> Array:
        result = _decompose(torch.linalg.qr, a)
        return result[0] if result else a * torch.nan


def accumulate_gram(c: Array, x: Array, keep: Array, scale: Array) -> Array:
    """`gram_add` of stacks, in place. Each band of rows is computed as far as the diagonal."""
    if isinstance(keep, torch.Tensor) or isinstance(scale, torch.Tensor):  # they differ by block
        return c.mul_(keep).baddbmm_(x * scale, x.mT)
    rows = x.shape[1]
    bands = min(rows // _BAND, 8) if x.is_cpu else 1
    if bands < 2:
        return c.baddbmm_(x, x.mT, beta=keep, alpha=scale)
    for start, stop in pairwise(rows * band // bands for band in range(bands + 1)):
        c[:, start:stop, :stop].baddbmm_(x[:, start:stop], x[:, :stop].mT, beta=keep, alpha=scale)
    return c


xp = TorchOps()
