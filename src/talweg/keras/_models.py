"""Describes a model's weights by the classes of its layers, then by its graph and its names."""

import re
from dataclasses import replace

import keras

from talweg.engine.parameters import Parameter, complete
from talweg.keras import _layers, _names
from talweg.keras._heads import HeadFinder, has_graph
from talweg.keras._layers import Known
from talweg.keras._parameters import Variable, is_trained

_PATCHES = re.compile("patch", re.IGNORECASE)
_ROUTER = re.compile("rout|gate|gating", re.IGNORECASE)


def describe_model(model: keras.Layer) -> list[tuple[Variable, Parameter]]:
    """Each of a model's weights with its description.

    Frozen and quantised weights are included, so that the others keep their roles.
    """
    known, learnable = _layers.known_weights(model), _layers.learnable(model)
    weights = [x for x in model.weights if is_trained(x) and (id(x) in known or id(x) in learnable)]
    found = {
        id(weight): _by_class(weight, known[id(weight)]) if id(weight) in known else guess
        for weight, guess in zip(weights, _names.by_name(weights), strict=True)
    }
    factors = {key: id(x.adapts) for key, x in known.items() if x.adapts is not None}
    found |= _in_their_places(
        model, {key: x for key, x in found.items() if key not in factors}, known
    )
    for factor, kernel in factors.items():
        found[factor] = replace(found[factor], role=found[kernel].role, reason=found[kernel].reason)
    return [(weight, found[id(weight)]) for weight in weights]


def _by_class(weight: Variable, known: Known) -> Parameter:
    """Describe a weight whose layer's class is known.

    If that is a projection, its name may still make it a head, a router or a patch embedding.
    """
    parameter = replace(_names.described(weight, None, known.axes), doubt=None)
    of_patches = known.convolves or _PATCHES.search(parameter.name)
    is_named = of_patches if parameter.role == "embedding" else parameter.role != "hidden"
    if known.role is None and is_named:
        return parameter
    parameter = _names.described(weight, known.role or "hidden", known.axes)
    return replace(parameter, reason=f"its layer is {known.layer}", doubt=None)


def _in_their_places(
    model: keras.Layer, parameters: dict[int, Parameter], known: dict[int, Known]
) -> dict[int, Parameter]:
    """Revise the roles from each weight's place: heads by the graph, the rest by the engine."""
    projections = {key for key, x in known.items() if x.role is None}
    matrices = (key for key, x in parameters.items() if x.role != "vector" or key in projections)
    heads = list(map(id, HeadFinder({key: known.get(key) for key in matrices}).heads(model)))
    has_outputs = bool(heads) or has_graph(model) or _layers.has_tied_head(model)
    found = dict(parameters)
    for key, guess in zip(parameters, complete(list(parameters.values()), None), strict=True):
        if guess.role != "head":
            found[key] = found[key] if key in known else guess
        elif key in projections or key not in known:
            is_routing = _ROUTER.search("/".join(guess.path[-3:]))  # no output tells of a router
            found[key] = guess if is_routing or not has_outputs else found[key]
    reason = "it gives an output of the model"
    return found | {key: replace(found[key], role="head", reason=reason) for key in heads}
