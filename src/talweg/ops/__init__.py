"""The array namespace that all of talweg's arithmetic is written against. Internal."""

from talweg.ops.base import Array, Ops
from talweg.ops.numpy import xp as host

__all__ = ["Array", "Ops", "framework_of", "host", "namespace", "work_dtype"]

_FRAMEWORKS = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "tensorflow": "tensorflow"}


def framework_of(x: object) -> str:
    """Name the library that owns `x`, without importing any. Python numbers count as NumPy's."""
    for cls in type(x).__mro__:
        if framework := _FRAMEWORKS.get(cls.__module__.partition(".")[0]):
            return framework
    return "numpy"


def namespace(x: object) -> Ops:
    """The namespace whose operations accept `x`. torch.compile can trace only plain imports."""
    match framework_of(x):
        case "torch":
            from talweg.ops import torch

            return torch.xp
        case "jax":
            from talweg.ops import jax

            return jax.xp
        case "tensorflow":
            from talweg.ops import tensorflow

            return tensorflow.xp
    return host


def work_dtype(*dtypes: str) -> str:
    """The type of state and of arithmetic for these types of parameter: float32 or wider."""
    return "float64" if "float64" in dtypes else "float32"
