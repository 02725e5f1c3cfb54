"""What one parameter's name and shape say of its role and its axes."""

import functools
import re

from talweg.engine.names import Name, any_of
from talweg.layout import Shape
from talweg.recipe.overrides import Role

ROUTER = "it is named like a router"
IN_ROUTER = "its module's class is a router"
STATE_SPACE = "it belongs to a state-space layer"
ATTENTION = ("attn", "attention")
TABLE = "it is named like a table"

_BIAS = re.compile(r"(^|_)bias(es)?(_[a-z]{1,2})*$")
_SCALE = re.compile(r"(^|_)(scale|gamma|beta|gain|temperature)$|^(alpha|ls|lambdas?)$")
_ADAPTER_SCALES = ("ia3_l", "lora_e")  # peft keeps them by the name of the adapter
_NORM = re.compile(r"norm(alization)?$|^(ln|bn)(_[a-z]+)?$")
_STATE_SPACE = re.compile(
    r"a_(log|real|imag|re|im)s?|log_(a|a_real|dt|step)|inv_dt|lambda_(re|im)"
    r"|time_(decay|first|faaaa|(mix|maa)(_[a-vx-z]\w*)?)"
)
_ROUTER = re.compile(r"(^|_)router(_weights?|_kernel|_logits|_proj)?$")
_HEAD = re.compile(
    r"(?!pre_|conv_head|multi_head|talking)(\w+_)?(head|classifier|logits|unembed(ding)?)|embed_out"
)
_EMBEDDING = re.compile(r"embed|(^|_)(embs?|wte|wpe)($|_)")
_INPUT_LAYER = re.compile(
    r"((?<!decoder_)embed(ding|der)?s?|(^|_)emb|patch_proj\w*|pos_(\w_)?bias)$"
)
_DETECTION = re.compile(r"(class|box)_embed$")  # DETR's names for its heads
_PATCHES = re.compile(r"patch_?embed|embed_patch|^embedder$")
_PROJECTION = re.compile(r"proj|linear|dense|mapping|transform|conv|mix|mlp|(^|_)(fc|to)($|_)")
_TABLE_LAYER = re.compile(
    r"embed|(^|_)(embs?|wte|wpe|codebooks?|table|bias|queries)($|_)"
    r"|(^|_)(tok|tokens?|pos|positions)$|^shared$"
)
_TABLE = re.compile(
    any_of(
        r"pos|position\w*|pe|alibi|rel|rpb|ape|cls|table|freqs|prompts?|code(book|vector)s?"
    ).pattern
    + r"|(^|_)(tokens?|registers|queries|latent_query|probe|prototypes|centroids|anchors|slots)$"
    + r"|^(latents?(_\dd)?|memory)$"
)
_MATRIX = re.compile(r"^(param|w[a-z]?)$|^w_|weight|kernel|proj|conv|expert|filter|lora")
_CONVOLUTION = re.compile(r"conv|filter|patch_?embed")
_TRANSPOSED = re.compile(r"transpose|deconv|conv_?tr?$")
_EXPERTS = re.compile(r"expert|(^|_)mo_?e($|_)")


def role_of(name: Name, shape: Shape, is_layer: bool) -> tuple[Role, str]:
    """The role, and the reason for it. `is_layer` says that it is known to multiply an input."""
    if len(shape) < 2:
        return "vector", "it has one axis" if shape else "it is a scalar"
    if len(shape) > 2 and sum(size > 1 for size in shape) < 2:
        return "vector", "only one of its axes is longer than 1"
    if not name.weight:
        if not name.own and name.parent:  # one of a list of parameters
            name = Name.of(name.layer[:-1])
        broadcast = shape[0] == 1 and (len(shape) > 2 or "_" in name.own)
        return _role_of_bare(name.own, name.parent, broadcast)
    if name.adapter:
        return adapted(_role_of_layer(name.own, name.parent, is_layer=False)[0])
    role, reason = _role_of_layer(name.own, name.parent, is_layer or name.weight == "kernel")
    if role == "hidden" and len(shape) > 3 and name.parent.endswith("embeddings"):
        return "embedding", "it is among the embeddings"
    return role, reason


def adapted(role: Role) -> tuple[Role, str]:
    """An adapter has the role of its layer."""
    if role in ("hidden", "vector"):
        return "hidden", "it adapts a hidden layer"
    return role, "it adapts a head" if role == "head" else "it adapts an embedding"


