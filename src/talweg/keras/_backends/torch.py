"""Keras on torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import torch

from talweg.engine import memory
from talweg.keras import _learner, _run
from talweg.keras._learner import Batch
from talweg.keras._parameters import Variable
from talweg.keras._run import Grads
from talweg.ops import Array
from talweg.ops.torch import xp


def real() -> str:
    return xp.widest_float(keras.ops.zeros(()))


def capacity() -> float:
    device = keras.ops.zeros(()).device
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory.host_memory()


def replicas() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def building(optimizer: Any, variables: Sequence[Variable]) -> AbstractContextManager[Any]:
    return nullcontext()


def restore(variable: Variable, array: Array) -> None:
    variable.assign(array)


def all_sum(values: Any) -> Any:
    """DistributedDataParallel has already reduced the gradients."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, getattr(grad, "dtype", variable.dtype))


class Run(_run.Run):
    xp = xp

    def path(self) -> str:
        return "torch ops"

    @torch.compiler.disable
    @torch.no_grad()
    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        params, old = self.read()
        grads = {index: grad.to_dense() for index, grad in grads.items()}
        deltas, new = self.step(grads, params, old, self.scale(), clipped_norm)
        for index in self.moved(grads):
            self.params[index].assign_add(deltas[index])
        self.warn(new.tally, old.tally)
        self.write(old, new)


class Learner(_learner.Learner):
    xp = xp

    def __call__(self, batch: Batch) -> tuple[Array, Array]:
        if replicas() > 1:
            raise NotImplementedError(
                "on the torch backend, this train step runs in one process only: use model.fit, or "
                "talweg.torch.train_step"
            )
        batch = _learner.as_tensors(batch)
        self.build(batch)
        loss, norm, grads = self.measure(batch)
        with torch.no_grad(), self.taking_reduced(norm):
            self.optimizer.apply(grads, self.model.trainable_variables)
        return loss, norm

    def differentiate(self, batch: Batch, scale: Array) -> tuple[Array, Sequence[Array]]:
        loss = self.loss(batch)
        params = [variable.value for variable in self.model.trainable_variables]
        grads = torch.autograd.grad(loss * scale, params, allow_unused=True)
        return loss.detach(), [None if grad is None else grad.to_dense() for grad in grads]
