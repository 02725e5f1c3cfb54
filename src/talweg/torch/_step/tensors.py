"""What must be known of a tensor before its address is handed to a kernel."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from talweg.torch._internals import quick_check
from talweg.torch._kernels.tables import Words


class Signatures:
    """Remembers the types, devices, shapes and strides of tensors.

    Reading those from Python takes longer than the kernel does on a small tensor, so the usual
    case is settled by `quick_check`.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._signatures, self._check = list(map(_signature, tensors)), quick_check(tensors)

    def match(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) == len(self._signatures) and self._check(*tensors):
            return True
        if list(map(_signature, tensors)) != self._signatures:
            return False
        self._check = quick_check(tensors)  # it also minds `requires_grad`, and torch's modes
        return True


class TensorList(list[Any]):
    """A tensor or None for each entry of a plan. Its addresses are read only once."""

    _addresses: list[int] | None = None

    def addresses(self) -> list[int]:
        if self._addresses is None:
            try:
                self._addresses = addresses(self)
            except (TypeError, RuntimeError):  # None, and sparse tensors, have no address
                self._addresses = [x.data_ptr() if _has_address(x) else 0 for x in self]
        return self._addresses

    def addresses_of(self, indices: Sequence[int], distinct: bool = True) -> Words:
        """The addresses of the tensors at these indices, which are in rising order."""
        found = self.addresses()
        is_all = distinct and len(indices) == len(found)
        return array("q", found if is_all else [found[i] for i in indices])


Weights = Mapping[str, TensorList]
"""The tensors of all entries, for each of `update.WEIGHT_KEYS`."""


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
    except RuntimeError:  # a subclass may have no storage
        return [x.untyped_storage().nbytes() if is_plain(x) else 0 for x in tensors]


def is_plain(x: Tensor) -> bool:
    """Whether a tensor keeps its own values in memory, as a subclass may not."""
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.layout == torch.strided


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of the axes."""
    if x.is_contiguous():
        return True
    return x.permute(storage_order(x)).is_contiguous()


def storage_order(x: Tensor) -> list[int]:
    """The axes, from the one that changes slowest in memory to the fastest."""
    axes = list(range(x.ndim))
    return axes if x.is_contiguous() else sorted(axes, key=x.stride, reverse=True)


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape lay their elements out alike."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(size == 1 or first == second for size, first, second in strides)


def same_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of the same elements, in the same order."""
    if not (is_plain(a) and is_plain(b)) or (a.shape, a.dtype, a.device) != (
        b.shape,
        b.dtype,
        b.device,
    ):
        return False
    return a.data_ptr() == b.data_ptr() != 0 and same_order(a, b)


def with_own_storage(x: Tensor) -> Tensor:
    """A view of the same memory whose storage covers only `x`, so saving it writes no more."""
    if x.device.type not in ("cpu", "cuda") or not is_plain(x) or not x.numel() or x.requires_grad:
        return x
    storage, start = x.untyped_storage(), x.storage_offset() * x.element_size()
    if storage.nbytes() <= extent(x):
        return x
    return x.new_empty(0).set_(storage[start : start + extent(x)], 0, x.shape, x.stride())


def is_allocated(x: Tensor) -> bool:
    """False if the storage has been shrunk from under the tensor, as offloading does."""
    if not x.numel() or x.is_meta or not is_plain(x):
        return True
    return x.storage_offset() * x.element_size() + extent(x) <= x.untyped_storage().nbytes()


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors whose memory reaches into another's."""
    found = [i for i, x in enumerate(tensors) if x.numel() and is_plain(x)]
    starts = np.array([tensors[i].data_ptr() for i in found], np.int64)
    ends = starts + [extent(tensors[i]) for i in found]
    order = np.argsort(starts)
    clash = np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends[order])[:-1])
    return {found[i] for i in order[np.concatenate([clash, clash + 1])]}


def _has_address(x: Tensor | None) -> bool:
    return x is not None and is_plain(x)


def _signature(x: Tensor) -> object:
    return x.layout == torch.strided and (
        type(x),
        x.dtype,
        x.device,
        x.shape,
        x.stride(),
        x.is_neg(),
    )


def extent(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()