def axes_of(name: Name, shape: Shape, role: Role, channels_last: bool) -> tuple[str, bool]:
    """The axes, and whether there is evidence for them."""
    rank = len(shape)
    if rank < 2:
        return "o" * rank, True
    if role == "embedding" and name.weight != "kernel" and (channels_last or not name.weight):
        return "o" * (rank - 1) + "i", True  # tables are (entries, width) everywhere
    if rank == 2:
        return "io" if channels_last else "oi", True
    is_kernel = name.weight == "kernel" or name.own.endswith("kernel")
    is_convolution = bool(_CONVOLUTION.search(f"{name.parent}.{name.own}"))
    if rank == 3 and is_expert(name) and not is_convolution:
        return "bio" if channels_last else "boi", channels_last and is_kernel
    spatial = "k" * (rank - 2)
    if not channels_last:
        has_window = rank > 3 and bool(name.weight) and (shape[-1] == shape[-2] or 1 in shape[2:])
        axes = "io" if _TRANSPOSED.search(name.own) else "oi"
        return axes + spatial, is_convolution or has_window
    if rank == 3 and name.layer[-1] in ("query", "key", "value"):
        return "ioo", True  # attention in Keras and Flax keeps its heads on an axis of their own
    if rank == 3 and name.layer[-1] in ("out", "attention_output"):
        return "iio", True
    return spatial + "io", is_kernel or is_convolution


def is_expert(name: Name) -> bool:
    """Whether it is named like all of a layer's experts together, and not like one of a list."""
    listed = name.layer[-1].isdigit() or (name.parent == "expert" and name.layer[-2] != "expert")
    return not listed and bool(_EXPERTS.search(name.own) or _EXPERTS.search(name.parent))


def is_bias_or_scale(name: Name) -> bool:
    return not name.weight and bool(_BIAS.search(name.own) or _SCALE.search(name.own))


@functools.lru_cache(maxsize=4096)
def _role_of_layer(own: str, parent: str, is_layer: bool) -> tuple[Role, str]:
    """The role of a layer's weight, and the reason for it, from the layer's and its parent's names.

    A dense layer or a convolution is an embedding only where it takes in the raw input.
    """
    if _ROUTER.search(own) or (parent == "router" and own in ("layer", "linear", "proj", "gate")):
        return "head", ROUTER
    if (_HEAD.fullmatch(own) and not parent.endswith(ATTENTION)) or _DETECTION.search(own):
        return "head", ROUTER if _ROUTER.search(parent) else "it is named like a head"
    if _INPUT_LAYER.search(own) or _PATCHES.search(parent):
        return "embedding", "it is named like an embedding"
    if is_layer:
        return "hidden", "it is a layer's weight"
    if _NORM.search(own):
        return "vector", "it is named like a norm"
    # A numbered layer goes by the name of its list, unless that is a diffusion model's perceptron.
    named = own or ("" if _DETECTION.search(parent) or "time" in parent else parent)
    if _TABLE_LAYER.search(named) and not _PROJECTION.search(named):
        return "embedding", "it is named like an embedding"
    if parent.endswith("embeddings") and not _PROJECTION.search(own):
        return "embedding", "it is among the embeddings"
    return "hidden", "it is a layer's weight"


@functools.lru_cache(maxsize=4096)
def _role_of_bare(own: str, parent: str, broadcast: bool) -> tuple[Role, str]:
    if _BIAS.search(own):
        return "vector", "it is named like a bias"
    if _SCALE.search(own) or parent in _ADAPTER_SCALES:
        return "vector", "it is named like a scale"
    if _STATE_SPACE.fullmatch(own):
        return "vector", STATE_SPACE
    if _ROUTER.search(own):
        return "head", ROUTER
    if _HEAD.fullmatch(own.removesuffix("_weight")) or parent.startswith("unembed"):
        return "head", "it is named like a head"
    if not _PROJECTION.search(own):
        is_plain = own.startswith("w_") or (own, parent) == ("table", "")  # a table of what?
        if _EMBEDDING.search(own) or (_TABLE.search(own) and not is_plain):
            return "embedding", TABLE
        if _EMBEDDING.search(parent):
            return "embedding", "it is among the embeddings"
    if broadcast and not _MATRIX.search(own):
        return "embedding", "it is shaped like a table that is added to a batch"
    return "hidden", "it is a matrix, and its name says no more"
