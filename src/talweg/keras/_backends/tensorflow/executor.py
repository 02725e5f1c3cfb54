"""The step on TensorFlow: compiled by XLA, or row by row under sparse gradients."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import tensorflow as tf

from talweg.engine import functional
from talweg.engine.counters import Counters
from talweg.engine.plan import Plan
from talweg.engine.state import AVERAGE
from talweg.engine.validation import check_rows_stand_alone
from talweg.keras import _executor
from talweg.keras._backends.tensorflow import slices
from talweg.keras._backends.tensorflow.context import local, native
from talweg.keras._executor import Flags, Grads
from talweg.keras._parameters import Variable
from talweg.ops import Array
from talweg.ops.tensorflow import xp
from talweg.ops.tensorflow_versions import maybe_in_xla
from talweg.pruning import masks

Update: TypeAlias = Callable[[Grads, Array, Flags], None]


class Executor(_executor.PureExecutor):
    """Every replica takes the whole step on its own copy of the variables, in place."""

    xp = xp

    def value(self, variable: Variable) -> Array:
        tensor = tf.convert_to_tensor(native(variable))
        # Counts are stored in int64, because an int32 variable cannot live on a GPU.
        return tf.cast(tensor, tf.int32) if tensor.dtype == tf.int64 else tensor

    def paths(self) -> list[str]:
        path = "XLA" if self._xla else "graph: XLA's decompositions are slow"
        path += "; graph under sparse gradients" * (self._xla and self.plan.recipe.lazy)
        return [path if self.jit else "TensorFlow ops: jit_compile=False"] * len(self.params)

    def settle(self) -> None:
        """Give the warnings of any steps inside a caller's XLA function, which cannot warn."""
        if tf.executing_eagerly():
            self.warn(self.counters(), None, self.old_figures())

    def run(self, grads: Grads, clipped_norm: Array, absent: Flags) -> None:
        lazy = self.plan.recipe.lazy and any(map(slices.is_sparse, grads.values()))
        if not lazy:  # outside XLA, which would compile anew for each number of rows
            grads = {i: slices.dense(x, self.params[i].shape) for i, x in grads.items()}
        before, prune = self.counters(), self.plan.recipe.prune
        if prune and masks.inherits(prune):
            xp.cond(before.step == 0, self._compiled_inherit, lambda: None)
        (self._sparse_update if lazy else self._dense_update)(grads, clipped_norm, absent)
        after = self.counters()
        if prune:
            due = (after.step > before.step) & masks.due(xp, prune, before.step)
            xp.cond(due, lambda: self._compiled_prune(before.step), lambda: None)
        if self.may_warn and not maybe_in_xla():
            xp.cond(
                self.needs_warning(after, before),
                lambda: self._call_back(after, before),
                lambda: None,
            )

    @property
    def _xla(self) -> bool:
        """Whether XLA compiles the step. Under "auto" it does, unless there is a preconditioner.

        On a CPU, XLA's eigh takes 40 to 80 times as long as TensorFlow's own.
        """
        return not self.preconditioned if self.jit == "auto" else self.jit

    @functools.cached_property
    def _unpruned(self) -> Plan:
        """The plan without its pruning phase, which `_prune` runs as a function of its own.

        The masks still hold their zeros under it. The update then fuses into one pass over each
        weight, or touches only some of its rows.
        """
        return replace(self.plan, recipe=replace(self.plan.recipe, prune=None))

    @functools.cached_property
    def _dense_update(self) -> Update:
        return self._compile(self._update, self._xla)

    @functools.cached_property
    def _sparse_update(self) -> Update:
        return self._compile(self._update_rows, xla=False)

    @functools.cached_property
    def _compiled_prune(self) -> Callable[[Array], None]:
        return self._compile(self._prune, self._xla)

    @functools.cached_property
    def _compiled_inherit(self) -> Callable[[], None]:
        return self._compile(self._inherit, xla=False)  # it runs once

    def _compile(self, function: Callable[..., None], xla: bool) -> Callable[..., None]:
        if not self.jit:
            return function
        return tf.function(
            function, jit_compile=xla or None, autograph=False, reduce_retracing=not xla
        )

    def _update(self, grads: Grads, clipped_norm: Array, absent: Flags) -> None:
        params, old = self.read()
        scale = self.scale()
        deltas, new = self.step(self._unpruned, grads, params, old, scale, clipped_norm, absent)
        for index in grads:
            local(self.params[index]).assign_add(deltas[index])
        self.write(old, new)
        if self.figures is not None:
            weights = [self.value(x.whole if isinstance(x, _Rows) else x) for x in self.params]
            begins = new.counters.begins_skipping(old.counters)
            self.figures.assign(self.measure(grads, deltas, weights, self.old_figures(), begins))

    def _update_rows(self, grads: Grads, clipped_norm: Array, absent: Flags) -> None:
        """Like `_update`, but a parameter with a sparse gradient changes only in its rows."""
        params, arrays, dense = list(self.params), list(self.state.arrays), {}
        for index, grad in grads.items():
            if not slices.is_sparse(grad):
                dense[index] = slices.dense(grad, params[index].shape)
                continue
            _check_lazy(self.plan, index)
            grad = slices.coalesced(grad)
            dense[index], params[index] = grad.values, _Rows(params[index], grad.indices)
            arrays[index] = {key: _Rows(x, grad.indices) for key, x in arrays[index].items()}
        views = replace(self, params=params, state=self.state._replace(arrays=arrays))
        views._update(dense, clipped_norm, absent)

    def _pruned_weights(self) -> dict[int, Array]:
        return {index: self.value(self.params[index]) for index, _ in self.plan.pruned()}

    def _inherit(self) -> None:
        """Before the first update, mask the weights that came in as zeros."""
        weights = self._pruned_weights()
        inherited = functional.inherited_masks(xp, self.plan, weights)
        for index, mask in zip(weights, inherited, strict=True):
            self.state.arrays[index]["mask"].assign(mask)

    def _prune(self, step: Array) -> None:
        weights = self._pruned_weights()
        chosen = functional.choose_masks(xp, self.plan, step, weights)
        for (index, weight), mask in zip(weights.items(), chosen, strict=True):
            local(self.params[index]).assign(xp.where(mask, weight, 0.0))
            if (average := self.state.arrays[index].get(AVERAGE)) is not None:
                average.assign(xp.where(mask, self.value(average), 0.0))
            self.state.arrays[index]["mask"].assign(mask)

    def _call_back(self, after: Counters, before: Counters) -> None:
        def warn(*values: Array) -> None:
            now, then, figures = (
                values[i : i + len(after)] for i in (0, len(after), 2 * len(after))
            )
            self.warn(Counters(*now), Counters(*then), figures[0] if figures else None)

        figures = [] if self.figures is None else [self.old_figures()]
        tf.py_function(warn, [*after, *before, *figures], [])


class _Rows:
    """Some rows of a variable, to be read and written as if they were a variable."""

    def __init__(self, variable: Variable, rows: Array) -> None:
        self.whole, self._rows = local(variable), rows

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Array:
        return tf.gather(self.whole, self._rows)

    def assign(self, values: Array) -> None:
        self.whole.scatter_update(tf.IndexedSlices(values, self._rows))

    def assign_add(self, values: Array) -> None:
        self.whole.scatter_add(tf.IndexedSlices(values, self._rows))


def _check_lazy(plan: Plan, index: int) -> None:
    entry = plan.entries[index]
    if entry.view:
        raise ValueError(
            f"Recipe(lazy=True): {entry.name} has a sparse gradient, and "
            f"{entry.rule.title} cannot update a row by itself. Give it an element-wise "
            "rule in overrides"
        )
    check_rows_stand_alone(entry)
