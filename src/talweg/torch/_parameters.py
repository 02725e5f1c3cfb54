"""Describes torch parameters to the engine, using what their modules and names give away."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from talweg.engine.parameters import Hints, Parameter, complete, describe
from talweg.ops.torch import xp
from talweg.recipe.overrides import Role

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def survey(
    source: nn.Module | Iterable[Any], hints: Hints | None = None
) -> tuple[list[Tensor], list[Parameter]]:
    """The distinct parameters of a model or of a list, named or not, and their descriptions."""
    if isinstance(source, nn.Module):
        found = of_model(source)
    else:
        pairs = (x if isinstance(x, tuple) else (unnamed(i), x) for i, x in enumerate(source))
        found = of_named(pairs)
    return list(found), complete(list(found.values()), hints)


def of_model(model: nn.Module) -> dict[Tensor, Parameter]:
    """Names are those of the bare model, without what DDP or `torch.compile` puts before them."""
    while (inner := unwrap(model)) is not model:
        model = inner
    found = of_named(model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        role, axes = _known(module, weight) if weight is not None else (None, None)
        if weight is not None and (role or axes):
            found[weight] = _describe(found[weight].names, weight, role, axes)
    return found


def of_named(pairs: Iterable[tuple[str, Tensor]]) -> dict[Tensor, Parameter]:
    """A tensor that comes twice is tied, and goes by both names."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be optimised, but {name} is {type(tensor).__name__}")
        names.setdefault(tensor, []).append(without_wrappers(name))
    return {tensor: _describe(aliases, tensor) for tensor, aliases in names.items()}


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def unnamed(position: int) -> str:
    return f"param{position}"


def of_unnamed(position: int, tensor: Tensor) -> Parameter:
    parameter = of_named([(unnamed(position), tensor)])[tensor]
    matrix = parameter.role != "vector"
    return replace(parameter, reason="it has no name", doubt="role") if matrix else parameter


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside one wrapper, or the module itself."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return model.module
    return dict(model.named_children()).get("_orig_mod", model)


def as_it_is_now(parameter: Parameter, tensor: Tensor) -> Parameter:
    """A description, after `.to()`, a resizing and the like."""
    shape, dtype, device = tuple(tensor.shape), xp.dtype(tensor), str(tensor.device)
    if len(shape) != len(parameter.shape):
        raise ValueError(
            f"{parameter.name} had shape {parameter.shape} and now has {shape}, so its axes have "
            "lost their meaning; build a new optimiser"
        )
    if (shape, dtype, device) == (parameter.shape, parameter.dtype, parameter.device):
        return parameter
    return replace(
        parameter, layout=replace(parameter.layout, shape=shape), dtype=dtype, device=device
    )


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO-3 has replaced the tensor by a flat piece of it."""
    return any(hasattr(tensor, mark) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_id"))


def _known(module: nn.Module, weight: Tensor) -> tuple[Role | None, str | None]:
    if weight.ndim < 2:
        return None, None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding", None
    if isinstance(module, _NORMS):
        return "vector", None
    if isinstance(module, _TRANSPOSED) or type(module).__name__ == "Conv1D":  # of transformers
        return None, "io" + "k" * (weight.ndim - 2)
    return None, None


def _describe(
    names: Sequence[str], tensor: Tensor, role: Role | None = None, axes: str | None = None
) -> Parameter:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{names[0]} has no shape yet; run the model once to make its lazy layers")
    shape, dtype, device = tensor.shape, xp.dtype(tensor), str(tensor.device)
    return describe(names, shape, dtype, channels_last=False, axes=axes, role=role, device=device)
