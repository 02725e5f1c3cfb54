"""The ranks that train one model, and the few collectives that the optimiser runs among them."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from talweg.torch import _internals
from talweg.torch._distributed import shards
from talweg.torch._parameters import unwrap

PATIENCE = 30.0
"""Seconds that the first rank waits for the others to call `state_dict()` too."""

_ALIGNMENT = 8


class Collectives:
    """A process group. If it `replicates`, plain tensors are known to be equal on all its ranks.

    Its collectives take tensors on any device, and move them to one that the group's backend
    serves: parameters that FSDP2 has offloaded are on the CPU, where NCCL cannot reach them.
    """

    def __init__(self, group: Any, replicates: bool) -> None:
        self.group, self.replicates = group, replicates
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks = distributed.get_process_group_ranks(group)
        backends = distributed.get_backend_config(group).split(",")  # such as "cuda:nccl"
        self._device_types = [backend.partition(":")[0] for backend in backends]

    @classmethod
    def find(cls, group: Any, params: Sequence[Tensor]) -> "Collectives | None":
        """The collectives of the given group, or else of the parameters' largest mesh, or None."""
        replicates = group is not None
        meshes: list[Any] = [p.device_mesh for p in params if shards.is_sharded(p)]  # type: ignore[attr-defined]
        if group is None and meshes:
            group = _internals.mesh_group(max(meshes, key=lambda mesh: mesh.size()))
        return None if group is None else cls(group, replicates)

    def total(self, x: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite `x`."""
        sent = x.to(self._served(x.device))
        distributed.all_reduce(sent, group=self.group)
        return sent.to(x.device)

    def broadcast(self, x: Tensor, owner: int) -> Tensor:
        """The owner's `x`. It may overwrite this rank's."""
        sent = x.to(self._served(x.device))
        distributed.broadcast(sent, self.global_ranks[owner], self.group)
        return sent.to(x.device)

    def exchange(
        self,
        sends: Mapping[int, Sequence[Tensor]],
        receives: Mapping[int, Sequence[Tensor]],
        device: torch.device,
    ) -> None:
        """Copy the tensors meant for each rank into those that it offers, in one collective."""
        device = self._served(device)
        outgoing, sent, places = self._buffer(sends, device)
        for place, x in places:
            place.copy_(x)
        incoming, received, places = self._buffer(receives, device)
        distributed.all_to_all_single(incoming, outgoing, received, sent, group=self.group)
        for place, x in places:
            x.copy_(place)

    def meet(self, purpose: str) -> None:
        """Wait for all ranks, and raise rather than hang if they have gone on without this one.

        It is mostly the first rank that calls alone, and the others that wait for it to finish some
        work of its own, so they are far more patient. Without the group's store, a lone rank waits
        in its first collective instead, until the group's own timeout.
        """
        if (store := _internals.group_store(self.group)) is None:
            return
        key = f"talweg/{purpose}"
        arrived = store.add(key, 1)
        full = -(-arrived // self.size) * self.size
        deadline = time.monotonic() + (store.timeout.total_seconds() if self.rank else PATIENCE)
        while arrived < full:
            time.sleep(0.002)
            arrived = store.add(key, 0)
            leave = time.monotonic() > deadline and arrived < full
            if leave and int(store.compare_set(key, str(arrived), str(arrived - 1))) < arrived:
                raise RuntimeError(
                    f"{purpose} gathers state that is divided among {self.size} ranks, so every "
                    "rank must call it, even if only one saves the result. Under Hugging Face's "
                    "Trainer, talweg.torch.with_recipe sees to that"
                )

    def _served(self, device: torch.device) -> torch.device:
        """This device if the backend serves it, or else the current one of a kind that it does."""
        return device if device.type in self._device_types else torch.device(self._device_types[0])

    def _buffer(
        self, tensors: Mapping[int, Sequence[Tensor]], device: torch.device
    ) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        """Bytes for all the tensors, how many of them go with each rank, and each one's place."""
        by_rank = [tensors.get(rank, ()) for rank in range(self.size)]
        sizes = [[-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in each] for each in by_rank]
        buffer = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8, device=device)
        parts = buffer.split([size for each in sizes for size in each]) if any(sizes) else ()
        places = [
            (part[: x.nbytes].view(x.dtype).view(x.shape), x)
            for part, x in zip(parts, itertools.chain(*by_rank), strict=True)
            if x.numel()
        ]
        return buffer, list(map(sum, sizes)), places


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def find_ddp(model: object) -> nn.parallel.DistributedDataParallel | None:
    """The DDP wrapper of a model, which may be compiled."""
    while isinstance(model, nn.Module):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            return model
        model = None if unwrap(model) is model else unwrap(model)
    return None
