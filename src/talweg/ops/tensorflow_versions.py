"""The private parts of TensorFlow that talweg uses, each looked for when it is needed."""

from importlib import import_module
from typing import Any

import tensorflow as tf


def maybe_in_xla() -> bool:
    """Whether XLA may compile the operations that are being made.

    TensorFlow has no public way to tell. Without the private one, any graph may be compiled.
    """
    context = getattr(getattr(tf, "__internal__", None), "get_enclosing_xla_context", None)
    return not tf.executing_eagerly() if context is None else context() is not None


def xla_solvers() -> Any:
    """XLA's `self_adjoint_eig` and `svd`, which take a tolerance, or None if they are out of reach.

    They run only under XLA, so they are of use only if it is certain when that is.
    """
    if not hasattr(getattr(tf, "__internal__", None), "get_enclosing_xla_context"):
        return None
    try:
        xla = import_module("tensorflow.compiler.tf2xla.python.xla")
    except ImportError:
        return None
    return xla if hasattr(xla, "self_adjoint_eig") and hasattr(xla, "svd") else None
