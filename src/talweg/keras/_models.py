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


def describe_model(model: keras.Layer) -> list[tuple[Variable, Parameter]]:
    """Frozen and quantised weights are among them, so that the others keep their roles."""
    known, learnable = _layers.known_weights(model), _layers.learnable(model)
    weights = [x for x in model.weights if is_trained(x) and (id(x) in known or id(x) in learnable)]
    found = {
        id(weight): _by_class(weight, known[id(weight)]) if id(weight) in known else guess
        for weight, guess in zip(weights, _names.by_name(weights), strict=True)
    }
    factors = {key: id(x.adapts) for key, x in known.items() if x.adapts is not None}
    found |= _heads(model, {key: x for key, x in found.items() if key not in factors}, known)
    for factor, kernel in factors.items():
        found[factor] = replace(found[factor], role=found[kernel].role, reason=found[kernel].reason)
    return [(weight, found[id(weight)]) for weight in weights]


def _by_class(weight: Variable, known: Known) -> Parameter:
    """A name can make a projection a head or a router, and an embedding only of patches."""
    parameter = replace(_names.described(weight, None, known.axes), doubt=None)
    of_patches = known.convolves or _PATCHES.search(parameter.name)
    is_named = of_patches if parameter.role == "embedding" else parameter.role != "hidden"
    if known.role is None and is_named:
        return parameter
    parameter = _names.described(weight, known.role or "hidden", known.axes)
    return replace(parameter, reason=f"its layer is {known.layer}", doubt=None)


def _heads(
    model: keras.Layer, parameters: dict[int, Parameter], known: dict[int, Known]
) -> dict[int, Parameter]:
    """Those that their place makes heads, by the `id` of the weight."""
    matrices = {
        key: known.get(key)
        for key, parameter in parameters.items()
        if parameter.role != "vector" or (key in known and known[key].role is None)
    }
    heads = [id(weight) for weight in HeadFinder(matrices).heads(model)]
    if heads or has_graph(model) or _layers.has_tied_head(model):
        reason = "it gives an output of the model"
        return {key: replace(parameters[key], role="head", reason=reason) for key in heads}
    guesses = zip(parameters, complete(list(parameters.values()), None), strict=True)
    return {
        key: replace(parameters[key], role="head", reason=guess.reason)
        for key, guess in guesses
        if guess.role == "head" and not (key in known and known[key].role)
    }
