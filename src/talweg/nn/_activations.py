"""Activations by name, with the names and costs that Lingvo gives them."""

import functools
from collections.abc import Callable
from types import ModuleType

from talweg._config import suggest
from talweg.nn._backends import backend
from talweg.ops import Array, framework_of

_FLOPS = {
    "none": 0,
    "relu": 1,
    "relu6": 1,
    "squared_relu": 2,
    "leaky_relu": 5,
    "sigmoid": 4,
    "tanh": 7,
    "softplus": 3,
    "silu": 5,
    "swish": 5,
    "gelu": 15,
    "gelu_approximate": 6,
    "gelu_raw": 15,
}
_SYNONYMS = {"swish": "silu", "gelu_raw": "gelu_approximate"}
_GATES = {
    "glu": "sigmoid",
    "bilinear_glu": "none",
    "relu_glu": "relu",
    "gelu_glu": "gelu",
    "swish_glu": "swish",
}
_FLOPS |= {name: _FLOPS[gate] + 1 for name, gate in _GATES.items()}


def activation(name: str) -> Callable[[Array], Array]:
    """The activation called `name`, as a function on any framework's arrays.

    "gelu" is exact; "gelu_approximate" and "gelu_raw" are the tanh form. "leaky_relu" has slope
    0.2. The gated ones halve the last axis into a and b, and give a·f(b).

    Args:
        name: In any letter case, one of "none", "relu", "relu6", "squared_relu", "leaky_relu",
            "sigmoid", "tanh", "softplus", "silu", "swish", "gelu", "gelu_approximate" and
            "gelu_raw", or of the gated "glu", "bilinear_glu", "relu_glu", "gelu_glu" and
            "swish_glu".

    Examples:
        >>> tw.nn.activation("squared_relu")(torch.tensor([-1.0, 3.0]))
        tensor([0., 9.])
    """
    return functools.partial(_activate, _known(name))


def activation_flops(name: str) -> int:
    """The floating-point operations that `activation(name)` is taken to cost per element.

    Args:
        name: One of the names that `activation` takes.

    Examples:
        >>> tw.nn.activation_flops("gelu")
        15
    """
    return _FLOPS[_known(name)]


def _known(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of an activation must be a string, got {name!r}")
    if name.lower() not in _FLOPS:
        raise ValueError(f"unknown activation {name!r}; {suggest(name, _FLOPS)}")
    return name.lower()


def _activate(name: str, x: Array) -> Array:
    native = backend(framework_of(x))
    x = native.dense(x)
    if name in _GATES and (len(x.shape) == 0 or (x.shape[-1] or 0) % 2):
        raise ValueError(f"{name} needs a last axis of even length, got shape {tuple(x.shape)}")
    return _apply(native, name, x)


def _apply(native: ModuleType, name: str, x: Array) -> Array:
    name = _SYNONYMS.get(name, name)
    if name in native.KERNELS:
        return native.KERNELS[name](x)
    if name in _GATES:
        a, b = native.halves(x)
        return a * _apply(native, _GATES[name], b)
    if name == "squared_relu":
        positive = _apply(native, "relu", x)
        return positive * positive
    return x
