"""A recipe as a Keras optimiser."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import keras
import numpy as np

from talweg._config import check_keys
from talweg.engine import memory, report
from talweg.engine.counters import Counters
from talweg.engine.functional import Blank, blank_state
from talweg.engine.plan import Plan
from talweg.keras import _hooks
from talweg.keras._backends import backend
from talweg.keras._parameters import Variable, describe_all, is_trained, path
from talweg.keras._run import Jit, Run
from talweg.keras._saving import HEAD, Saved
from talweg.ops import Array, host
from talweg.recipe.recipe import FORMAT_VERSION, Recipe, as_recipe
from talweg.rules import Rule
from talweg.schedules import Schedule

_OPTIONS = (
    "name",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
)
_IN_THE_RECIPE = {
    "learning_rate": "the rule's lr, and Recipe(schedule=...)",
    "weight_decay": "the rule's weight_decay",
    "clipnorm": "Recipe(clip=Clip(norm=...))",
    "clipvalue": "Recipe(clip=Clip(norm=...))",
    "global_clipnorm": "Recipe(clip=Clip(norm=...))",
}


class _Reduced(NamedTuple):
    """Word from a train step that it has reduced the gradients, and their norm if it clipped."""

    clipped_norm: Array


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
        _check_arguments(recipe, jit_compile, options)
        _hooks.check_methods(Optimizer)
        # Keras would keep the rate in floatx, which may be float16. A callable stops it.
        super().__init__(learning_rate=float, **options)
        self.recipe = recipe
        self._layouts = tuple((layouts or {}).items())
        self._jit = jit_compile
        self._run: Run | None = None
        self._pending: Saved | None = None
        self._reduced: _Reduced | None = None
        self._first_rate = 1.0 if isinstance(recipe.rule.lr, Schedule) else float(recipe.rule.lr)
        self._learning_rate = self._add(
            "learning_rate", Blank((), backend.real(), self._first_rate)
        )

    # What users read and set

    def stats(self) -> dict[str, Any]:
        """`step`, `lr`, `grad_norm`, `skipped` and `root_failures`, and the sparsity if pruned."""
        if self._run is not None:
            self._run.warn_late()
            return self._run.read()[1].stats(backend.xp)
        if self._pending is not None:
            state = self._pending.state()
            return Counters(*(state[key] for key in Counters._fields)).stats()
        return Counters(lr=self.recipe.rate(host, self.recipe.rule, 0)).stats()

    def explain(self) -> report.Explanation:
        """A printable table of how each variable is trained."""
        run = self._built_run()
        params, state = run.read()
        accelerated = map(backend.xp.on_accelerator, params)
        return report.explain(run.plan.entries, run.paths(), accelerated, state.kept(backend.xp))

    def _pruned(self) -> dict[str, tuple[Variable, np.ndarray]]:
        """Each pruned variable and its mask, by name."""
        run, as_numpy = self._built_run(), keras.ops.convert_to_numpy
        masks = run.state.masks
        return {e.name: (run.params[i], as_numpy(masks[e.name])) for i, e in run.plan.pruned()}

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
        plan = Plan.make(self.recipe, describe_all(trained, dict(self._layouts)))
        memory.check_fits(plan.entries, backend.capacity())
        with backend.building(self, variables):
            pending = self._take_pending(plan)
            self._allocate(plan, trained)
            super().build(variables)
        if pending is not None:
            _restore(self.variables[HEAD:], pending.arrays[HEAD:])

    def _take_pending(self, plan: Plan) -> Saved | None:
        """State that was loaded before the build. If it does not fit, that load is undone."""
        pending, self._pending = self._pending, None
        try:
            if pending is not None:
                pending.check(plan, self._stateful_options())
        except ValueError:
            _restore(self.variables, [np.array(0), np.array(self._first_rate)])
            raise
        return pending

    def _allocate(self, plan: Plan, params: list[Variable]) -> None:
        blank = blank_state(plan, backend.real())
        names = {id(x): name for name, x in blank.named().items()}

        def add(x: Blank) -> Variable:
            like = None if x.entry is None or plan.entries[x.entry].view else params[x.entry]
            return self._add(names[id(x)], x, getattr(like, "_layout", None))

        rate = self._learning_rate
        self._run = backend.Run(plan, params, blank.map(add), rate, self._first_rate, self._jit)

    def _add(self, name: str, blank: Blank, layout: Any = None) -> Variable:
        def fill(shape: Sequence[int], dtype: str) -> Array:
            return keras.ops.cast(backend.xp.full(shape, blank.fill, dtype), dtype)

        return self.add_variable(
            blank.shape,
            fill,
            "int" if blank.dtype == "int32" else blank.dtype,
            layout=layout,
            name=re.sub(r"\W", "_", name, flags=re.ASCII),
        )

    def _built_run(self) -> Run:
        if self._run is None:
            raise ValueError(
                "the optimiser has not seen the variables yet: take a step, or call "
                "optimizer.build(model.trainable_variables)"
            )
        return self._run

    # The step. These are private hooks of Keras, and _hooks.py checks that they are there.

    def _filter_empty_gradients(
        self, grads: Sequence[Any], variables: Sequence[Variable]
    ) -> tuple[list[Array], list[Variable]]:
        """The first thing that `apply` does, and so the place to check what it was given."""
        grads, variables = super()._filter_empty_gradients(grads, variables)
        grads = list(map(backend.as_gradient, grads, variables))  # torch 2.6 cannot compile a zip
        for grad, variable in zip(grads, variables, strict=True):
            _check_shape(variable, grad.shape, "gradient")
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
        run = self._built_run()
        entries = {self._var_key(param): index for index, param in enumerate(run.params)}
        by_entry = {entries[self._var_key(v)]: x for x, v in zip(grads, variables, strict=True)}
        run.apply(by_entry, None if self._reduced is None else self._reduced.clipped_norm)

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
        run = self._built_run()
        for i, entry in run.plan.pruned():
            averages = _hooks.attribute(self, "_model_variables_moving_average")
            average = averages[self._get_variable_index(run.params[i])]
            mask = run.value(run.state.masks[entry.name])
            average.assign(backend.xp.where(mask, run.value(average), 0.0))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self._run is not None:
            super().finalize_variable_values(var_list)
            self._run.warn_late()

    # Saving

    def get_config(self) -> dict[str, Any]:
        return {
            "recipe": {"version": FORMAT_VERSION, **self.recipe.to_dict()},
            "layouts": dict(self._layouts),
            "jit_compile": self._jit,
            **{key: getattr(self, key) for key in _OPTIONS},
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        return cls(**{**config, "recipe": Recipe.from_dict(config["recipe"])})

    def save_own_variables(self, store: Any) -> None:
        arrays = [keras.ops.convert_to_numpy(variable) for variable in self.variables]
        if self._pending is not None:
            self._pending.with_head(arrays).write(store)
        else:
            plan = None if self._run is None else self._run.plan
            Saved.of(arrays, plan, self._stateful_options(), self._first_rate).write(store)

    def load_own_variables(self, store: Any) -> None:
        """Take all of the saved state or none of it. Before `build`, it is kept until then."""
        saved, options = Saved.read(store, self._first_rate), self._stateful_options()
        if saved is None or not saved.parameters:
            if self.stats()["step"]:
                warnings.warn(
                    f"the file has no state for {self.name}, which keeps its own", stacklevel=2
                )
            elif saved is not None:
                _restore(self.variables[:HEAD], saved.arrays)
        elif self._run is not None:
            saved.check(self._run.plan, options)
            _restore(self.variables, saved.arrays)
        else:
            if not self._depends_on_names():
                saved.check(Plan.make(self.recipe, saved.described()), options)
            _restore(self.variables, saved.arrays[:HEAD])
            self._pending = saved

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take one array for each variable, or none of them."""
        self._built_run()
        _restore(self.variables, [keras.ops.convert_to_numpy(x) for x in weights])

    def _stateful_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("gradient_accumulation_steps", "use_ema")}

    def _depends_on_names(self) -> bool:
        prune = self.recipe.prune
        return bool(self.recipe.overrides or (prune and (prune.include or prune.exclude)))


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


