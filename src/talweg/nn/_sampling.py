"""Gumbel noise, and sampling from a softmax with it."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from talweg.nn._backends import backend
from talweg.ops import Array, framework_of, namespace

_WORKING_TYPES = dict.fromkeys(("float16", "bfloat16", "float32"), "float32")
_WORKING_TYPES["float64"] = "float64"


def gumbel(
    shape: int | Sequence[int],
    generator: Any,
    *,
    temperature: float = 1.0,
    low: float = 1e-9,
    high: float = 1.0,
    dtype: Any = None,
) -> Array:
    """Draw Gumbel noise, −temperature·ln(−ln u), with u uniform in [low, high) and never 0 or 1.

    Args:
        shape: The shape of the result.
        generator: A `numpy.random.Generator`, a `torch.Generator`, a JAX key, a
            `tf.random.Generator`, or a TensorFlow seed of two integers. The result is an array of
            its framework.
        temperature: A factor on the noise.
        low: The lower end of u's range.
        high: The upper end of u's range.
        dtype: A name, or one of that framework's types. Half precision is drawn in float32 and
            rounded at the end, since a half-precision u would cut off the upper tail.

    Examples:
        >>> noise = tw.nn.gumbel(100_000, np.random.default_rng(0))
        >>> round(float(noise.mean()), 1)  # Euler's constant, 0.577
        0.6
    """
    native = backend(_owner(generator))
    name = dtype if isinstance(dtype, str) else native.dtype_name(dtype)
    if name not in _WORKING_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(_WORKING_TYPES)}, got {dtype!r}")
    _check(temperature, low, high)
    axes: Any = (shape,) if isinstance(shape, numbers.Integral) else shape
    u = native.uniform(generator, axes, _WORKING_TYPES[name])
    return namespace(u).astype(_noise(u, temperature, low, high), name)


def sample(
    logits: Array,
    generator: Any = None,
    *,
    temperature: float = 1.0,
    axis: int = -1,
    low: float = 1e-9,
    high: float = 1.0,
) -> Array:
    """Draw indices from softmax(logits/temperature), as the argmax of logits plus `gumbel` noise.

    Args:
        logits: An array of any framework. A logit of −inf is never drawn.
        generator: One of the logits' framework, as for `gumbel`. Without one, torch and TensorFlow
            use their global generator and NumPy a fresh one. JAX needs a key.
        temperature: A higher one makes the draw more even, and 0 takes the largest logit.
        axis: The axis that runs over the choices. The result lacks it.
        low: The lower end of the range of the uniform numbers behind the noise.
        high: The upper end of that range.

    Examples:
        >>> tw.nn.sample(torch.tensor([[0.0, 2.0, 1.0]]), temperature=0)
        tensor([1])
    """
    framework = framework_of(logits)
    if generator is not None and _owner(generator) != framework:
        raise TypeError(f"{framework} logits need a {framework} generator, got {generator!r}")
    _check(temperature, low, high)
    xp, native = namespace(logits), backend(framework)
    logits = native.constant(native.dense(logits))
    dtype = _WORKING_TYPES.get(xp.dtype(logits), "float32")
    u = native.uniform(generator, native.shape(logits), dtype, logits)
    return native.argmax(xp.astype(logits, dtype) + _noise(u, temperature, low, high), axis)


def _owner(generator: Any) -> str:
    """TensorFlow alone takes a plain pair of integers for a generator."""
    pair = isinstance(generator, (list, tuple)) and len(generator) == 2
    return "tensorflow" if pair else framework_of(generator)


def _check(temperature: Array, low: float, high: float) -> None:
    if isinstance(temperature, numbers.Real) and not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    if not 0 <= low < high <= 1:
        raise ValueError(f"low and high must satisfy 0 ≤ low < high ≤ 1, got {low} and {high}")


def _noise(u: Array, temperature: Array, low: float, high: float) -> Array:
    """Gumbel noise from `u`, which is uniform in [0, 1)."""
    xp = namespace(u)
    dtype = xp.dtype(u)
    limits = np.finfo(dtype)
    u = low + (high - low) * u
    u = xp.minimum(xp.maximum(u, float(limits.tiny)), 1 - float(limits.epsneg))
    if not isinstance(temperature, (int, float)):
        temperature = xp.astype(temperature, dtype)
    return -temperature * xp.log(-xp.log(u))
