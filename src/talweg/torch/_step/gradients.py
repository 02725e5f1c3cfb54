"""Takes in a step's gradients: checks them, lays them out for the kernels, and measures them."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from talweg.engine.plan import Entry
from talweg.engine.validation import check_rows_stand_alone
from talweg.ops import work_dtype
from talweg.ops.torch import xp
from talweg.torch import _kernels
from talweg.torch._kernels.kernel import Grid, Kernel, Line, Operand, Write
from talweg.torch._kernels.tables import LaunchTable, Words, upload_tables
from talweg.torch._kernels.trace import Unfusable
from talweg.torch._step import tensors
from talweg.torch._step.tensors import TensorList


class Gradients:
    """Checks each step's gradients, and lays each out like its parameter, or sparse if lazy.

    `present` lists the entries that have one. `kinds` stays the same object from step to step for
    as long as the gradients' presence, types and sparsity do, so jobs can be reused by its
    identity.
    """

    def __init__(
        self, entries: Sequence[Entry], params: Sequence[Tensor], lazy: bool, fused: bool
    ) -> None:
        self._entries, self._params, self._lazy, self._fused = entries, params, lazy, fused
        self.present: list[int] = []
        self.kinds: dict[int, tuple[torch.dtype, bool]] = {}
        self._usual: tensors.Signatures | None = None
        self._absent: list[int] = []
        self._extents: list[int] = []
        self._meters: list[_Meter] | None = None

    def take(self, grads: Sequence[Tensor | None]) -> TensorList:
        """The gradients as the jobs need them. The given ones are never written to."""
        given: list[Any] = [grad for grad in grads if grad is not None]
        as_before = len(given) == len(self.present) and all(grads[i] is None for i in self._absent)
        if as_before and self._usual and self._usual.match(given) and self._are_whole(given):
            return TensorList(grads)
        taken = TensorList(x if x is None else self._conform(i, x) for i, x in enumerate(grads))
        untouched = all(map(operator.is_, taken, grads)) and all(map(tensors.is_plain, given))
        self._usual = tensors.Signatures(given) if untouched else None
        self._absent = [index for index, grad in enumerate(grads) if grad is None]
        self._extents = list(map(tensors.extent, given)) if untouched else []
        kinds = {
            i: (grad.dtype, grad.is_sparse) for i, grad in enumerate(taken) if grad is not None
        }
        if kinds != self.kinds:
            self.present, self.kinds, self._meters = list(kinds), kinds, None
        return taken

    def sum_of_squares(self, grads: TensorList, weights: Sequence[float]) -> Tensor | None:
        """Σ weight·‖g‖², as a tensor of shape () on the first gradient's device."""
        if self._meters is None:
            alike: dict[object, list[int]] = {}
            for index, kind in self.kinds.items():
                key = kind, grads[index].device, tensors.is_plain(grads[index]), weights[index]
                alike.setdefault(key, []).append(index)
            self._meters = [_Meter(each, grads, weights, self._fused) for each in alike.values()]
        total = None
        for meter in self._meters:
            part = meter.read(grads)
            total = part if total is None else total + part.to(total.device)
        return total

    def _are_whole(self, given: Sequence[Tensor]) -> bool:
        """Whether each gradient's storage is still long enough to hold it, and was not freed."""
        offsets, needed = list(map(Tensor.storage_offset, given)), self._extents
        if any(offsets):
            starts = map(operator.mul, offsets, map(Tensor.element_size, given))
            needed = list(map(operator.add, starts, needed))
        return all(map(operator.le, needed, tensors.storage_sizes(given)))

    def _conform(self, index: int, grad: Tensor) -> Tensor:
        entry, param = self._entries[index], self._params[index]
        if grad.shape != param.shape or grad.device != param.device or not grad.is_floating_point():
            raise ValueError(
                f"{entry.name} is {_describe(param)}, but its gradient is {_describe(grad)}"
            )
        if grad.layout != torch.strided:
            grad = grad.to(getattr(torch, entry.dtype))  # repeated rows are summed in this type
            if self._lazy:
                return self._rows(entry, grad)
            grad = grad.to_dense()
        if not tensors.is_allocated(grad):
            raise ValueError(f"the memory of {entry.name}'s gradient has been freed")
        # torch may keep a negation as a flag on the tensor, which a kernel would not see.
        grad = grad.resolve_neg()
        if not tensors.is_dense(param):
            return grad.contiguous()
        if tensors.same_order(grad, param) and tensors.is_plain(grad) == tensors.is_plain(param):
            return grad
        return torch.empty_like(param, dtype=grad.dtype).copy_(grad)

    def _rows(self, entry: Entry, grad: Tensor) -> Tensor:
        if entry.view:
            raise ValueError(
                f"lazy=True cannot serve {entry.name}: {entry.rule.title} mixes the rows "
                "of a matrix. Give it an element-wise rule in overrides, or turn lazy off"
            )
        rows = grad.to_sparse_coo().coalesce()
        check_rows_stand_alone(entry, whole_rows=rows.sparse_dim() == 1)
        return rows


class _Meter:
    """Sums the squares of gradients of one type on one device, in one pass and with no copy."""

    def __init__(
        self, indices: list[int], grads: Sequence[Tensor], weights: Sequence[float], fused: bool
    ) -> None:
        self._indices, self._weight = indices, weights[indices[0]]
        first = grads[indices[0]]
        dtype, device = xp.dtype(first), first.device
        self._work, self._launcher = getattr(torch, work_dtype(dtype)), None
        self._addresses: Words | None = None
        if fused and tensors.is_plain(first) and any(grads[i].numel() for i in indices):
            with suppress(Unfusable):
                self._launcher = _kernels.backend_for(device).build(_squares(dtype), device)
                self._grid = Grid.flat([grads[index].numel() for index in indices], device)

    def read(self, grads: TensorList) -> Tensor:
        if self._launcher:
            sums = grads[self._indices[0]].new_empty(len(self._grid.tiles), dtype=self._work)
            # An allocator mostly gives the gradients their old places, and the table still holds.
            if (addresses := grads.addresses_of(self._indices)) != self._addresses:
                self._table = LaunchTable(len(addresses), [addresses], [], sums.device)
                if not _kernels.on_host(sums.device):
                    upload_tables([self._table])
                self._addresses = addresses
            self._launcher(self._grid, self._table.address, [sums.data_ptr()])
        else:
            values = (grads[i].values() if grads[i].is_sparse else grads[i] for i in self._indices)
            sums = torch.stack([x.to(self._work).square().sum() for x in values])
        total = sums.sum(dtype=getattr(torch, xp.widest_float(sums)))
        return total if self._weight == 1 else total * self._weight


def _squares(dtype: str) -> Kernel:
    work = work_dtype(dtype)
    operands = Operand("scattered", dtype), Operand("sums", work)
    lines = Line("load", (), (0,)), Line("mul", (0, 0))
    return Kernel(work, True, operands, 0, lines, (Write("all", 1, 1),))


def _describe(x: Tensor) -> str:
    return f"{xp.dtype(x)} of shape {tuple(x.shape)} on {x.device}"