def _restore(variables: Sequence[Variable], arrays: Sequence[np.ndarray]) -> None:
    if len(variables) != len(arrays):
        raise ValueError(f"the saved state has {len(arrays)} arrays for {len(variables)} variables")
    for variable, array in zip(variables, arrays, strict=True):
        _check_shape(variable, array.shape, "saved state")
    for variable, array in zip(variables, arrays, strict=True):
        backend.restore(variable, array)


def _check_arguments(recipe: Recipe, jit_compile: Jit, options: dict[str, Any]) -> None:
    for key, place in _IN_THE_RECIPE.items():
        if options.pop(key, None) is not None:
            raise ValueError(f"Optimizer: {key} belongs to the recipe: use {place}")
    check_keys("Optimizer", options, [*_OPTIONS, "layouts", "jit_compile"])
    if jit_compile not in (True, False, "auto"):
        raise ValueError(
            f"Optimizer: jit_compile must be True, False or 'auto', got {jit_compile!r}"
        )
    if recipe.lazy and options.get("gradient_accumulation_steps"):
        raise ValueError(
            "Optimizer: gradient_accumulation_steps makes every gradient dense, so it does not go "
            "together with Recipe(lazy=True); use train_step(..., micro_batches=n)"
        )


def _check_shape(variable: Variable, given: Any, what: str) -> None:
    """`given` may be one of TensorFlow's partly unknown shapes."""
    shape = tuple(variable.shape)
    if not getattr(given, "is_compatible_with", lambda shape: tuple(given) == shape)(shape):
        raise ValueError(f"{path(variable)} has shape {shape}, but its {what} has {tuple(given)}")
