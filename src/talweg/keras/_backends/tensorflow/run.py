"""The step on TensorFlow: compiled by XLA, or row by row under sparse gradients."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf

from talweg.engine import functional
from talweg.engine.plan import Plan
from talweg.engine.tally import Tally
from talweg.keras import _run
from talweg.keras._backends.tensorflow import slices
from talweg.keras._backends.tensorflow.context import in_xla, local, native
from talweg.keras._parameters import Variable
from talweg.keras._run import Grads
from talweg.ops import Array
from talweg.ops.tensorflow import xp
from talweg.pruning import masks


class Run(_run.Run):
    """Every replica takes the whole step on its own copy of the variables, in place."""

    xp = xp

    def value(self, variable: Variable) -> Array:
        tensor = tf.convert_to_tensor(native(variable))
        # Counts are stored in int64, because an int32 variable cannot live on a GPU.
        return tf.cast(tensor, tf.int32) if tensor.dtype == tf.int64 else tensor

    def paths(self) -> list[str]:
        path = "XLA" if self.jit else "TensorFlow ops"
        if self.jit and self.plan.recipe.lazy:
            path += "; a graph under sparse gradients"
        if self._refreshes_outside:
            path += "; a graph on refresh steps"
        return [path] * len(self.params)

    def warn_late(self) -> None:
        """A step inside a caller's XLA function cannot call back into Python."""
        if tf.executing_eagerly():
            self.warn(self.tally())

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        lazy = self.plan.recipe.lazy and any(map(slices.is_sparse, grads.values()))
        if not lazy:  # outside XLA, which would compile anew for each number of rows
            grads = {i: slices.dense(x, self.params[i].shape) for i, x in grads.items()}
        with self._watching() if self.may_warn and not in_xla() else nullcontext():
            (self._sparse_step if lazy else self._dense_step)(grads, clipped_norm)

    @property
    def _refreshes_outside(self) -> bool:
        """On a CPU, XLA's eigh takes 40 to 80 times as long as TensorFlow's own."""
        return self.jit == "auto" and self.preconditioned

    @functools.cached_property
    def _dense_step(self) -> Callable[[Grads, Array], None]:
        if not self.jit:
            return self._step
        if not self._refreshes_outside:
            return tf.function(self._step, jit_compile=True, autograph=False)
        plain = functools.partial(self._step, share=lambda refresh: _no_refresh)
        between = tf.function(plain, jit_compile=True, autograph=False)

        def choose(grads: Grads, norm: Array) -> None:
            tf.cond(
                self._refresh_due(), lambda: self._step(grads, norm), lambda: between(grads, norm)
            )

        either = tf.function(choose, autograph=False)
        return lambda grads, norm: (self._step if in_xla() else either)(grads, norm)

    @functools.cached_property
    def _sparse_step(self) -> Callable[[Grads, Array], None]:
        if not self.jit:
            return self._step_on_rows
        return tf.function(self._step_on_rows, autograph=False, reduce_retracing=True)

    def _refresh_due(self) -> Array:
        step = self.value(self.state.tally.step)
        rules = {e.rule for e in self.plan.entries if e.preconditioned}
        return tf.reduce_any([rule.scalars(xp, step).refresh for rule in rules])

    def _step(self, grads: Grads, clipped_norm: Array, **options: Any) -> None:
        params, old = self.read()
        deltas, new = self.step(grads, params, old, self.scale(), clipped_norm, **options)
        for index in self.moved(grads):
            local(self.params[index]).assign_add(deltas[index])
        self.write(old, new)

    def _step_on_rows(self, grads: Grads, clipped_norm: Array) -> None:
        """The same step, on views of the sparse parameters and their state."""
        params, rows, dense = list(self.params), {}, {}
        for index, grad in grads.items():
            if not slices.is_sparse(grad):
                dense[index] = slices.dense(grad, params[index].shape)
                continue
            _check_lazy(self.plan, index)
            grad = slices.coalesced(grad)
            dense[index], rows[index] = grad.values, grad.indices
            params[index] = _Rows(params[index], grad.indices)
        owners = {key: x.entry for key, x in functional.blank_state(self.plan, "").named().items()}
        views = {
            id(variable): _Rows(variable, rows[owners[key]])
            for key, variable in self.state.named().items()
            if owners[key] in rows
        }
        state = self.state.map(lambda variable: views.get(id(variable), variable))
        # The masks still hold their zeros, but a choice of new ones needs whole weights.
        unpruned = replace(self.plan, recipe=replace(self.plan.recipe, prune=None))
        step = self.value(self.state.tally.step)
        replace(self, plan=unpruned, params=params, state=state)._step(dense, clipped_norm)
        if prune := self.plan.recipe.prune:
            applied = self.value(self.state.tally.step) > step
            xp.cond(applied & masks.due(xp, prune, step), lambda: self._prune(step), lambda: None)

    def _prune(self, step: Array) -> None:
        prune, pruned = self.plan.recipe.prune, dict(self.plan.pruned())
        assert prune is not None
        weights = [self.value(self.params[index]) for index in pruned]
        layouts = [entry.parameter.layout for entry in pruned.values()]
        chosen = masks.choose(xp, prune, step, weights, layouts)
        for (index, entry), weight, mask in zip(pruned.items(), weights, chosen, strict=True):
            local(self.params[index]).assign(xp.where(mask, weight, 0.0))
            self.state.masks[entry.name].assign(mask)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Warn of the streaks that become long in a step."""
        before = self.tally()
        yield
        after = self.tally()

        def warn(*values: Array) -> None:
            self.warn(Tally(*values[: len(after)]), Tally(*values[len(after) :]))

        def call_back() -> None:
            tf.py_function(warn, [*after, *before], [])

        xp.cond(after.alarming(before), call_back, lambda: None)


class _Rows:
    """Some rows of a variable, to be read and written as if they were a variable."""

    def __init__(self, variable: Variable, rows: Array) -> None:
        self._variable, self._rows = local(variable), rows

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Array:
        return tf.gather(self._variable, self._rows)

    def assign(self, values: Array) -> None:
        self._variable.scatter_update(tf.IndexedSlices(values, self._rows))

    def assign_add(self, values: Array) -> None:
        self._variable.scatter_add(tf.IndexedSlices(values, self._rows))


def _no_refresh(state: Any, c: Any) -> tuple[Any, Array]:
    return state, tf.constant(False)


def _check_lazy(plan: Plan, index: int) -> None:
    entry = plan.entries[index]
    if entry.view:
        raise ValueError(
            f"Recipe(lazy=True): {entry.name} has a sparse gradient, and "
            f"{type(entry.rule).__name__} cannot update a row by itself. Give it an element-wise "
            "rule in overrides"
        )
