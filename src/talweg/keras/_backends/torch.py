"""Keras on torch, on the executor of the torch driver."""

import functools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch

from talweg.engine import memory
from talweg.engine.counters import Counters
from talweg.engine.routing import Route
from talweg.keras import _executor, _learner
from talweg.keras._executor import Grads
from talweg.keras._hooks import in_stateless_scope
from talweg.keras._learner import Batch
from talweg.keras._parameters import Variable
from talweg.keras._state import flatten
from talweg.ops import Array
from talweg.ops.torch import xp
from talweg.rules import Rule
from talweg.torch import _modes
from talweg.torch._distributed.collectives import world_size
from talweg.torch._parameters import as_it_is_now
from talweg.torch._step import executor as in_place
from talweg.torch._step.batching import Compilation
from talweg.torch._step.inputs import Rules
from talweg.torch._step.step_counter import StepCounter


def real() -> str:
    return xp.widest_float(keras.ops.zeros(()))


def capacity() -> float:
    device = keras.ops.zeros(()).device
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory.host_memory()


def replicas() -> int:
    return world_size()


def building(optimizer: Any, variables: Sequence[Variable]) -> AbstractContextManager[Any]:
    return nullcontext()


def restore(variable: Variable, array: Array) -> None:
    variable.assign(array)


def all_sum(values: Any) -> Any:
    """Return the values as they are: DistributedDataParallel has already reduced them."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, getattr(grad, "dtype", variable.dtype))


class Executor(_executor.Executor):
    """Updates the variables' tensors in place. The counts and the rate are kept on the host."""

    xp = xp

    def __post_init__(self) -> None:
        super().__post_init__()
        self._compilation = Compilation(fused=bool(self.jit))
        self._bound: in_place.Executor | None = None
        self._tensors: list[Array] = []
        self._counter = StepCounter(self.plan.recipe)
        for variable in (self.rate, self.state.counts, *self._of_the_run()):
            variable.value.data = variable.value.data.cpu()

    @torch.no_grad()
    def paths(self) -> list[str]:
        return self._bind().paths(self._rules(), self._counter)

    @torch.compiler.disable
    @torch.no_grad()
    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        _modes.refuse_graph_capture()
        self.check_whole()
        self.settle()
        if stateless := in_stateless_scope():  # the tensors in the scope are the caller's
            for variable in (*self.params, *flatten(self.plan, self.state)):
                variable.assign(variable.value.clone())
        bound, counters = self._bind(), Counters(*(x.tolist() for x in self.counters()))
        bound.state.counts[:] = self.state.counts.value.tolist()
        run = {key: x.value.tolist() for key, x in self.state.run.items()}
        self._counter = StepCounter(self.plan.recipe, counters, run)
        try:
            bound.step(
                self.aligned(grads),
                self._rules(),
                self._counter,
                clipped_norm=clipped_norm,
                diagnose=self.figures is not None,
            )
        finally:
            if stateless or not self._counter.is_waiting:
                self._publish()

    def settle(self) -> None:
        if self._counter.is_waiting:
            self._publish()

    def loaded(self) -> None:
        self._counter.damage = None

    def check_whole(self) -> None:
        self._counter.check_whole()

    @torch.no_grad()
    def _publish(self) -> None:
        """Write the outcome of the last step into the variables."""
        assert self._bound is not None
        values = *self._counter.settle(), *map(self._counter.run.get, self.state.run)
        for variable, value in zip(self._of_the_run(), values, strict=True):
            variable.value.fill_(value)
        self.state.counts.value.copy_(torch.from_numpy(self._bound.state.counts))
        if found := self._counter.measurements:  # the counter itself warns of a skipped step
            self.figures.assign(np.stack([found.rms()] * 2).astype("float32"))

    def _of_the_run(self) -> list[Variable]:
        return [*self.state.counters, *self.state.run.values()]

    def _rules(self) -> Rules:
        recipe, scale = self.plan.recipe, self.scale().tolist()

        @functools.cache
        def rule(route: Route) -> Rule:
            found = route.follow(recipe, recipe.rule)
            return found if scale == 1 else found.with_settings(lr=found.lr * scale)

        return rule

    def _bind(self) -> in_place.Executor:
        """The executor for the variables' tensors as they are now."""
        params = [self.value(param) for param in self.params]
        arrays = [{key: x.value for key, x in table.items()} for table in self.state.arrays]
        tensors = [*params, *(x for table in arrays for x in table.values())]
        if (
            self._bound
            and all(map(operator.is_, tensors, self._tensors))
            and self._bound.still_fits()
        ):
            return self._bound
        self._bound = None
        pairs = zip(self.plan.entries, params, strict=True)
        entries = [replace(x, parameter=as_it_is_now(x.parameter, param)) for x, param in pairs]
        tables = [_Repointing(table) for table in arrays]
        plan = replace(self.plan, entries=entries)
        self._bound, self._tensors = (
            in_place.Executor(plan, params, tables, self._compilation),
            tensors,
        )
        return self._bound


class _Repointing(dict[str, Any]):
    """A table that keeps Keras' own tensors. An assignment points one at the new memory."""

    def __setitem__(self, key: str, x: Array) -> None:
        kept: Any = self.setdefault(key, x)
        kept.data = x.data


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
