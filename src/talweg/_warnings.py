"""Warnings that point at the user's own line, however deep the call that gives them."""

import inspect
import warnings

_LIBRARIES = ("talweg", "torch", "jax", "optax", "keras", "tensorflow", "contextlib")


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
