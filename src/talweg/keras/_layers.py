"""What the class of a layer says of its weights."""

from collections.abc import Iterator
from typing import NamedTuple

import keras
from keras import layers

from talweg.keras import _hooks
from talweg.keras._parameters import Variable
from talweg.recipe.overrides import Role

NORMS = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
)
_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_RECURRENT = (
    *(layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell),
    *(layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D),  # whose cell Keras does not export
)


class Known(NamedTuple):
    """What is certain of one weight.

    Attributes:
        role: None for a projection, which its place or its name may make a head.
        adapts: For a factor of LoRA, the kernel whose role it shares.
    """

    role: Role | None
    axes: str | None = None
    layer: str = ""
    adapts: Variable = None

    @property
    def convolves(self) -> bool:
        return "k" in (self.axes or "")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and all that it holds, each before its own sublayers."""
    return _hooks.attribute(model, "_flatten_layers")()


def learnable(model: keras.Layer) -> set[int]:
    """The `id` of each weight that is trained or merely frozen, and so no statistic or state."""
    owned = (_hooks.attribute(layer, "_trainable_variables") for layer in all_layers(model))
    return {id(weight) for weights in (model.trainable_weights, *owned) for weight in weights}


def known_weights(model: keras.Layer) -> dict[int, Known]:
    """What is known of each weight that one of Keras' layers or a subclass made, by its `id`."""
    found: dict[int, Known] = {}
    for layer in all_layers(model):  # so a sublayer has the last word on its own weights
        for weight, known in _of_layer(layer):
            if known.axes is None or len(known.axes) == len(weight.shape):
                found[id(weight)] = known._replace(layer=type(layer).__name__)
    for layer in all_layers(model):
        if isinstance(layer, _ATTENTION):  # its "gate" is no router, and its output no head
            for key in found.keys() & set(map(id, layer.weights)):
                role = found[key].role or "hidden"
                found[key] = found[key]._replace(role=role, layer=type(layer).__name__)
    return found


def has_tied_head(model: keras.Layer) -> bool:
    """Whether a `ReversibleEmbedding` gives the logits with its own table."""
    tables = (layer for layer in all_layers(model) if isinstance(layer, layers.Embedding))
    return any(getattr(table, "tie_weights", False) for table in tables)


def _of_layer(layer: keras.Layer) -> Iterator[tuple[Variable, Known]]:
    weights = layer.weights
    kernel = next((weight for weight in weights if weight.name == "kernel"), None)
    for weight in weights:
        known = _of_weight(layer, weight.name, len(weight.shape))
        if known is None and kernel is not None and weight.name.startswith("lora_kernel_"):
            known = _of_factor(layer, weight.name, kernel)
        if known is not None:
            yield weight, known


def _of_weight(layer: keras.Layer, name: str, rank: int) -> Known | None:
    spatial = "k" * (rank - 2)
    match name:
        case "gamma" | "beta" | "scale" if isinstance(layer, NORMS):
            return Known("vector")
        case "alpha" if isinstance(layer, layers.PReLU):
            return Known("vector")
        case "bias" if isinstance(layer, (layers.EinsumDense, *_RECURRENT)):
            return Known("vector")
        case "embeddings" | "lora_embeddings_a" | "lora_embeddings_b":
            return Known("embedding", "oi") if isinstance(layer, layers.Embedding) else None
        case "reverse_embeddings" if isinstance(layer, layers.Embedding):
            return Known("head", "io")
        case "kernel" | "recurrent_kernel" if isinstance(layer, _RECURRENT):
            return Known("hidden", spatial + "io")
        case "kernel" if isinstance(layer, layers.EinsumDense):
            axes = _einsum_axes(layer.equation)
            return Known(None, axes) if {"i", "o"} <= set(axes) else Known("vector")
        case "kernel" if isinstance(layer, (layers.Dense, *_CONVOLUTIONS)):
            return Known(None, spatial + "io")
        case "kernel" if isinstance(layer, _TRANSPOSED):
            return Known(None, spatial + "oi")
        case "kernel" | "depthwise_kernel" if isinstance(layer, _DEPTHWISE + _SEPARABLE):
            return Known("hidden", spatial + "oo")  # each output has one input
        case "pointwise_kernel" if isinstance(layer, _SEPARABLE):
            return Known(None, spatial + "io")
    return None


def _of_factor(layer: keras.Layer, name: str, kernel: Variable) -> Known | None:
    """What is known of a LoRA factor, from the kernel that it adapts.

    LoRA cuts a kernel at its last axis: factor "a" has all the others, and "b" has that one.
    """
    whole = _of_weight(layer, "kernel", len(kernel.shape))
    if whole is None or whole.axes is None:
        return whole
    last = "oi" if whole.axes.endswith("i") else "io"
    return whole._replace(axes=whole.axes if name.endswith("a") else last, adapts=kernel)


def _einsum_axes(equation: str) -> str:
    """The layout of an `EinsumDense` kernel, from its equation.

    An axis that is summed over is an input, one that is new in the result is an output, and one
    that both sides have is a batch.
    """
    operands, _, result = equation.replace(" ", "").partition("->")
    given, _, kernel = operands.partition(",")
    return "".join("i" if x not in result else "b" if x in given else "o" for x in kernel)
