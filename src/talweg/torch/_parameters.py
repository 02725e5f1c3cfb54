"""Describes torch parameters to the engine, using what their modules and names give away."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from talweg.engine.parameters import Hints, Parameter, complete, describe
from talweg.ops.torch import xp
from talweg.torch._layers import Known, known_parameters

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_UNKNOWN = Known()


def survey(
    source: nn.Module | Iterable[Any], hints: Hints | None = None
) -> tuple[list[Tensor], list[Parameter]]:
    """The distinct parameters of a model or of a list, named or not, and their descriptions."""
    if isinstance(source, nn.Module):
        found = of_model(source)
    else:
        members = list(source)
        pairs = (x if isinstance(x, tuple) else (unnamed(i), x) for i, x in enumerate(members))
        found = of_named(pairs)
        for position, x in enumerate(members):
            if isinstance(x, Tensor) and found[x].name == unnamed(position):
                found[x] = replace(of_unnamed(position, x), names=found[x].names)
    return list(found), complete(list(found.values()), hints)


def of_model(model: nn.Module) -> dict[Tensor, Parameter]:
    """Describe a model's parameters, named without what DDP or `torch.compile` puts in front."""
    while (inner := unwrap(model)) is not model:
        model = inner
    known, names = known_parameters(model), _names(model.named_parameters(remove_duplicate=False))
    return {x: _describe(aliases, x, known.get(id(x), _UNKNOWN)) for x, aliases in names.items()}


def of_named(pairs: Iterable[tuple[str, Tensor]]) -> dict[Tensor, Parameter]:
    """Describe named parameters. A tensor that comes twice is tied, and goes by both names."""
    return {x: _describe(aliases, x, _UNKNOWN) for x, aliases in _names(pairs).items()}


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name) if "_mod" in name else name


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
    """The description with the tensor's present shape, type and device, as after `.to()`."""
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


def _names(pairs: Iterable[tuple[str, Tensor]]) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be optimised, but {name} is {type(tensor).__name__}")
        names.setdefault(tensor, []).append(without_wrappers(name))
    return names


def _describe(names: Sequence[str], tensor: Tensor, known: Known) -> Parameter:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{names[0]} has no shape yet; run the model once to make its lazy layers")
    parameter = describe(
        names,
        tensor.shape,
        xp.dtype(tensor),
        channels_last=False,
        axes=known.axes,
        role=known.role,
        device=str(tensor.device),
        reason=known.reason,
    )
    if known.doubt and parameter.role == "hidden":
        return replace(parameter, doubt=known.doubt)
    return parameter
