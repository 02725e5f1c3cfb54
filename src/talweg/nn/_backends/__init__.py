"""What the model helpers need beyond `talweg.ops`: each framework's kernels and random numbers.

Every module here defines the same names, which `numpy.py` documents.
"""

from types import ModuleType


def backend(framework: str) -> ModuleType:
    """The module for `framework`. Import statements, since torch.compile can trace those."""
    if framework == "torch":
        from talweg.nn._backends import torch

        return torch
    if framework == "jax":
        from talweg.nn._backends import jax

        return jax
    if framework == "tensorflow":
        from talweg.nn._backends import tensorflow

        return tensorflow
    from talweg.nn._backends import numpy

    return numpy
