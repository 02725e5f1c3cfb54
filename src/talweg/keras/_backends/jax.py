"""Keras on JAX, where `fit` runs the optimiser inside a stateless scope."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import keras

from talweg.engine import memory
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.keras import _executor, _hooks, _learner
from talweg.keras._executor import Flags, Grads
from talweg.keras._learner import Batch, Measured
from talweg.keras._parameters import Variable
from talweg.ops import Array
from talweg.ops.jax import xp
from talweg.recipe import Recipe


def real() -> str:
    return xp.widest_float()


def capacity() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", memory.host_memory())


def replicas() -> int:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return 1
    # Keras 3.12 lacks this attribute.
    if hasattr(distribution, "num_model_replicas"):
        return distribution.num_model_replicas
    mesh = distribution.device_mesh
    return mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]


def building(optimizer: Any, variables: Sequence[Variable]) -> AbstractContextManager[Any]:
    """Check what a step would refuse, and return the context in which to make the state.

    The checks cannot wait, since an error in a step of `fit` loses the model's weights.
    """
    _check_clip(optimizer.recipe)
    if keras.distribution.distribution() is not None:
        for variable in variables:  # without its layout, a variable's state would not be sharded
            _hooks.attribute(variable, "_layout")
    return nullcontext()


def restore(variable: Variable, array: Array) -> None:
    variable.assign(array)


def all_sum(values: Any) -> Any:
    """Return the values as they are: the compiler has already summed over a sharded batch."""
    return values


def as_gradient(grad: Any, variable: Variable) -> Array:
    return keras.ops.convert_to_tensor(grad, sparse=False)


class Executor(_executor.PureExecutor):
    xp = xp

    def value(self, variable: Variable) -> Array:
        try:
            return variable.value
        except TypeError:  # it has no value, and Keras has tried to call its initialiser
            raise RuntimeError(
                "during an epoch on JAX, the model holds the optimiser's state: in a callback, "
                "use self.model.optimizer, or talweg.keras.stats(model)"
            ) from None

    def paths(self) -> list[str]:
        return ["XLA" if self.jit else "JAX ops"] * len(self.params)

    def run(self, grads: Grads, clipped_norm: Array, absent: Flags) -> None:
        params, old = self.read()
        rest = self.scale(), clipped_norm, absent
        moved, new, figures = self._compiled(grads, params, old, self.old_figures(), *rest)
        if figures is not None:
            self.figures.assign(figures)
        for index, value in moved.items():
            self.params[index].assign(value)
        self.write(old, new)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Grads, OptimizerState, Array]]:
        return jax.jit(self._moved) if self.jit else self._moved

    def _moved(
        self, grads: Grads, params: list[Array], old: OptimizerState, figures: Array, *rest: Any
    ) -> tuple[Grads, OptimizerState, Array]:
        deltas, new = self.step(self.plan, grads, params, old, *rest)
        weights, counters = list(map(operator.add, params, deltas)), (new.counters, old.counters)
        if figures is not None:
            begins = Counters.begins_skipping(*counters)
            figures = self.measure(grads, deltas, weights, figures, begins)
        if self.may_warn:
            warn = functools.partial(jax.debug.callback, self.warn, *counters, figures)
            xp.cond(self.needs_warning(*counters), warn, lambda: None)
        moved = grads.keys() | dict(self.plan.pruned()).keys()  # a new mask needs no gradient
        return {index: weights[index] for index in moved}, new, figures


class Learner(_learner.Learner):
    xp = xp

    def __call__(self, batch: Batch) -> tuple[Array, Array]:
        _check_clip(self.inner.recipe)
        batch = _learner.as_tensors(batch)
        self.build(batch)
        variables = self._variables()
        values, loss, norm = self._compiled([variable.value for variable in variables], batch)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        return loss, norm

    @functools.cached_property
    def _compiled(self) -> Callable[[list[Array], Batch], tuple[list[Array], Array, Array]]:
        return jax.jit(self._step)

    def _variables(self) -> list[Variable]:
        return [*self.model.trainable_variables, *self._others(), *self.optimizer.variables]

    def _others(self) -> list[Variable]:
        """What a forward pass may change: moving statistics, seeds and metrics."""
        return [*self.model.non_trainable_variables, *self.model.metrics_variables]

    def _step(self, values: list[Array], batch: Batch) -> tuple[list[Array], Array, Array]:
        variables, trainable = self._variables(), self.model.trainable_variables
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            loss, norm, grads = self.measure(batch)
            others = [variable.value for variable in self._others()]
        state = values[len(trainable) + len(others) :]
        with self.taking_reduced(norm):
            params, state = self.optimizer.stateless_apply(state, grads, values[: len(trainable)])
        return [*params, *others, *state], loss, norm

    def differentiate(self, batch: Batch, scale: Array) -> tuple[Array, Sequence[Array]]:
        trainable, others = self.model.trainable_variables, self._others()
        batch = jax.tree.map(_sharded, batch)

        def scaled(params: list[Array]) -> tuple[Array, tuple[Array, list[Array]]]:
            mapping = [*zip(trainable, params, strict=True), *((v, v.value) for v in others)]
            with keras.StatelessScope(mapping, collect_losses=True):
                loss = self.loss(batch)
                return loss * scale, (loss, [variable.value for variable in others])

        grads, (loss, values) = jax.grad(scaled, has_aux=True)([v.value for v in trainable])
        for variable, value in zip(others, values, strict=True):
            variable.assign(value)
        return loss, grads

    def after(self, earlier: Measured, batch: Batch) -> Batch:
        return jax.lax.optimization_barrier((earlier, batch))[1]


def _check_clip(recipe: Recipe) -> None:
    if recipe.clip and recipe.clip.per_replica and replicas() > 1:
        raise ValueError(
            "Clip(per_replica=True) cannot be honoured under keras.distribution, where the "
            "gradients arrive already reduced"
        )


def _sharded(x: Array) -> Array:
    distribution = keras.distribution.distribution()
    if distribution is None or not x.ndim:
        return x
    return jax.lax.with_sharding_constraint(x, distribution.get_data_layout(x.shape).backend_layout)
