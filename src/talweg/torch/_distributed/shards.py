"""DTensors: which part of a tensor each rank holds."""

import math
import sys
from typing import Any, TypeAlias

import torch
from torch import Tensor

Box: TypeAlias = tuple[slice, ...]


def is_sharded(x: object) -> bool:
    """Whether `x` is a DTensor, without the import that plain models have no need of."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def are_alike(a: Any, b: Any) -> bool:
    """Whether two tensors are sharded in the same way, or neither is sharded."""
    first, second = (is_sharded(x) and (x.device_mesh, x.placements) for x in (a, b))
    return first == second


def local(x: Any, like: Any) -> Tensor:
    """The part of `x`, sharded or whole, that matches this rank's part of `like`."""
    if not is_sharded(like):
        return whole(x)
    if not is_sharded(x):
        return x[boxes(like)[torch.distributed.get_rank()]]
    if not are_alike(x, like):
        x = _on_its_mesh(x).redistribute(like.device_mesh, like.placements)
    with torch.no_grad():
        part = x.to_local()
    return part.wait() if hasattr(part, "wait") else part


def whole(x: Any) -> Tensor:
    """All of `x`, on its own device. If it is sharded, every rank must call this."""
    return _on_its_mesh(x).full_tensor().to(x.device) if is_sharded(x) else x


def reshard(model: torch.nn.Module) -> None:
    """Drop the whole weights that FSDP2 keeps after a forward pass that had no backward pass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if isinstance(module, getattr(fsdp, "FSDPModule", ())):
            module.reshard()  # type: ignore[operator]


def _on_its_mesh(x: Any) -> Any:
    """A DTensor moved to its mesh's device. Collectives cannot reach one that is offloaded."""
    kind = x.device_mesh.device_type
    return x if x.device.type == kind else x.to(kind)


def pieces(x: Any) -> int:
    """How many different parts the ranks hold."""
    if not is_sharded(x):
        return 1
    sizes = zip(x.device_mesh.shape, x.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def boxes(x: Any) -> dict[int, Box]:
    """The part of a DTensor that each rank of its mesh holds, by global rank."""
    from torch.distributed.tensor import Replicate, Shard

    if unknown := [p for p in x.placements if type(p) not in (Replicate, Shard)]:
        raise NotImplementedError(
            f"a parameter placed as {unknown[0]} cannot be assembled; only element-wise rules "
            "without pruning can train it"
        )
    mesh = x.device_mesh.mesh
    found = {}
    for coordinates in torch.ones_like(mesh).nonzero().tolist():
        spans = [range(size) for size in x.shape]
        for placement, position, count in zip(x.placements, coordinates, mesh.shape, strict=True):
            if isinstance(placement, Shard):
                chunk = -(-len(spans[placement.dim]) // count)
                spans[placement.dim] = spans[placement.dim][position * chunk :][:chunk]
        found[int(mesh[tuple(coordinates)])] = tuple(slice(s.start, s.stop) for s in spans)
    return found
