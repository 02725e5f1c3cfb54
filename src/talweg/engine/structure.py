"""What a parameter's neighbours say of it, where its own type and name left that open."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from talweg.engine import experts, heads
from talweg.engine.names import Path
from talweg.engine.roles import ATTENTION, STATE_SPACE, TABLE, adapted
from talweg.layout import Layout

if TYPE_CHECKING:
    from talweg.engine.parameters import Parameter

_STATE_SPACE = re.compile(r"ssm|mamba|^s4|^s5", re.IGNORECASE)
_EXPERT_NUMBER = re.compile(r"experts[./](?:expert_)?\d+(?=[./])")
_SYSTEM = ("A", "B", "C", "D", "Ds")  # of x′ = Ax + Bu, y = Cx + Du
_KEYS = ("key", "keys", "k", "value")


def revised(parameters: Sequence["Parameter"]) -> list["Parameter"]:
    """The parameters of one model, given input first. Each pass sees what the earlier found.

    A model may list tens of thousands of experts, so the last of each list stands for the others.
    """
    keys = [_kind(index, parameter) for index, parameter in enumerate(parameters)]
    last = dict(zip(keys, parameters, strict=True))
    found = list(last.values())
    for revisions in (_by_siblings, experts.revisions, heads.revisions, _adapters):
        for index, parameter in list(revisions(found)):
            found[index] = parameter
    changed = {
        key: new for (key, old), new in zip(last.items(), found, strict=True) if new is not old
    }
    return [
        replace(changed[key], names=x.names, dtype=x.dtype, device=x.device)
        if key in changed
        else x
        for key, x in zip(keys, parameters, strict=True)
    ]


def _kind(index: int, parameter: "Parameter") -> Hashable:
    """A key that a parameter shares only with its twins in the other experts of the same list."""
    around = _EXPERT_NUMBER.split(parameter.name)
    return (*around, parameter.shape, parameter.role) if around[1:] else index


def _by_siblings(parameters: Sequence["Parameter"]) -> Iterator[tuple[int, "Parameter"]]:
    """Revise the parameters that only their siblings explain.

    These are names too short to mean anything alone, such as a state-space layer's "A", and weights
    whose axes show in the shape of a bias.
    """
    bare: dict[Path, dict[str, Parameter]] = defaultdict(dict)
    modules: set[Path] = set()
    for parameter in parameters:
        layer = parameter.place.layer
        if not parameter.place.weight:
            bare[layer[:-1]][layer[-1]] = parameter
        if layer[-1] in _KEYS:
            modules.add(layer[:-1])
    for index, parameter in enumerate(parameters):
        name = parameter.place
        if parameter.role != "hidden":
            continue
        if name.weight == "weight" and parameter.doubt == "layout":
            bias = bare.get(name.layer, {}).get("bias")
            if bias and bias.shape == parameter.shape[:1] and parameter.layout.axes[0] == "o":
                yield index, replace(parameter, doubt=None)
        elif parameter.doubt == "layout" and _has_heads(parameter, bare[name.layer[:-1]]):
            layout = Layout(parameter.shape, "oii" if name.own == "o" else "ioo")
            yield index, replace(parameter, layout=layout, doubt=None)
        elif not name.weight and name.layer[-1] in _SYSTEM:
            siblings = bare[name.layer[:-1]].values()
            if _STATE_SPACE.search(name.parent) or any(x.reason == STATE_SPACE for x in siblings):
                yield index, replace(parameter, role="vector", reason=STATE_SPACE, doubt=None)
        elif not name.weight and name.own == "query" and name.layer[:-1] not in modules:
            yield index, replace(parameter, role="embedding", reason=TABLE, doubt=None)


def _has_heads(parameter: "Parameter", siblings: dict[str, "Parameter"]) -> bool:
    """Whether this is an attention weight of (width, heads, size), as in XLNet.

    The sign of that is a bias of (heads, size) beside it.
    """
    biases = (x.shape for name, x in siblings.items() if name.endswith("_bias"))
    in_attention = parameter.place.parent.endswith(ATTENTION)
    return in_attention and len(parameter.shape) == 3 and parameter.shape[1:] in biases


def _adapters(parameters: Sequence["Parameter"]) -> Iterator[tuple[int, "Parameter"]]:
    """Give each low-rank adapter the role of its layer, if that layer is among the parameters."""
    adapters = {i: x for i, x in enumerate(parameters) if x.place.adapter and x.role != "vector"}
    if not adapters:
        return
    weights = (x for x in parameters if x.place.weight and x.role != "vector")
    layers = {x.place.layer: x.role for x in weights if not x.place.adapter}
    for index, adapter in adapters.items():
        role, reason = adapted(layers.get(adapter.place.layer, adapter.role))
        yield index, replace(adapter, role=role, reason=reason)
