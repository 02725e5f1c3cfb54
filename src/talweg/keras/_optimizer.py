"""A recipe as a Keras optimiser: what users call, and the hooks by which Keras takes a step."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import keras
import numpy as np

from talweg._config import convert
from talweg.engine import averages, report, weight_scale
from talweg.engine.counters import Counters
from talweg.engine.diagnostics import Diagnostics, not_asked_for
from talweg.engine.parameters import Hints
from talweg.keras import _averages, _hooks, _loss_scale
from talweg.keras._arguments import OPTIONS, check_arguments
from talweg.keras._backends import backend
from talweg.keras._executor import Jit
from talweg.keras._parameters import Variable, check_shape
from talweg.keras._sparsity import count_kept, sparsity_stats
from talweg.keras._stateful import StatefulOptimizer
from talweg.keras._survey import Survey
from talweg.ops import Array, host
from talweg.recipe.recipe import FORMAT_VERSION, Recipe, as_recipe
from talweg.rules import Rule


class _Reduced(NamedTuple):
    """A train step's note that it has already averaged the gradients over the replicas.

    If it has also clipped them, `clipped_norm` is the norm before that, and otherwise None.
    """

    clipped_norm: Array


@keras.saving.register_keras_serializable(package="talweg")
class Optimizer(StatefulOptimizer):
    """A Keras optimiser that runs a recipe, or a bare rule, on any backend.

    Args:
        recipe: A recipe or a bare rule. Its name patterns are matched against the variables' paths.
        model: The model to train, built or not. With it, layers are known by their classes and
            heads by its outputs; without it, both go by their names. It is not kept or saved.
        layouts: The axes of the weights that are not (..., in, out), by pattern: `{"*/w": "oi"}`.
        roles: What a matrix is, by pattern: "hidden", "embedding", "head" or "vector".
        diagnostics: Measure what `diagnostics()` gives, and have the warning of a skipped step name
            the variable whose gradient was not finite.
        jit_compile: Whether the step is compiled by itself, even if the model is not. On
            TensorFlow, "auto" keeps Shampoo and SOAP out of XLA, whose `eigh` is slow on a CPU.
        **options: These, as in any Keras optimiser: `name`, `gradient_accumulation_steps`,
            `loss_scale_factor`, `use_ema`, `ema_momentum` and `ema_overwrite_frequency`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile(tw.keras.Optimizer(tw.AdamW(lr=0.01), model=model), loss="mse")
        >>> run = model.fit(np.ones((8, 4)), np.ones(8), batch_size=4, verbose=0)
        >>> model.optimizer.stats()["step"]
        2
    """

    def __init__(
        self,
        recipe: Recipe | Rule,
        *,
        model: keras.Layer | None = None,
        layouts: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        diagnostics: bool = False,
        jit_compile: Jit = "auto",
        **options: Any,
    ) -> None:
        recipe = as_recipe(recipe)
        check_arguments(recipe, jit_compile, options)
        _hooks.check_methods(Optimizer)
        survey, diagnose = (
            Survey(Hints.of(layouts, roles), model),
            convert(diagnostics, bool, "diagnostics"),
        )
        super().__init__(recipe, survey, jit_compile, diagnose, options)
        self._model: Callable[[], Any] = lambda: None
        self._reduced: _Reduced | None = None
        self._filled: frozenset[Any] = frozenset()

    # What users read and set

    def stats(self) -> dict[str, Any]:
        """The run's figures so far, as Python numbers.

        They are `step`, `lr`, `grad_norm`, `skipped` and `root_failures`, and the sparsity if
        anything is pruned. `talweg.torch.Optimizer.stats` says what each means.
        """
        if self._executor is not None:
            executor = self._settled()
            run = {
                k: keras.ops.convert_to_numpy(executor.value(x))
                for k, x in executor.state.run.items()
            }
            return (
                executor.counters().stats() | report.run_stats(run) | sparsity_stats(self._pruned())
            )
        if self._pending is not None:
            return self._pending.saved.counters().stats()
        return Counters(lr=self.recipe.rate(host, self.recipe.rule, 0)).stats()

    def diagnostics(self) -> Diagnostics:
        """By name, each variable's `grad_rms`, `update_rms` and `weight_rms` in the last step."""
        if not self._diagnose:
            raise not_asked_for("talweg.keras.Optimizer")
        if self._executor is None:
            return {}
        executor = self._settled()
        return executor.read_figures(
            keras.ops.convert_to_numpy(executor.value(executor.figures))[0]
        )

    def explain(self) -> report.Explanation:
        """A printable table of how each variable is trained."""
        executor = self._settled()
        plan, (params, state) = executor.plan, executor.read()
        accelerated, kept = map(backend.xp.on_accelerator, params), count_kept(self._pruned())
        step, counts, scale = map(
            keras.ops.convert_to_numpy, (state.counters.step, state.counts, executor.scale())
        )
        rules = [entry.rule for entry in plan.entries]
        moment = report.Moment(plan.recipe, int(step), counts.tolist(), rules, float(scale))
        if plan.recipe.auto_rate:
            rms = state.run[weight_scale.KEY]
            rms = rms or weight_scale.measure(backend.xp, plan.parameters, params, "float32")
            moment = moment._replace(weight_scale=float(keras.ops.convert_to_numpy(rms)))
        return report.explain(plan.entries, executor.paths(), accelerated, kept, moment)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A context in which the variables hold their averages, to be evaluated or exported.

        The weights always come back as they were. The optimiser refuses to step, save or load in
        between. Within `fit`, use the callback `Averaged`.
        """
        if not self.recipe.averages:
            raise averages.none_kept()
        model = self._compiled_model()
        if self._executor is None and self._pending is not None and model is not None:
            self.build(model.trainable_variables)
        if self._swapped or (self._executor is None and self._pending is None):
            yield  # before the first step, the weights are their own average
            return
        with _averages.swapped_in(self._settled()), _averages.refusing(model):
            self._swapped = True
            try:
                yield
            finally:
                self._swapped = False

    def _compiled_model(self) -> keras.Model | None:
        if self._model() is None and (model := _averages.model_of(self)) is not None:
            self._model = weakref.ref(model)
        return self._model()

    def _pruned(self) -> dict[str, Array]:
        """The present value of each pruned variable, by name."""
        executor = self._settled()
        return {x.name: executor.value(executor.params[i]) for i, x in executor.plan.pruned()}

    @property
    def learning_rate(self) -> Variable:
        """The rule's `lr` before the recipe's schedule: rate = learning_rate × schedule(step).

        If `lr` is itself a schedule, this is a factor on it that starts at 1. Setting it scales the
        rate of every rule alike. `stats()["lr"]` is the rate in effect.
        """
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Array) -> None:
        if callable(rate):
            raise TypeError("learning_rate must be a number; a schedule goes in the recipe")
        if isinstance(rate, int | float | np.number):
            if not 0 <= rate < math.inf:
                raise ValueError(f"learning_rate must be finite and at least 0, got {rate}")
            if rate and not self._first_rate:
                raise ValueError("learning_rate scales the rule's lr, so that lr must not be 0")
        self._learning_rate.assign(rate)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> NoReturn:
        """Raise a TypeError. Use the recipe's `overrides` to keep variables from decaying.

        Args:
            var_list: The variables that Keras' own optimisers would exclude.
            var_names: The patterns of names that they would exclude.
        """
        raise TypeError(
            "weight decay belongs to the recipe: take it from these variables there, as in "
            "Recipe(..., overrides={'role:vector': {'weight_decay': 0}})"
        )

    # The step. These are private hooks of Keras, and _hooks.py checks that they are there.

    def _filter_empty_gradients(
        self, grads: Sequence[Any], variables: Sequence[Variable]
    ) -> tuple[list[Array], list[Variable]]:
        """The first thing that `apply` does, and so the place to check what it was given."""
        self._check_not_swapped("step")
        grads, variables = super()._filter_empty_gradients(grads, variables)
        grads = list(map(backend.as_gradient, grads, variables))  # torch 2.6 cannot compile a zip
        for grad, variable in zip(grads, variables, strict=True):
            check_shape(variable, grad.shape, "gradient")
        return grads, variables

    def _backend_apply_gradients(
        self, grads: Sequence[Array], variables: Sequence[Variable]
    ) -> None:
        """Sum the gradients over the replicas, and then let Keras accumulate or apply them.

        The sum comes first because Keras accumulates in a branch, where replicas cannot meet.
        """
        if self._reduced is None:
            if self.recipe.clip and self.recipe.clip.per_replica and backend.replicas() > 1:
                raise ValueError(
                    "Clip(per_replica=True) needs each replica's own gradient, which an optimiser "
                    "is not given: use talweg.keras.train_step"
                )
            grads = backend.all_sum(list(grads))
        self._applied = True
        if self.gradient_accumulation_steps:
            # Keras updates only the variables of the last micro-step, and drops the others' sums.
            given = set(map(self._var_key, variables))
            lacking = [v for v in self._built().params if self._var_key(v) not in given]
            self._filled = frozenset(map(self._var_key, lacking))
            grads = [*grads, *(keras.ops.zeros(v.shape, v.dtype) for v in lacking)]
            variables = [*variables, *lacking]
        super()._backend_apply_gradients(grads, variables)

    def _backend_increment_gradient_accumulators(
        self, grads: Sequence[Array], sums: Sequence[Variable]
    ) -> None:
        for grad, total in zip(grads, sums, strict=True):
            total.assign(total.value + grad)

    def _backend_update_step(
        self, grads: Sequence[Array], variables: Sequence[Variable], learning_rate: Array
    ) -> None:
        """A variable that is listed twice, as a tied one may be, is updated once."""
        executor = self._built()
        entries = {self._var_key(param): index for index, param in enumerate(executor.params)}
        by_entry = {entries[self._var_key(v)]: x for x, v in zip(grads, variables, strict=True)}
        norm = None if self._reduced is None else self._reduced.clipped_norm
        if self._filled:
            executor.apply_accumulated(by_entry, norm, sorted(entries[key] for key in self._filled))
        else:
            executor.apply(by_entry, norm)

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Array) -> NoReturn:
        """Raise an error, since talweg updates all variables together and not one at a time.

        Keras comes here only if a release of it no longer calls `_backend_update_step`.

        Args:
            gradient: One variable's gradient.
            variable: That variable.
            learning_rate: The rate that Keras would apply.
        """
        raise _hooks.unsupported("it called update_step in place of _backend_update_step")

    @contextmanager
    def _taking_reduced(self, clipped_norm: Array) -> Iterator[None]:
        """Within this, `apply` takes gradients that are the same on all replicas."""
        self._reduced = _Reduced(clipped_norm)
        try:
            yield
        finally:
            self._reduced = None

    def _update_model_variables_moving_average(self, variables: Sequence[Variable]) -> None:
        """The averages will replace the weights, so they are held at zero by the same masks."""
        super()._update_model_variables_moving_average(variables)
        executor = self._built()
        for i, _ in executor.plan.pruned():
            averages = _hooks.attribute(self, "_model_variables_moving_average")
            average = averages[self._get_variable_index(executor.params[i])]
            mask = executor.value(executor.state.arrays[i]["mask"])
            average.assign(backend.xp.where(mask, executor.value(average), 0.0))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End a run as `fit` does: with `use_ema`, put the averages in place of the weights.

        Args:
            var_list: The model's trainable variables.
        """
        if self._executor is not None:
            self._executor.settle()
            super().finalize_variable_values(var_list)

    # The configuration

    def get_config(self) -> dict[str, Any]:
        """The recipe and the other arguments as plain data, which Keras saves with a model."""
        hints, matrices = self._survey.hints, self._survey.records()
        return {
            "recipe": {"version": FORMAT_VERSION, **self.recipe.to_dict()},
            "layouts": dict(hints.layouts),
            "roles": dict(hints.roles),
            **({} if matrices is None else {"matrices": [dict(x) for x in matrices]}),
            "diagnostics": self._diagnose,
            "jit_compile": self._jit,
            **{key: getattr(self, key) for key in OPTIONS},
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        """Build an optimiser again, as Keras does when it loads a model.

        Args:
            config: What `get_config` gave.
            custom_objects: Ignored. A rule of your own is found by its name, once it is defined.
        """
        arguments = {**config, "recipe": Recipe.from_dict(config["recipe"])}
        matrices = arguments.pop("matrices", None)
        optimizer = cls(**arguments)
        optimizer._survey.remembered = matrices
        optimizer._deserialised = True
        return optimizer


_loss_scale.load_apart(Optimizer)


def optimizer_of(source: Any) -> Any:
    """An optimiser, given itself, a LossScaleOptimizer around it, or a model with either."""
    if isinstance(source, keras.Model):
        # On JAX, fit holds the variables' values. Older releases of Keras have the second name.
        if sync := getattr(source, "state_sync", None) or getattr(source, "jax_state_sync", None):
            sync()
        source = getattr(source, "optimizer", None)
    return getattr(source, "inner_optimizer", source)


def find_optimizer(source: Any) -> Optimizer:
    """The `optimizer_of` the source, which must be talweg's."""
    source = optimizer_of(source)
    if not isinstance(source, Optimizer):
        raise TypeError(f"expected a talweg.keras.Optimizer, but found {source!r}")
    return source
