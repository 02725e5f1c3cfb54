"""What the engine can know of a variable from its path, shape and type."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import keras

from talweg.engine.parameters import Hints, Parameter, complete, describe

Variable: TypeAlias = Any
"""A Keras variable or, on TensorFlow, a `tf.Variable`."""

_DEPTHWISE = re.compile(r"depthwise[^/]*/kernel$|depthwise_kernel$")
_TRANSPOSED = re.compile(r"(transpose|deconv)[^/]*/kernel$")


def is_trained(variable: Variable) -> bool:
    """False for the scales of float8 layers, which Keras overwrites with their "gradients"."""
    return not getattr(variable, "overwrite_with_gradient", False)


def describe_all(variables: Sequence[Variable], hints: Hints) -> list[Parameter]:
    """Each is named by its path. A repeated path becomes "path#2", and still answers to "path"."""
    parameters, seen = [], Counter[str]()
    for parameter in complete([_describe(variable) for variable in variables], hints):
        name = parameter.name
        seen[name] += 1
        names = (f"{name}#{seen[name]}", name) if seen[name] > 1 else (name,)
        parameters.append(replace(parameter, names=names))
    return parameters


def path(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def check_shape(variable: Variable, given: Any, what: str) -> None:
    """`given` may be one of TensorFlow's partly unknown shapes."""
    shape = tuple(variable.shape)
    if not getattr(given, "is_compatible_with", lambda shape: tuple(given) == shape)(shape):
        raise ValueError(f"{path(variable)} has shape {shape}, but its {what} has {tuple(given)}")


def _describe(variable: Variable) -> Parameter:
    dtype = keras.backend.standardize_dtype(variable.dtype)
    axes = _convolution_axes(path(variable), len(variable.shape))
    return describe([path(variable)], variable.shape, dtype, channels_last=True, axes=axes)


def _convolution_axes(name: str, rank: int) -> str | None:
    """The axes of the kernels that are not (..., in, out), where the path gives them away."""
    if rank > 2 and _DEPTHWISE.search(name):
        return "k" * (rank - 2) + "oo"  # (..., channels, multiplier): each output has one input
    if rank > 2 and _TRANSPOSED.search(name):
        return "k" * (rank - 2) + "oi"
    return None
