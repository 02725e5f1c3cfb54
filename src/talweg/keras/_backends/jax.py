"""Keras on JAX, where `fit` runs the optimiser inside a stateless scope."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import keras

from talweg.engine import functional, memory
from talweg.engine.functional import RunState
from talweg.keras import _run
from talweg.keras._parameters import Variable
from talweg.keras._run import Grads
from talweg.ops import Array
from talweg.ops.jax import xp

building = nullcontext


def real() -> str:
    return xp.widest_float()


def capacity() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", memory.host_memory())


def replicas() -> int:
    distribution = keras.distribution.distribution()
    return 1 if distribution is None else distribution.num_model_replicas


def all_sum(values: Any) -> Any:
    """The compiler has already summed the gradients of a sharded batch."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, sparse=False)


class Run(_run.Run):
    xp = xp

    def paths(self) -> list[str]:
        return ["XLA" if self.jit else "JAX ops"] * len(self.params)

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        params, old = self.read()
        moved, new = self._compiled(grads, params, old, self.scale(), clipped_norm)
        for index, value in moved.items():
            self.params[index].assign(value)
        self.write(old, new)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Grads, RunState]]:
        return jax.jit(self._step) if self.jit else self._step

    def _step(
        self, grads: Grads, params: list[Array], old: RunState, scale: Array, clipped_norm: Array
    ) -> tuple[Grads, RunState]:
        deltas, new = functional.step(
            xp, self.plan, self.aligned(grads), params, old, scale=scale, clipped_norm=clipped_norm
        )
        if self.may_warn:
            warn = functools.partial(jax.debug.callback, self.warn, new.tally, old.tally)
            xp.cond(new.tally.alarming(old.tally), warn, lambda: None)
        return {index: params[index] + deltas[index] for index in self.moved(grads)}, new
