"""What the types of Equinox's layers say of their arrays. Equinox itself is never imported."""

from typing import Any, NamedTuple

from talweg.layout import Shape
from talweg.recipe.overrides import Role


class Field(NamedTuple):
    """An array of a layer whose type is known.

    Attributes:
        kind: The name of that type.
        axes: Those of a single layer, so any before them are a batch. None if it may have any rank.
        role: None where the name decides, as it does between a hidden layer and the head.
    """

    kind: str
    axes: str | None
    role: Role | None = None


def is_module(node: object) -> bool:
    return "Module" in _kinds(node)


def fields(node: Any) -> dict[str, Field]:
    """The arrays of one of Equinox's layers, or of a subclass of one, by attribute."""
    for kind in _kinds(node):
        vector = Field(kind, "o", "vector")
        match kind:
            case "Linear":
                return {"weight": Field(kind, "oi"), "bias": vector}
            case "Conv" | "ConvTranspose":  # unlike torch's, both have their outputs first
                spatial = "k" * node.num_spatial_dims
                bias = vector._replace(axes="o" + spatial)
                return {"weight": Field(kind, "oi" + spatial), "bias": bias}
            case "Embedding":
                return {"weight": Field(kind, "oi", "embedding")}
            case "GRUCell" | "LSTMCell":
                weights = dict.fromkeys(("weight_ih", "weight_hh"), Field(kind, "oi", "hidden"))
                return weights | {"bias": vector, "bias_n": vector}
            case "LayerNorm" | "RMSNorm":
                vector = vector._replace(axes="o" * len(node.shape))
                return {"weight": vector, "bias": vector}
            case "GroupNorm" | "BatchNorm":
                return {"weight": vector, "bias": vector}
            case "PReLU":
                return {"negative_slope": vector._replace(axes=None)}
            case "WeightNorm":
                return {"g": vector._replace(axes=None)}
    return {}


def absent_shape(node: Any, field: Field) -> Shape:
    """A stand-in shape for an array that was filtered out of its layer.

    It is the true one only for a dense layer, whose sizes are needed to find the head.
    """
    if field.kind == "Linear" and field.role is None:
        return tuple(1 if x == "scalar" else x for x in (node.out_features, node.in_features))
    return (2,) * len(field.axes or "")


def _kinds(node: object) -> list[str]:
    return [x.__name__ for x in type(node).__mro__ if x.__module__.startswith("equinox.")]
