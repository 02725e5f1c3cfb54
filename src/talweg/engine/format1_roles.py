"""The roles and layouts that talweg gave parameters when it saved format 1.

torch's and JAX's state of that format does not say them, and a run goes on with the routing that it
had. So these rules are part of the format, and never change.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from talweg.engine.parameters import Parameter
from talweg.layout import Layout
from talweg.recipe.overrides import Role

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe)($|[._\d])", re.IGNORECASE)
_HEAD = re.compile(r"(^|_)(head|classifier|logits|unembed\w*)$|^embed_out$", re.IGNORECASE)
_WEIGHTS, _VECTORS = ("weight", "kernel", "w"), ("bias", "scale", "gamma", "beta")


def by_name(parameter: Parameter, channels_last: bool) -> Parameter:
    """The parameter with the role and the layout that format 1 read from its name and shape."""
    role = _role(parameter)
    layout = Layout(parameter.shape, _axes(parameter, role, channels_last))
    return replace(parameter, role=role, layout=layout, doubt=None)


def with_head(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The parameters with the head that format 1 chose where none was named like one.

    That was the last layer, if it was dense, followed another and ended no block.
    """
    named = any(p.role == "head" or (p.role == "embedding" and p.names[1:]) for p in parameters)
    layers = [p for p in parameters if p.role != "vector"]
    hidden = [p for p in layers if p.role == "hidden" and _has_layer(p)]
    if named or not hidden or len(layers) < 2 or len((last := hidden[-1]).shape) != 2:
        return list(parameters)
    if _place(last) in map(_place, hidden[:-1]):
        return list(parameters)
    return [replace(p, role="head") if p is last else p for p in parameters]


def _has_layer(parameter: Parameter) -> bool:
    return len(parameter.path) > 1 and parameter.path[-1] in _WEIGHTS


def _layer(parameter: Parameter) -> str:
    return parameter.path[-2 if _has_layer(parameter) else -1]


def _place(parameter: Parameter) -> object:
    block = re.sub(r"_?\d+", "", ".".join(parameter.path[:-2]))
    return block, parameter.path[-2:], parameter.shape


def _role(parameter: Parameter) -> Role:
    rank, long_axes = len(parameter.shape), sum(size > 1 for size in parameter.shape)
    if rank < 2 or (rank > 2 and long_axes < 2) or parameter.path[-1] in _VECTORS:
        return "vector"
    if _HEAD.search(_layer(parameter)):
        return "head"
    return "embedding" if _EMBEDDING.search(".".join(parameter.path[-3:])) else "hidden"


def _axes(parameter: Parameter, role: Role, channels_last: bool) -> str:
    rank, leaf = len(parameter.shape), parameter.path[-1]
    if rank < 2:
        return "o" * rank
    if role == "embedding" and leaf != "kernel" and (channels_last or leaf != "weight"):
        return "o" * (rank - 1) + "i"
    if not channels_last:
        return "oi" + "k" * (rank - 2)
    if rank == 3 and _layer(parameter) in ("query", "key", "value"):
        return "ioo"
    if rank == 3 and _layer(parameter) in ("out", "attention_output"):
        return "iio"
    return "k" * (rank - 2) + "io"
