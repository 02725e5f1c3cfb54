"""What must be known of a tensor before its address is handed to a kernel."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FORM = attrgetter("dtype", "shape", "device")


def forms(tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    """Everything about the tensors but their addresses and values."""
    return list(map(_FORM, tensors)), list(map(Tensor.stride, tensors))


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def is_plain(x: Tensor) -> bool:
    """Whether a tensor keeps its own values in memory, as a subclass may not."""
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.layout == torch.strided


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of the axes."""
    if x.is_contiguous():
        return True
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape lay their elements out alike."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(size == 1 or first == second for size, first, second in strides)


def is_allocated(x: Tensor) -> bool:
    """False if the storage has been shrunk from under the tensor, as offloading does."""
    if not x.numel() or x.is_meta or not is_plain(x):
        return True
    return (x.storage_offset() + _span(x)) * x.element_size() <= x.untyped_storage().nbytes()


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors whose memory reaches into another's."""
    found = [i for i, x in enumerate(tensors) if x.numel() and is_plain(x)]
    starts = np.array([tensors[i].data_ptr() for i in found], np.int64)
    ends = starts + [_span(tensors[i]) * tensors[i].element_size() for i in found]
    order = np.argsort(starts)
    clash = np.flatnonzero(starts[order][1:] < np.maximum.accumulate(ends[order])[:-1])
    return {found[i] for i in order[np.concatenate([clash, clash + 1])]}


def _span(x: Tensor) -> int:
    if x.is_contiguous():
        return x.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
