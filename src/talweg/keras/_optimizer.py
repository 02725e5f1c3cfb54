"""A recipe as a Keras optimiser."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import keras
import numpy as np

from talweg.engine import memory, report
from talweg.engine.counters import Counters
from talweg.engine.plan import Plan
from talweg.engine.state import ArraySpec
from talweg.keras import _hooks, _loading, _loss_scale, _state
from talweg.keras._arguments import OPTIONS, STATEFUL_OPTIONS, check_arguments
from talweg.keras._backends import backend
from talweg.keras._executor import Executor, Jit
from talweg.keras._parameters import Variable, check_shape, describe_all, is_trained
from talweg.keras._saving import Saved, record
from talweg.keras._state import HEAD
from talweg.ops import Array, host
from talweg.recipe.recipe import FORMAT_VERSION, Recipe, as_recipe
from talweg.rules import Rule
from talweg.schedules import Schedule


class _Reduced(NamedTuple):
    """Word from a train step that it has reduced the gradients, and their norm if it clipped."""

    clipped_norm: Array


class _Pending(NamedTuple):
    """State that was loaded before the build, and whether the weights were loaded with it."""

    saved: Saved
    with_weights: bool


@keras.saving.register_keras_serializable(package="talweg")
class Optimizer(keras.optimizers.Optimizer):
    """Runs a recipe, or a bare rule, on any backend of Keras.

    Args:
        recipe: Its name patterns are matched against the variables' paths.
        layouts: The axes of the weights that are not (..., in, out), by pattern: {"*/w": "oi"}.
        jit_compile: Whether the step is compiled by itself, even if the model is not. On
            TensorFlow, "auto" keeps Shampoo and SOAP out of XLA, whose `eigh` is slow on a CPU.
        **options: These, as in any Keras optimiser: `name`, `gradient_accumulation_steps`,
            `loss_scale_factor`, `use_ema`, `ema_momentum` and `ema_overwrite_frequency`.
    """

    def __init__(
        self,
        recipe: Recipe | Rule,
        *,
        layouts: Mapping[str, str] | None = None,
        jit_compile: Jit = "auto",
        **options: Any,
    ) -> None:
        recipe = as_recipe(recipe)
        check_arguments(recipe, jit_compile, options)
        _hooks.check_methods(Optimizer)
        # Keras would keep the rate in floatx, which may be float16. A callable stops it.
        super().__init__(learning_rate=float, **options)
        self.recipe = recipe
        self._layouts = tuple((layouts or {}).items())
        self._jit = jit_compile
        self._executor: Executor | None = None
        self._pending: _Pending | None = None
        self._reduced: _Reduced | None = None
        self._filled: frozenset[Any] = frozenset()
        self._deserialised = self._applied = False
        self._first_rate = 1.0 if isinstance(recipe.rule.lr, Schedule) else float(recipe.rule.lr)
        rate = ArraySpec((), backend.real(), self._first_rate)
        self._learning_rate = self._add("learning_rate", rate)

    # What users read and set

    def stats(self) -> dict[str, Any]:
        """`step`, `lr`, `grad_norm`, `skipped` and `root_failures`, and the sparsity if pruned."""
        if self._executor is not None:
            executor = self._settled()
            return executor.read()[1].stats(backend.xp, executor.plan)
        if self._pending is not None:
            return self._pending.saved.counters().stats()
        return Counters(lr=self.recipe.rate(host, self.recipe.rule, 0)).stats()

    def explain(self) -> report.Explanation:
        """A printable table of how each variable is trained."""
        executor = self._settled()
        plan, (params, state) = executor.plan, executor.read()
        accelerated, kept = map(backend.xp.on_accelerator, params), state.kept(backend.xp, plan)
        return report.explain(plan.entries, executor.paths(), accelerated, kept)

    def _pruned(self) -> dict[str, tuple[Variable, np.ndarray]]:
        """Each pruned variable and its mask, by name."""
        executor, as_numpy = self._settled(), keras.ops.convert_to_numpy
        return {
            entry.name: (executor.params[i], as_numpy(executor.state.arrays[i]["mask"]))
            for i, entry in executor.plan.pruned()
        }

    @property
    def variables(self) -> list[Variable]:
        """The state, up to date with the last step."""
        if self._executor is not None:
            self._executor.settle()
        return super().variables

    @property
    def learning_rate(self) -> Variable:
        """The rule's `lr`, before the schedule; a factor of 1 if `lr` is itself a schedule.

        Setting it scales the rate of every rule alike. `stats()["lr"]` is the rate in effect.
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
        raise TypeError(
            "weight decay belongs to the recipe: give these variables a rule without it, as in "
            "Recipe(..., overrides={'*bias': AdamW(weight_decay=0)})"
        )

    # Building

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        trained = list({self._var_key(v): v for v in variables if is_trained(v)}.values())
        parameters = describe_all(trained, dict(self._layouts))
        with backend.building(self, variables):
            if self._pending is None:
                make = _loading.resumed_plan if self._deserialised else Plan.make
                self._allocate(make(self.recipe, parameters), trained, variables)
                return
            # An error here would come out of `fit`, long after the load that it is about.
            saved, with_weights = self._pending
            try:
                places = _loading.locate(saved, parameters, trained if with_weights else None)
                resumed = _loading.with_saved_roles(saved, parameters, places)
                plan = _loading.resumed_plan(self.recipe, resumed)
                arrays = _loading.arrays_for(saved, plan, places)
            except (_loading.Unmatched, ValueError) as reason:
                self._allocate(_loading.resumed_plan(self.recipe, parameters), trained, variables)
                rate = keras.ops.convert_to_numpy(self._learning_rate)
                self._start_afresh(reason, keep_rate=not np.isclose(rate, saved.arrays[1], atol=0))
            else:
                self._allocate(plan, trained, variables)
                self._restore(self.variables[HEAD:], arrays)
            self._pending = None

    def _allocate(self, plan: Plan, params: list[Variable], variables: list[Variable]) -> None:
        """Make the variables of the state, in place of any that there are."""
        memory.check_fits(plan.entries, backend.capacity())
        for variable in self.variables[HEAD:]:
            _hooks.attribute(self, "_tracker").untrack(variable)
        added = [self._add(*row) for row in _state.blueprint(plan, params, backend.real())]
        state = _state.unflatten((entry.state for entry in plan.entries), added)
        self._executor = backend.Executor(
            plan, params, state, self._learning_rate, self._first_rate, self._jit
        )
        super().build(variables)

    def _add(
        self, name: str, spec: ArraySpec, param: Variable = None, view: Any = None
    ) -> Variable:
        def first_value(shape: Sequence[int], dtype: str) -> Array:
            return keras.ops.cast(_state.first_value(backend.xp, spec, param, view), dtype)

        return self.add_variable(
            spec.shape,
            first_value,
            "int" if spec.dtype == "int32" else spec.dtype,
            layout=getattr(param, "_layout", None) if spec.axes == "param" else None,
            name=re.sub(r"\W", "_", name, flags=re.ASCII),
        )

    def _built(self) -> Executor:
        if self._executor is None:
            raise ValueError(
                "the optimiser has not seen the variables yet: take a step, or call "
                "optimizer.build(model.trainable_variables)"
            )
        return self._executor

    def _settled(self) -> Executor:
        executor = self._built()
        executor.settle()
        return executor

    # The step. These are private hooks of Keras, and _hooks.py checks that they are there.

    def _filter_empty_gradients(
        self, grads: Sequence[Any], variables: Sequence[Variable]
    ) -> tuple[list[Array], list[Variable]]:
        """The first thing that `apply` does, and so the place to check what it was given."""
        grads, variables = super()._filter_empty_gradients(grads, variables)
        grads = list(map(backend.as_gradient, grads, variables))  # torch 2.6 cannot compile a zip
        for grad, variable in zip(grads, variables, strict=True):
            check_shape(variable, grad.shape, "gradient")
        return grads, variables

    def _backend_apply_gradients(
        self, grads: Sequence[Array], variables: Sequence[Variable]
    ) -> None:
        """Reduce first: Keras accumulates in a branch, where replicas cannot meet."""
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
        """Keras comes here, one variable at a time, only if it has passed over the hook above."""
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
        if self._executor is not None:
            self._executor.settle()
            super().finalize_variable_values(var_list)

    # Saving

    def get_config(self) -> dict[str, Any]:
        return {
            "recipe": {"version": FORMAT_VERSION, **self.recipe.to_dict()},
            "layouts": dict(self._layouts),
            "jit_compile": self._jit,
            **{key: getattr(self, key) for key in OPTIONS},
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        optimizer = cls(**{**config, "recipe": Recipe.from_dict(config["recipe"])})
        optimizer._deserialised = True
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        records = []
        if self._executor is not None:
            executor = self._settled()
            executor.check_whole()
            records = list(map(record, executor.plan.entries, executor.params))
        arrays = [keras.ops.convert_to_numpy(variable) for variable in self.variables]
        options = {key: getattr(self, key) for key in STATEFUL_OPTIONS}
        if self._pending is not None:
            self._pending.saved.with_head(arrays).write(store)
        else:
            Saved(arrays, records, options, self._first_rate).write(store)

    def load_own_variables(self, store: Any) -> None:
        """Go on from the saved state, or start afresh if it is for other variables.

        State of another recipe is refused, and changes nothing. Before `build`, state is kept.
        """
        saved = Saved.read(store, self._first_rate)
        if saved is None or not saved.parameters:
            if self.stats()["step"]:
                warnings.warn(
                    f"the file has no state for {self.name}, which keeps its own", stacklevel=2
                )
            elif saved is not None:
                self._restore(self.variables[:HEAD], saved.arrays[:HEAD])
            return
        saved.check_options({key: getattr(self, key) for key in STATEFUL_OPTIONS})
        with_weights = not isinstance(store, Mapping)  # Keras' own stores are not
        if self._executor is None:
            _loading.check_recipe(saved, self.recipe)
            self._restore(self.variables, saved.arrays[:HEAD])
            self._pending = _Pending(saved, with_weights)
            return
        try:
            self._resume(saved, with_weights)
        except _loading.Unmatched as reason:
            _loading.check_recipe(saved, self.recipe)
            self._start_afresh(reason, keep_rate=False)

    def _resume(self, saved: Saved, with_weights: bool) -> None:
        plan, params = self._built().plan, list(self._built().params)
        parameters = [entry.parameter for entry in plan.entries]
        places = _loading.locate(saved, parameters, params if with_weights else None)
        resumed = _loading.with_saved_roles(saved, parameters, places)
        wanted = plan if resumed == parameters else _loading.resumed_plan(self.recipe, resumed)
        rerouted = len({tuple((e.route, e.pruned) for e in p.entries) for p in (plan, wanted)}) > 1
        if rerouted and self._applied:  # a compiled step holds on to the variables that it knows
            raise _loading.Unmatched("another layer was the head when the file was saved")
        arrays = _loading.arrays_for(saved, wanted, places)
        if rerouted:
            variables = list(_hooks.attribute(self, "_trainable_variables"))
            with backend.building(self, variables):
                self._allocate(wanted, params, variables)
        self._restore(self.variables, [*saved.arrays[:HEAD], *arrays])

    def _start_afresh(self, reason: Exception, keep_rate: bool) -> None:
        warnings.warn(f"{self.name} starts afresh: {reason}", stacklevel=3)
        executor, variables = self._built(), self.variables
        rate = executor.value(self._learning_rate) if keep_rate else np.array(self._first_rate)
        rows = _state.blueprint(executor.plan, executor.params, backend.real())
        arrays = [np.array(0), rate, *(_state.first_value(backend.xp, *row[1:]) for row in rows)]
        arrays += [np.zeros(variable.shape) for variable in variables[len(arrays) :]]
        self._restore(variables, arrays)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take one array for each variable, or none of them."""
        plan, arrays = self._built().plan, [keras.ops.convert_to_numpy(x) for x in weights]
        self._restore(self.variables, _state.upgraded(plan, arrays))

    def _restore(self, variables: Sequence[Variable], arrays: Sequence[Array]) -> None:
        if len(variables) != len(arrays):
            raise ValueError(
                f"the saved state has {len(arrays)} arrays for {len(variables)} variables"
            )
        for variable, array in zip(variables, arrays, strict=True):
            check_shape(variable, array.shape, "saved state")
        for variable, array in zip(variables, arrays, strict=True):
            backend.restore(variable, array)
        if self._executor is not None:
            self._executor.loaded()


_loss_scale.load_apart(Optimizer)


def find_optimizer(source: Any) -> Optimizer:
    """talweg's optimiser, given itself, a LossScaleOptimizer around it, or a model with either."""
    if isinstance(source, keras.Model):
        # On JAX, fit holds the variables' values. Older releases of Keras have the second name.
        if sync := getattr(source, "state_sync", None) or getattr(source, "jax_state_sync", None):
            sync()
        source = getattr(source, "optimizer", None)
    source = getattr(source, "inner_optimizer", source)
    if not isinstance(source, Optimizer):
        raise TypeError(f"expected a talweg.keras.Optimizer, but found {source!r}")
    return source
