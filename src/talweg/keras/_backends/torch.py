"""Keras on torch, on the fused kernels of the torch driver."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import torch

from talweg.engine import memory, phases
from talweg.engine.counters import Counters
from talweg.engine.functional import RunState
from talweg.engine.phases import Verdict
from talweg.engine.plan import Plan
from talweg.engine.routing import Route
from talweg.keras import _executor, _learner
from talweg.keras._executor import Grads
from talweg.keras._hooks import in_stateless_scope
from talweg.keras._learner import Batch
from talweg.keras._parameters import Variable
from talweg.ops import Array, host
from talweg.ops.torch import xp
from talweg.pruning import masks as pruning
from talweg.torch import _modes
from talweg.torch._distributed.collectives import world_size
from talweg.torch._step import tensors
from talweg.torch._step.batching import Settings, Stepper
from talweg.torch._step.gradients import Gradients
from talweg.torch._step.jobs import Weights, columns
from talweg.torch._step.masks import renew_masks
from talweg.torch._step.tensors import TensorList
from talweg.torch._step.update import Setting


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
    """DistributedDataParallel has already reduced the gradients."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, getattr(grad, "dtype", variable.dtype))


class Executor(_executor.Executor):
    """The variables' tensors are updated in place, and the counts are kept on the host."""

    xp = xp
    _bound: "_Bound | None" = None

    def paths(self) -> list[str]:
        bound = self._bind()
        settings = self._settings(0, 1.0, Verdict(1.0 if self.plan.recipe.clip else None))
        paths = bound.stepper.paths(bound.weights(TensorList(bound.params)), settings)
        return [paths.get(index, "none: it is empty") for index in range(len(self.params))]

    @torch.compiler.disable
    @torch.no_grad()
    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        _modes.refuse_graph_capture()
        if in_stateless_scope():  # the tensors in the scope are the caller's
            for variable in (*self.params, *self.state.named().values()):
                variable.assign(variable.value.clone())
        recipe, bound, scale = self.plan.recipe, self._bind(), float(self.scale())
        before = Counters(*(x.item() for x in self.tally()))
        taken = bound.gradients.take(self.aligned(grads))
        norm, verdict = self._judge(bound, taken, clipped_norm)
        ok = not recipe.guarded or math.isfinite(norm)
        settings = self._settings(before.step, scale, verdict)
        failures = bound.update(taken, before.step, settings) if ok else []
        rate = recipe.rate(host, recipe.rule, before.step) * scale
        after = before.after(host, ok, rate, norm, bool(failures), sum(failures))
        for variable, value in zip(self.state.tally, after, strict=True):
            variable.value.fill_(value)
        self.warn(after, before)

    def _judge(self, bound: "_Bound", grads: TensorList, norm: Array) -> tuple[float, Verdict]:
        clip = self.plan.recipe.clip
        if norm is not None or not (clip or self.plan.recipe.guarded):
            return math.nan if norm is None else float(norm), Verdict()
        norm = float(xp.sqrt(bound.gradients.sum_of_squares(grads, [1.0] * len(grads))))
        return norm, Verdict(clip and float(clip.factor(host, norm)))

    def _settings(self, step: int, scale: float, verdict: Verdict) -> Settings:
        recipe = self.plan.recipe

        @functools.cache
        def setting(route: Route) -> Setting:
            rule = route.follow(recipe, recipe.rule)
            rate = recipe.rate(host, rule, step) * scale
            return Setting(rule, phases.scalars(host, rule, rate, step), verdict)

        return lambda index: setting(self.plan.entries[index].route)

    def _bind(self) -> "_Bound":
        params, state = self.read()
        if self._bound is None or not self._bound.holds(params, state):
            self._bound = _Bound(self.plan, params, state, fused=bool(self.jit))
        return self._bound


class _Bound:
    """The torch driver's machinery, set up for these very tensors."""

    def __init__(self, plan: Plan, params: list[Array], state: RunState, fused: bool) -> None:
        self.plan, self.params = plan, params
        slots = [state.of(bucket) for bucket in plan.buckets]
        self.masks: list[Array] = [state.masks.get(entry.name) for entry in plan.entries]
        self.carries = [state.carries.get(entry.name) for entry in plan.entries]
        for bucket, table in zip(plan.buckets, slots, strict=True):
            _lay_out(params[bucket.members[0].entry], [] if bucket.first.view else table.values())
        for param, *others in zip(params, self.masks, self.carries, strict=True):
            _lay_out(param, [x for x in others if x is not None])
        self.stepper = Stepper(plan, slots, fused, warned=set())
        self.gradients = Gradients(plan.entries, params, plan.recipe.lazy, fused)
        self._state, self._forms = list(state.named().values()), tensors.Signatures(params)
        self._addresses = tensors.addresses(self._state)

    def holds(self, params: list[Array], state: RunState) -> bool:
        now = [*params, *state.named().values()]
        same = all(map(operator.is_, [*self.params, *self._state], now))
        in_place = tensors.addresses(self._state) == self._addresses
        return same and in_place and self._forms.match(params)

    def weights(self, grads: TensorList) -> Weights:
        return columns(grads, self.params, self.masks, self.carries)

    def update(self, grads: TensorList, step: int, settings: Settings) -> list[int]:
        """Update and prune. For each refresh that was due, the number of blocks that failed."""
        counts, prune = [step] * len(grads), self.plan.recipe.prune
        parts = list(
            self.stepper.stage(self.weights(grads), counts, settings, self.gradients.kinds)
        )
        for part in parts:
            part.commit()
        torch.autograd.graph.increment_version([self.params[i] for i in self.gradients.present])
        if prune and pruning.due(host, prune, step):
            renew_masks(self.plan, step, self.params, self.masks, None)
        return [int(part.failures) for part in parts if part.failures is not None]


def _lay_out(param: Array, states: Iterable[Array]) -> None:
    """A kernel walks a parameter and its state together, so they need the same strides."""
    for x in states:
        if x.device != param.device or not tensors.same_order(x, param):
            x.data = torch.empty_like(param, dtype=x.dtype).copy_(x)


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
