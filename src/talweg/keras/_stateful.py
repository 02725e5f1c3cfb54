"""The life of the optimiser's variables: they are made, saved and restored here."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from talweg.engine import averages, memory
from talweg.engine.diagnostics import FIGURES, UNMEASURED
from talweg.engine.narrow import has_8_bits
from talweg.engine.parameters import Parameter
from talweg.engine.plan import Plan
from talweg.engine.state import ArraySpec, run_state
from talweg.keras import _hooks, _loading, _names, _state
from talweg.keras._arguments import STATEFUL_OPTIONS
from talweg.keras._backends import backend
from talweg.keras._executor import Executor, Jit
from talweg.keras._parameters import Variable, check_shape, is_trained
from talweg.keras._rerouting import NewRun, differing
from talweg.keras._saving import Saved, record
from talweg.keras._state import HEAD
from talweg.keras._survey import Survey
from talweg.ops import Array
from talweg.recipe.recipe import Recipe
from talweg.schedules import Schedule


class _Pending(NamedTuple):
    """State that was loaded before the build, and whether the weights were loaded with it."""

    saved: Saved
    with_weights: bool


class StatefulOptimizer(keras.optimizers.Optimizer):
    """The part of `Optimizer` that owns the state, and the executor that steps it."""

    def __init__(
        self,
        recipe: Recipe,
        survey: Survey,
        jit_compile: Jit,
        diagnose: bool,
        options: dict[str, Any],
    ) -> None:
        # Keras would keep the rate in floatx, which may be float16. A callable stops it.
        super().__init__(learning_rate=float, **options)
        self.recipe = recipe
        self._survey = survey
        self._new_run = NewRun(recipe, survey.hints, ())
        self._jit, self._diagnose = jit_compile, diagnose
        self._executor: Executor | None = None
        self._pending: _Pending | None = None
        self._deserialised = False  # whether it came from a file, whose layers may now be frozen
        self._swapped = False  # whether the variables hold their averages
        self._applied = False  # whether a step was taken or traced
        self._first_rate = 1.0 if isinstance(recipe.rule.lr, Schedule) else float(recipe.rule.lr)
        rate = ArraySpec((), backend.real(), self._first_rate)
        self._learning_rate = self._add("learning_rate", rate)
        if hasattr(backend, "prepare"):
            backend.prepare(self)

    @property
    def variables(self) -> list[Variable]:
        """The state, up to date with the last step."""
        if self._executor is not None:
            self._executor.settle()
        return super().variables

    def _saved_variables(self) -> list[Variable]:
        """All but the diagnostics, which come last and may be off when the state is loaded."""
        figures = self._executor and self._executor.figures
        return [variable for variable in self.variables if variable is not figures]

    # Building

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        trained = list({self._var_key(v): v for v in variables if is_trained(v)}.values())
        parameters = self._survey.describe(trained, self._var_key)
        self._new_run = NewRun(self.recipe, self._survey.hints, parameters)
        with backend.building(self, variables):
            if self._pending is not None:
                self._build_on(self._pending, parameters, trained, variables)
                self._pending = None
            else:
                make = _loading.resumed_plan if self._deserialised else Plan.make
                self._allocate(make(self.recipe, parameters), trained, variables)

    def _build_on(
        self,
        pending: _Pending,
        parameters: list[Parameter],
        params: list[Variable],
        variables: list[Variable],
    ) -> None:
        """Build the optimiser on state that was loaded earlier.

        If that does not fit, it warns and starts afresh: an error would come out of `fit`, long
        after the load.
        """
        saved = pending.saved
        try:
            places = _loading.locate(saved, parameters, params if pending.with_weights else None)
            resumed = self._new_run.routed_like(saved.described(places))
            plan = _loading.resumed_plan(self.recipe, resumed)
            arrays = _loading.arrays_for(saved, plan, places, params)
        except ValueError as reason:
            self._allocate(_loading.resumed_plan(self.recipe, parameters), params, variables)
            rate = keras.ops.convert_to_numpy(self._learning_rate)
            set_since = not np.isclose(rate, saved.arrays[1], atol=0)
            self._start_afresh(reason, keep_rate=set_since)
        else:
            self._allocate(plan, params, variables)
            self._restore(self._saved_variables()[HEAD:], arrays)
            self._new_run.warn_if_unlike(plan, len(places) < len(saved.parameters))

    def _allocate(self, plan: Plan, params: list[Variable], variables: list[Variable]) -> None:
        """Make the variables of the state, in place of any that there are."""
        memory.check_fits(plan.entries, backend.capacity())
        for variable in self.variables[HEAD:]:
            _hooks.attribute(self, "_tracker").untrack(variable)
        added = [self._add(*row) for row in _state.blueprint(plan, params, backend.real())]
        state = _state.unflatten(run_state(plan.recipe), (x.state for x in plan.entries), added)
        self._executor = backend.Executor(
            plan, params, state, self._learning_rate, self._first_rate, self._jit
        )
        super().build(variables)
        if self._diagnose:
            spec = ArraySpec((2, len(params), len(FIGURES)), "float32", UNMEASURED)
            self._executor.figures = self._add("diagnostics", spec)

    def _add(
        self, name: str, spec: ArraySpec, param: Variable = None, view: Any = None
    ) -> Variable:
        def first_value(shape: Sequence[int], dtype: str) -> Array:
            return keras.ops.cast(_state.first_value(backend.xp, spec, param, view), dtype)

        variable = self.add_variable(
            spec.shape,
            first_value,
            "int" if spec.dtype == "int32" else spec.dtype,
            layout=getattr(param, "_layout", None) if spec.axes == "param" else None,
            name=re.sub(r"\W", "_", name, flags=re.ASCII),
        )
        if spec.dtype == "float64" and isinstance(spec.fill, float) and spec.fill:
            # On torch, Keras rounds a new variable's value through float32.
            backend.restore(variable, np.full(spec.shape, spec.fill))
        return variable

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

    def _check_not_swapped(self, action: str) -> None:
        if self._swapped:
            raise averages.while_swapped(action)

    # Saving and loading

    def save_own_variables(self, store: Any) -> None:
        self._check_not_swapped("save")
        records = []
        if self._executor is not None:
            executor = self._settled()
            executor.check_whole()
            records = list(map(record, executor.plan.entries, executor.params))
        arrays = [keras.ops.convert_to_numpy(variable) for variable in self._saved_variables()]
        options = {key: getattr(self, key) for key in STATEFUL_OPTIONS}
        if self._pending is not None:
            self._pending.saved.with_head(arrays).write(store)
        else:
            run = list(run_state(self.recipe))
            Saved(arrays, records, options, self._first_rate, run).write(store)

    def load_own_variables(self, store: Any) -> None:
        """Go on from the saved state, or start afresh if it is for other variables.

        State of another recipe is refused, and changes nothing. Before `build`, state is kept.
        """
        self._check_not_swapped("load")
        saved = Saved.read(store, self._first_rate)
        if saved is None or len(saved.arrays) == HEAD:
            if self.stats()["step"]:
                warnings.warn(
                    f"the file has no state for {self.name}, which keeps its own", stacklevel=2
                )
            elif saved is not None:
                self._restore(self._saved_variables()[:HEAD], saved.arrays)
            return
        saved.check_options({key: getattr(self, key) for key in STATEFUL_OPTIONS})
        # Keras' own stores, which come with the weights, are no mappings.
        with_weights = not isinstance(store, Mapping)
        if self._executor is None:
            _loading.check_recipe(saved, self.recipe)
            self._restore(self._saved_variables(), saved.arrays[:HEAD])
            self._pending = _Pending(saved, with_weights)
            return
        try:
            self._resume(saved, with_weights)
        except _loading.Unmatched as reason:
            _loading.check_recipe(saved, self.recipe)
            self._start_afresh(reason, keep_rate=False)

    def _resume(self, saved: Saved, with_weights: bool) -> None:
        new_run, params = self._new_run, self._built().params
        places = _loading.locate(saved, new_run.parameters, params if with_weights else None)
        plan = new_run.plan(new_run.routed_like(saved.described(places)))
        self._check_reroutable(plan)
        arrays = _loading.arrays_for(saved, plan, places, params)
        self._reroute(plan)
        self._restore(self._saved_variables(), [*saved.arrays[:HEAD], *arrays])
        new_run.warn_if_unlike(plan, len(places) < len(saved.parameters))

    def _check_reroutable(self, plan: Plan) -> None:
        """Raise if this plan routes otherwise than one that has already taken or traced a step.

        A compiled step holds on to the plan and the variables that it was traced with.
        """
        changed = differing(self._built().plan, plan)
        if changed and self._applied:
            raise _loading.Unmatched(
                f"{plan.entries[changed[0]].name} was routed otherwise when the state was saved. "
                "To go on with that run, load it before the optimiser's first step"
            )

    def _reroute(self, plan: Plan) -> None:
        executor = self._built()
        if not differing(executor.plan, plan):
            executor.plan = plan  # its roles and layouts are the ones to save
            return
        variables = list(_hooks.attribute(self, "_trainable_variables"))
        with backend.building(self, variables):
            self._allocate(plan, list(executor.params), variables)

    def _format1_plan(self) -> Plan:
        """The plan of a run in format 1, for state that has no manifest to say its routing."""
        new_run = self._new_run
        return new_run.plan(new_run.routed_like(_names.as_in_format1(new_run.parameters)))

    def _start_afresh(self, reason: Exception, keep_rate: bool) -> None:
        warnings.warn(f"{self.name} starts afresh: {reason}", stacklevel=3)
        executor, variables = self._built(), self._saved_variables()
        rate = executor.value(self._learning_rate) if keep_rate else np.array(self._first_rate)
        rows = _state.blueprint(executor.plan, executor.params, backend.real())
        arrays = [np.array(0), rate, *(_state.first_value(backend.xp, *row[1:]) for row in rows)]
        arrays += [np.zeros(variable.shape) for variable in variables[len(arrays) :]]
        self._restore(variables, arrays)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take one array for each variable, or none of them."""
        self._built()
        arrays = [keras.ops.convert_to_numpy(x) for x in weights]
        if not _state.is_format1(arrays):
            everything = len(arrays) == len(self.variables)
            self._restore(self.variables if everything else self._saved_variables(), arrays)
            return
        plan = self._format1_plan()
        arrays = _state.upgraded(plan, arrays, self._built().params)
        self._check_reroutable(plan)
        self._reroute(plan)
        self._restore(self._saved_variables(), arrays)
        self._new_run.warn_if_unlike(plan)

    def _restore(self, variables: Sequence[Variable], arrays: Sequence[Array]) -> None:
        if len(variables) != len(arrays):
            raise ValueError(
                f"the saved state has {len(arrays)} arrays for {len(variables)} variables"
            )
        for variable, array in zip(variables, arrays, strict=True):
            check_shape(variable, array.shape, "saved state")
            if has_8_bits(variable) != has_8_bits(array):
                raise ValueError(
                    f"{variable.name} is {variable.dtype}, and its saved state {array.dtype}. To "
                    "change state_dtype, go through model.save_weights and load_weights"
                )
        for variable, array in zip(variables, arrays, strict=True):
            backend.restore(variable, array)
        if self._executor is not None:
            self._executor.loaded()
