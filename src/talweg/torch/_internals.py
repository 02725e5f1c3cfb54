"""Every private part of torch that talweg uses, each with a public way to do without it.

Any release may move these, so they are looked for and never imported.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, distributed


def _find(path: str, root: object = torch) -> Any:
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split("."), root)


_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
_profiler_enabled = _find("autograd._profiler_enabled")
_optimizer_module = sys.modules[torch.optim.Optimizer.__module__]
_global_hooks = [_find(f"_global_optimizer_{x}_hooks", _optimizer_module) for x in ("pre", "post")]
_foreach_mul_ = _find("_foreach_mul_")
_tree_map = _find("utils._pytree.tree_map")


def quick_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors, true only if they have these types, shapes and strides.

    It is the check with which `torch.compile` guards its inputs. Without that it is never true, and
    the caller compares in Python, at about 2 µs a tensor.
    """
    with suppress(TypeError, AttributeError):
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda *_: False


def is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler may be listening to the optimiser's steps."""
    return has_hooks(optimizer) or not _profiler_enabled or _profiler_enabled()


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any step hook may be registered, on this optimiser or on all."""
    tables = (
        getattr(optimizer, "_optimizer_step_pre_hooks", None),
        getattr(optimizer, "_optimizer_step_post_hooks", None),
        *_global_hooks,
    )
    return any(tables) or None in tables


def version(x: Tensor) -> object:
    """A value that changes when the tensor is written to, or always if torch has no counter."""
    return getattr(x, "_version", object())


def multiply_in_place(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply tensors on one device by a number that is there too, in few launches."""
    if _foreach_mul_:
        _foreach_mul_(tensors, factor)
        return
    for x in tensors:
        x.mul_(factor)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Map over lists, tuples and dicts, and over the classes registered with torch if it tells."""
    if _tree_map:
        return _tree_map(function, nest)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, x) for key, x in nest.items()}
    if not isinstance(nest, list | tuple):
        return function(nest)
    items = (map_leaves(function, x) for x in nest)
    return getattr(nest, "_make", type(nest))(items)


def group_store(group: Any) -> Any:
    """The key-value store through which a process group's ranks met, or None."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    older = _find("distributed_c10d._get_process_group_store", distributed)
    return older and older(group)


def mesh_group(mesh: Any) -> Any:
    """One process group over all the ranks of a device mesh. Each of them must call this."""
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.size() == distributed.get_world_size():
        return distributed.group.WORLD
    if hasattr(mesh, "_flatten"):
        return mesh._flatten().get_group()
    return _new_group(distributed.group.WORLD, tuple(mesh.mesh.flatten().tolist()))


@functools.cache
def _new_group(world: Any, ranks: tuple[int, ...]) -> Any:
    """Made once for each world, since a group's connections last as long as that does."""
    return distributed.new_group(list(ranks), use_local_synchronization=True)
