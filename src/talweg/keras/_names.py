"""What the paths and shapes of variables say of them, where their layers are not known."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import keras

from talweg.engine import format1_roles
from talweg.engine.parameters import Parameter, describe
from talweg.keras._parameters import Variable, path
from talweg.layout import Layout, Shape
from talweg.recipe.overrides import Role

# Format 1 had these two as well, so they never change.
_DEPTHWISE = re.compile(r"depthwise[^/]*/kernel$|depthwise_kernel$")
_TRANSPOSED = re.compile(r"(transpose|deconv)[^/]*/kernel$")

_DEPTHWISE_FOR_SHORT = re.compile(r"(^|[/_])dw(_?conv)?(_?\d+)?/kernel$")
_FACTOR = re.compile(r"lora_kernel_[ab]$")
_SLOPES = re.compile(r"p_?re_?lu[^/]*/alpha$")
_GATE = re.compile(r"attention[^/]*/gate/kernel$")
_PROJECTIONS = re.compile(r"(^|/)(query|key|value|out|attention_output)/kernel$")
_KERNEL = re.compile(r"(^|[/_])kernel$")
_CONVOLUTION = re.compile(r"(conv|depthwise)[^/]*/[^/]*kernel$|wise_kernel$", re.IGNORECASE)
_NO_CONVOLUTION = re.compile(r"(einsum|expert|moe)[^/]*/[^/]*$", re.IGNORECASE)
_WIDEST_WINDOW = 32


def by_name(variables: Sequence[Variable]) -> list[Parameter]:
    """Describe each variable by its own name and shape. No head is found by its place yet."""
    shapes = {path(variable): tuple(variable.shape) for variable in variables}
    guesses = (described(x, *_named(_whole(path(x)), len(x.shape))) for x in variables)
    return [_doubted(guess, shapes) for guess in guesses]


def described(variable: Variable, role: Role | None, axes: str | None) -> Parameter:
    """Describe a variable with this role and these axes. The engine guesses any that is None."""
    name, dtype = path(variable), keras.backend.standardize_dtype(variable.dtype)
    shape = variable.shape
    guess = describe([_whole(name)], shape, dtype, channels_last=True, axes=axes, role=role)
    return replace(guess, names=(name,))


def as_in_format1(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The roles and layouts that a run which saved format 1 gave them, without any hints."""

    def then(parameter: Parameter) -> Parameter:
        name = parameter.names[-1]  # without the number that tells equal paths apart
        old = format1_roles.by_name(replace(parameter, names=(name,)), channels_last=True)
        axes = _convolution_axes(name, len(old.shape)) or old.layout.axes
        return replace(old, layout=Layout(old.shape, axes))

    return format1_roles.with_head(list(map(then, parameters)))


def _whole(name: str) -> str:
    """A factor of LoRA is read like the kernel that it adapts."""
    return _FACTOR.sub("kernel", name)


def _named(name: str, rank: int) -> tuple[Role | None, str | None]:
    """The role and the axes, where one of Keras' usual names gives them away."""
    if _SLOPES.search(name):
        return "vector", None
    if rank == 2 and name.endswith("reverse_embeddings"):
        return "head", "io"
    if rank == 3 and _GATE.search(name):
        return "hidden", "ioo"
    if rank > 2 and _DEPTHWISE_FOR_SHORT.search(name):
        return None, "k" * (rank - 2) + "oo"
    return None, _convolution_axes(name, rank)


def _convolution_axes(name: str, rank: int) -> str | None:
    """The axes of the kernels that are not (..., in, out)."""
    if rank > 2 and _DEPTHWISE.search(name):
        return "k" * (rank - 2) + "oo"  # (..., channels, multiplier): each output has one input
    if rank > 2 and _TRANSPOSED.search(name):
        return "k" * (rank - 2) + "oi"
    return None


def _doubted(parameter: Parameter, shapes: Mapping[str, Shape]) -> Parameter:
    name, shape = _whole(parameter.name), parameter.shape
    if parameter.role != "hidden" or len(shape) < 3:
        return parameter
    attends = len(shape) == 3 and (_PROJECTIONS.search(name) or _GATE.search(name))
    bias = shapes.get(name.rpartition("/")[0] + "/bias")
    sure = attends or _is_convolution(name, shape, bias)
    return replace(parameter, doubt=None if sure else "layout")


def _is_convolution(name: str, shape: Shape, bias: Shape | None) -> bool:
    """Whether a tensor of three or more axes is a convolution's kernel.

    Three axes may as well be a batch of matrices. Without a telling name or a bias, an odd first
    size is taken for a window, since the number of matrices is seldom odd.
    """
    if _CONVOLUTION.search(name):
        return True
    if not _KERNEL.search(name) or _NO_CONVOLUTION.search(name):
        return False
    if bias is not None:
        return bias == shape[-1:]
    return max(shape[:-2]) <= _WIDEST_WINDOW and (len(shape) > 3 or shape[0] % 2 == 1)
