"""Keras on torch."""

from contextlib import nullcontext
from typing import Any

import keras
import torch

from talweg.engine import functional, memory
from talweg.keras import _run
from talweg.keras._parameters import Variable
from talweg.keras._run import Grads
from talweg.ops import Array
from talweg.ops.torch import xp

building = nullcontext


def real() -> str:
    return xp.widest_float(keras.ops.zeros(()))


def capacity() -> float:
    device = keras.ops.zeros(()).device
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory.host_memory()


def replicas() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def all_sum(values: Any) -> Any:
    """DistributedDataParallel has already reduced the gradients."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, getattr(grad, "dtype", variable.dtype))


class Run(_run.Run):
    xp = xp

    def paths(self) -> list[str]:
        return ["torch ops"] * len(self.params)

    @torch.compiler.disable
    @torch.no_grad()
    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        params, old = self.read()
        grads = {index: grad.to_dense() for index, grad in grads.items()}
        deltas, new = functional.step(
            xp,
            self.plan,
            self.aligned(grads),
            params,
            old,
            scale=self.scale(),
            clipped_norm=clipped_norm,
        )
        for index in self.moved(grads):
            self.params[index].assign_add(deltas[index])
        self.warn(new.tally, old.tally)
        self.write(old, new)
