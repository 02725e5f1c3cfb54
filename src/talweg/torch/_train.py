"""The data-parallel train step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from talweg.clipping import Clip, global_norm
from talweg.ops import work_dtype
from talweg.ops.torch import xp
from talweg.torch import _internals, _modes
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import Collectives, find_ddp
from talweg.torch._optimizer import Optimizer, Request

Batch = Any


def train_step(
    loss_fn: Callable[[nn.Module, Batch], Tensor],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    micro_batches: int = 1,
) -> Callable[[Batch], tuple[Tensor, Tensor]]:
    """Build a `step(batch) -> (loss, grad_norm)` that trains the model on one batch.

    The norm is that of the gradient before clipping. Each rank passes its own part of the global
    batch, and the parts count by their sizes. DDP and FSDP2 average the gradients. Those of a plain
    model are averaged here, over the optimiser's process group or else over all ranks.

    Args:
        loss_fn: `loss_fn(model, batch)` gives the mean loss of the examples, which run along the
            first axis of the batch's tensors.
        model: The model, plain or under DDP or FSDP2.
        optimizer: talweg's optimiser for that model.
        micro_batches: Cut each batch into this many parts, and accumulate their gradients.

    Examples:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = tw.torch.Optimizer(model, tw.AdamW(lr=0.01))
        >>> step = tw.torch.train_step(lambda model, x: model(x).square().mean(), model, optimizer)
        >>> loss, grad_norm = step(torch.randn(16, 4))
        >>> optimizer.stats()["step"]
        1
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"train_step needs a talweg.torch.Optimizer, got {type(optimizer).__name__}"
        )
    if type(micro_batches) is not int or micro_batches < 1:
        raise ValueError(f"micro_batches must be a whole number from 1, got {micro_batches!r}")
    return _TrainStep(loss_fn, model, optimizer, micro_batches)


class _TrainStep:
    def __init__(
        self, loss_fn: Callable[..., Tensor], model: nn.Module, optimizer: Optimizer, parts: int
    ) -> None:
        self._loss_fn, self._model, self._optimizer, self._parts = loss_fn, model, optimizer, parts
        self._ddp, params = find_ddp(model), self._params()
        self._device, sharded = params[0].device, any(map(shards.is_sharded, params))
        group = self._ddp.process_group if self._ddp else optimizer._training.process_group
        if group is None and not sharded and distributed.is_available():
            group = distributed.group.WORLD
        ranks = Collectives.find(group, params)
        self._ranks = ranks if ranks and ranks.size > 1 else None
        clip = optimizer.recipe.clip
        self._own_clip = clip if self._ranks and clip and clip.per_replica else None
        if self._own_clip and sharded:
            raise ValueError(
                "Clip(per_replica=True) needs each replica's own gradient, but a sharded model "
                "averages them during the backward pass. Use DDP, or clip after the average"
            )
        self._averages = bool(self._ranks and (self._own_clip or not (self._ddp or sharded)))

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        _modes.refuse_graph_capture()
        examples = _size(batch)
        weight: Any = 1.0
        if self._ranks:  # this rank's weight in an even average, which may stay on the device
            count = torch.full((), examples, dtype=torch.float64, device=self._device)
            weight = examples * self._ranks.size / self._ranks.total(count)
        self._optimizer.zero_grad()
        request = self._optimizer._request = Request()  # the step may begin in the backward pass
        try:
            loss = self._backward(batch, examples, 1.0 if self._averages else weight)
            if self._ranks:
                loss = self._ranks.total((loss * weight / self._ranks.size).to(loss.dtype))
            if self._ranks and self._averages:
                share = weight / self._ranks.size
                request.clipped_norm = _average(self._params(), share, self._own_clip, self._ranks)
            self._optimizer.step()
        finally:
            self._optimizer._request = None
        norm = 0.0 if request.norm is None else request.norm
        return loss, xp.astype(norm, xp.dtype(loss))

    def _backward(self, batch: Batch, examples: int, weight: Any) -> Tensor:
        """Accumulate `weight` times the gradient of the batch's mean loss, and return that loss."""
        if examples < self._parts > 1:
            raise ValueError(f"{examples} examples cannot make {self._parts} micro-batches")
        total: Any = 0
        for index, part in enumerate(_split(batch, examples, self._parts), 1):
            is_last = index == self._parts
            with (
                self._syncing(is_last and not self._averages),
                nullcontext() if is_last else self._optimizer.accumulating(),
            ):
                loss = self._loss_fn(self._model, part)
                if not isinstance(loss, Tensor) or loss.numel() != 1:
                    raise ValueError("loss_fn must return one number, the mean loss, as a tensor")
                share = _size(part) / examples if self._parts > 1 else 1.0
                (loss * (share * weight)).backward()
            if examples:  # the mean of nothing is NaN, and has no weight
                total = total + share * xp.widen(shards.local(loss.detach(), None).reshape(()))
        return total if examples else torch.zeros_like(xp.widen(loss.detach()))

    def _syncing(self, wanted: bool) -> AbstractContextManager[Any]:
        return self._ddp.no_sync() if self._ddp and not wanted else nullcontext()

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def _average(
    params: Sequence[Tensor], share: Any, clip: Clip | None, ranks: Collectives
) -> Tensor | None:
    """Give every rank the average gradient, in one collective. A weight that none used keeps None.

    With `clip` each rank clips its own first, and the norm of the unclipped average is returned.
    """
    params = [param for param in params if param.requires_grad]
    dtype = getattr(torch, work_dtype(*map(xp.dtype, params)))
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
    flat = torch.cat([grad.reshape(-1).to(dtype) for grad in grads])
    versions = [flat * clip.factor(xp, global_norm(xp, [flat])), flat] if clip else [flat]
    used = flat.new_tensor([param.grad is not None for param in params])
    everything = ranks.total(torch.cat([*(x * share for x in versions), used]))
    average, *unclipped, used = everything.split([len(flat)] * len(versions) + [len(params)])
    pieces = average.split([param.numel() for param in params])
    for param, grad, piece, users in zip(params, grads, pieces, used.tolist(), strict=True):
        param.grad = grad.copy_(piece.view(param.shape)) if users else None
    return global_norm(xp, unclipped) if clip else None


def _size(batch: Batch) -> int:
    """The number of examples, or 1 for a batch that holds no tensor."""
    leaves: list[Any] = []
    _internals.map_leaves(leaves.append, _plain(batch))
    return next((len(x) for x in leaves if isinstance(x, Tensor) and x.ndim), 1)


def _split(batch: Batch, examples: int, count: int) -> Iterator[Batch]:
    if count == 1:
        yield batch
        return
    for index in range(count):
        rows = slice(examples * index // count, examples * (index + 1) // count)
        yield _internals.map_leaves(partial(_rows, rows, examples), _plain(batch))


def _rows(rows: slice, examples: int, x: Any) -> Any:
    if not isinstance(x, Tensor) or not x.ndim:
        return x
    if len(x) != examples:
        raise ValueError(f"a batch has tensors of {examples} and of {len(x)} examples")
    return x[rows]


def _plain(batch: Batch) -> Batch:
    """The batch, as a dict if it is another mapping, since torch cannot walk a tokeniser's."""
    return dict(batch) if isinstance(batch, Mapping) else batch
