"""Keras' variables, and on TensorFlow raw ones too."""

from typing import Any, TypeAlias

import keras

Variable: TypeAlias = Any
"""A Keras variable or, on TensorFlow, a `tf.Variable`."""


def is_trained(variable: Variable) -> bool:
    """False for the scales of float8 layers, which Keras overwrites with their "gradients"."""
    return not getattr(variable, "overwrite_with_gradient", False)


def path(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def check_shape(variable: Variable, given: Any, what: str) -> None:
    """Raise unless `given`, which in TensorFlow may be partly unknown, is the variable's shape."""
    shape = tuple(variable.shape)
    if not getattr(given, "is_compatible_with", lambda shape: tuple(given) == shape)(shape):
        raise ValueError(f"{path(variable)} has shape {shape}, but its {what} has {tuple(given)}")
