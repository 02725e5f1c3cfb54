"""What the types of a model's modules say of their parameters.

The classes of transformers and peft are known by their names and attributes, and never imported.
"""

import functools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from talweg.engine.roles import IN_ROUTER
from talweg.recipe.overrides import Role

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTS = ("weight", "weight_v", "weight_orig")  # the older weight and spectral norms rename it
_BY_CLASS_NAME: dict[Role, re.Pattern[str]] = {
    "vector": re.compile(r"Norm(\dd)?$"),
    "embedding": re.compile(r"(Embedding|Codebook)$"),
    "head": re.compile(r"(Classifier|Loss)$"),
}
_ROUTER = re.compile(r"(Router|(Top[Kk]|Noisy|Expert)\w*Gating|Mo[Ee]\w*Gate)$")
_EXPERTS = re.compile(r"Expert|Mo[Ee]")
_CONVOLUTION = re.compile(r"Conv(\d[dD]|$)")


class Known(NamedTuple):
    """What is known of one parameter. Its name and shape decide the rest."""

    role: Role | None = None
    axes: str | None = None
    reason: str = ""
    doubt: Literal["layout", "orientation"] | None = None


def known_parameters(model: nn.Module) -> dict[int, Known]:
    """What the modules' types say of each tensor, by its `id`.

    A weight that an embedding shares is an embedding.
    """
    found: dict[int, Known] = {}
    heads: list[tuple[nn.Module, str]] = []
    for module in model.modules():
        for name, tensor in _matrices(module):
            known = _of_weight(module, tensor) if name == "weight" else None
            known = known or _of_bare(module, tensor)
            if known and (known.role == "embedding" or id(tensor) not in found):
                found[id(tensor)] = known
        if _declares_heads(type(module)):
            heads += [(x, "it is the model's output embedding") for x in _output_layers(module)]
        elif _is_router(type(module).__name__):
            layers = [x for x in module.modules() if isinstance(x, nn.Linear)]
            heads += [(x, IN_ROUTER) for x in layers if len(layers) == 1]
    for head, reason in heads:
        for name, tensor in _matrices(head):
            known = found.get(id(tensor), Known())
            if name == "weight" and known.role is None:
                found[id(tensor)] = Known("head", known.axes, reason)
    return found


def _matrices(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters of rank 2 or more, under the names that its forward pass uses."""
    own = [("weight" if name in _WEIGHTS else name, x) for name, x in module._parameters.items()]
    if "parametrizations" in module._modules and parametrize.is_parametrized(module):
        for name, originals in module.get_submodule("parametrizations").named_children():
            own += [(name, x) for x in originals.parameters(recurse=False)]
    for name, tensor in own:
        if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.ndim > 1:
            yield name, tensor


def _of_weight(module: nn.Module, weight: Tensor) -> Known | None:
    reason, spatial = _reason(type(module).__name__), "k" * (weight.ndim - 2)
    if _is_router(type(module).__name__):
        return Known("head", None, IN_ROUTER)
    if isinstance(module, nn.Linear):
        return None if spatial else Known(None, "oi", reason)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Known("embedding", None, reason)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return Known("vector", None, reason)
    if isinstance(module, nn.Bilinear):
        return Known(None, "oii", reason)
    if isinstance(module, _TRANSPOSED):
        depthwise = module.groups == module.in_channels > 1  # then each output has one input
        return Known(None, ("oo" if depthwise else "io") + spatial, reason)
    if type(module).__name__ == "Conv1D" and not spatial:  # GPT-2's dense layer
        return Known(None, "io", reason)
    if isinstance(module, _CONVOLUTIONS) or _CONVOLUTION.search(type(module).__name__):
        return Known(None, "oi" + spatial, reason)
    role = _role_of_class(type(module).__name__)
    return role and Known(role, None, reason)


def _of_bare(module: nn.Module, tensor: Tensor) -> Known | None:
    """What a module's class says of a tensor that is no layer's weight, like fused experts."""
    reason = _reason(type(module).__name__)
    if type(module).__name__.endswith("PositionBias"):
        return Known("embedding", None, reason)
    if tensor.ndim != 3 or tensor.shape[1:] == (1, 1):
        return None
    if isinstance(transposed := vars(module).get("is_transposed"), bool):
        return Known(None, "bio" if transposed else "boi", reason)
    if _EXPERTS.search(type(module).__name__):
        return Known(None, "boi", reason, "orientation")
    return None


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Those that transformers' `get_output_embeddings` gives, without peft's wrappers."""
    try:
        found = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # as some models without a head do
        return []
    layers = list(found) if isinstance(found, nn.ModuleList | list) else [found]
    return [getattr(x, "base_layer", x) for x in layers if isinstance(x, nn.Module)]


def _declares_heads(kind: type) -> bool:
    return callable(getattr(kind, "get_output_embeddings", None))


@functools.lru_cache(maxsize=256)
def _is_router(class_name: str) -> bool:
    return bool(_ROUTER.search(class_name))


@functools.lru_cache(maxsize=256)
def _role_of_class(class_name: str) -> Role | None:
    return next((role for role, x in _BY_CLASS_NAME.items() if x.search(class_name)), None)


@functools.lru_cache(maxsize=256)
def _reason(class_name: str) -> str:
    name = class_name.removeprefix("Parametrized").removeprefix("NonDynamicallyQuantizable")
    if hasattr(nn, name):
        return f"it is in an nn.{name}"
    return f"it is in {'an' if name[0] in 'AEIO' else 'a'} {name}"
