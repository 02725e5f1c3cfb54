"""The root mean square of a tree of arrays."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from talweg.nn._backends import backend
from talweg.ops import Array, framework_of, namespace

_LARGEST_SCALE = {"float32": 1e30, "float64": 1e300}


def rms(tree: Any) -> Array:
    """√(Σ all squares / number of elements), over an array or nested collections of arrays.

    The result is float32, or float64 if any array is. The arrays are scaled before they are
    squared, so that it neither overflows nor underflows. At all zeros its gradient is 0.

    Args:
        tree: An array, or lists, dicts, other iterables or pytrees of arrays of one framework.

    Examples:
        >>> float(tw.nn.rms({"kernel": np.array([1.0, 7.0]), "bias": [np.array([5.0])]}))
        5.0
    """
    arrays = [x for x in _leaves(tree) if 0 not in tuple(x.shape)]
    frameworks = sorted({framework_of(x) for x in arrays})
    if not frameworks:
        raise ValueError("rms needs at least one element")
    if len(frameworks) > 1:
        raise TypeError(f"rms needs arrays of one framework, got {' and '.join(frameworks)}")
    xp, native = namespace(arrays[0]), backend(frameworks[0])
    dtypes = {xp.dtype(x) for x in arrays}
    if any(name.startswith("complex") for name in dtypes):
        raise TypeError("rms needs real arrays, got complex ones")
    dtype = "float64" if "float64" in dtypes else "float32"
    arrays = [xp.astype(x, dtype) for x in arrays]

    peak = functools.reduce(xp.maximum, [xp.max(abs(native.constant(x))) for x in arrays])
    scale = xp.minimum(xp.maximum(peak, 1 / _LARGEST_SCALE[dtype]), _LARGEST_SCALE[dtype])
    total = sum(xp.sum((x / scale) ** 2) for x in arrays)
    mean = total / xp.astype(sum(math.prod(native.shape(x)) for x in arrays), dtype)
    return xp.where(mean == 0, 0.0, scale * xp.sqrt(xp.where(mean == 0, 1.0, mean)))


def _leaves(tree: Any) -> Iterator[Array]:
    """The arrays in mappings, in other iterables and in JAX's pytrees, passing over None."""
    if hasattr(tree, "shape") or isinstance(tree, (int, float)):
        yield backend(framework_of(tree)).dense(tree)
    elif tree is not None:
        for child in _children(tree):
            yield from _leaves(child)


def _children(tree: Any) -> Iterable[Any]:
    if isinstance(tree, Mapping):
        return tree.values()
    if isinstance(tree, (list, tuple)):
        return tree
    jax = sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([tree]):
        return jax.tree.leaves(tree)
    if isinstance(tree, Iterable) and not isinstance(tree, str):
        return tree
    raise TypeError(f"rms needs arrays or collections of them, got {type(tree).__name__}")
