"""The model helpers' operations in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from talweg.ops import Array

KERNELS: dict[str, Callable[[Array], Array]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.2),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_approximate": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "softplus": functional.softplus,
    "glu": functional.glu,
}


def dense(x: Array) -> Array:
    return x.to_dense() if x.is_sparse else x


def shape(x: Array) -> Sequence[Array]:
    return x.shape


def halves(x: Array) -> Sequence[Array]:
    return x.chunk(2, dim=-1)


def constant(x: Array) -> Array:
    return x.detach()


def argmax(x: Array, axis: int) -> Array:
    return x.argmax(axis)


def dtype_name(dtype: Any) -> str:
    return str(torch.get_default_dtype() if dtype is None else dtype).removeprefix("torch.")


def uniform(generator: Any, shape: Sequence[Array], dtype: str, like: Array = None) -> Array:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"the generator must be a torch.Generator, got {generator!r}")
    device = (like if generator is None else generator).device
    u = torch.rand(tuple(shape), generator=generator, dtype=getattr(torch, dtype), device=device)
    return u if like is None else u.to(like.device)
