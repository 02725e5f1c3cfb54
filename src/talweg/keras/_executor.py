"""Takes steps on a plan's variables. Each backend adds how a step is run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from talweg.engine import diagnostics, functional
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.engine.plan import Plan
from talweg.engine.state import AVERAGE
from talweg.keras._parameters import Variable
from talweg.keras._state import flatten
from talweg.ops import Array, Ops

Grads: TypeAlias = dict[int, Array]
"""The gradients that exist, by the index of their entry in the plan."""

Flags: TypeAlias = dict[int, Array]
"""Booleans of shape (), by the index of an entry."""

Jit: TypeAlias = bool | Literal["auto"]


@dataclass(eq=False)
class Executor:
    """Runs the steps of a plan on Keras variables. Each backend has a subclass.

    `state` holds Keras variables too. `rate` is the learning rate, which began as `first_rate`.

    With diagnostics, `figures` is a variable with two tables, each with a row for every entry. One
    is for the last step, and one for the step that began the last streak of skipped ones.
    """

    plan: Plan
    params: Sequence[Variable]
    state: OptimizerState
    rate: Variable
    first_rate: float
    jit: Jit
    figures: Variable = None

    xp: ClassVar[Ops]

    def __post_init__(self) -> None:
        self._seen = Counters()

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        """Take a step on gradients that are already reduced over the replicas."""
        raise NotImplementedError

    def apply_accumulated(self, grads: Grads, clipped_norm: Array, unsure: Collection[int]) -> None:
        """Take a step on accumulated gradients.

        Those in `unsure` may never have been given, so each counts as absent if it is all zeros.
        """
        found = {i: x for i, x in grads.items() if i not in unsure or not self.xp.all(x == 0)}
        self.apply(found, clipped_norm)

    def paths(self) -> list[str]:
        """How each entry's step is executed."""
        raise NotImplementedError

    def settle(self) -> None:
        """Finish what the last steps left open. Called before the state is read or overwritten."""

    def loaded(self) -> None:
        """Called after the variables of the state were overwritten."""

    def check_whole(self) -> None:
        """Raise if a step was left partly applied. Called before the state is saved."""

    def value(self, variable: Variable) -> Array:
        return variable.value

    def scale(self) -> Array:
        """The learning rate as a factor on its first value. A callback may have changed it."""
        rate = self.value(self.rate)
        return self.xp.where(rate == self.first_rate, 1.0, rate / self.first_rate)

    def counters(self) -> Counters:
        return Counters(*map(self.value, self.state.counters))

    def read(self) -> tuple[list[Array], OptimizerState]:
        return [self.value(param) for param in self.params], self.state.map(self.value)

    def aligned(self, grads: Grads) -> list[Array]:
        """For each entry, its gradient or None."""
        return [grads.get(index) for index in range(len(self.params))]

    def read_figures(self, table: Array) -> diagnostics.Diagnostics:
        names = (entry.name for entry in self.plan.entries)
        return diagnostics.read(dict(zip(names, np.asarray(table).tolist(), strict=True)))

    def warn(self, counters: Counters, before: Counters | None, figures: Array) -> None:
        """Warn of the streaks that have become long since `before`, or else since the last call.

        Every replica reports the same step, and only the first report counts.
        """
        counters, seen = Counters(*map(float, counters)), self._seen
        self._seen = counters
        if (counters.step, counters.skipped) != (seen.step, seen.skipped):
            counters.warn(before := Counters(*map(float, before or seen)))
            found = {} if figures is None else self.read_figures(figures[1])
            if found and counters.begins_skipping(before):
                diagnostics.warn_of_skip(found, counters)


class PureExecutor(Executor):
    """Runs the engine's pure step, for the backends that trace and compile one."""

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        self.run(grads, clipped_norm, {})

    def apply_accumulated(self, grads: Grads, clipped_norm: Array, unsure: Collection[int]) -> None:
        self.run(grads, clipped_norm, {i: self.xp.all(grads[i] == 0) for i in unsure})

    def run(self, grads: Grads, clipped_norm: Array, absent: Flags) -> None:
        """Take a step. `absent` flags the gradients that turn out not to count, once it runs."""
        raise NotImplementedError

    def step(
        self,
        plan: Plan,
        grads: Grads,
        params: list[Array],
        old: OptimizerState,
        scale: Array,
        clipped_norm: Array,
        absent: Flags,
    ) -> tuple[list[Array], OptimizerState]:
        """Run the engine's step, and undo it for the entries that are flagged as `absent`.

        A trace cannot leave those out beforehand. They are still pruned and averaged.
        """
        xp, options = self.xp, {"scale": scale, "clipped_norm": clipped_norm}
        deltas, new = functional.step(xp, plan, self.aligned(grads), params, old, **options)
        for index, flag in absent.items():
            arrays, mask = new.arrays[index], new.arrays[index].get("mask")
            unmoved = 0.0 if mask is None else xp.where(mask, 0.0, -params[index])
            deltas[index] = xp.where(flag, unmoved, deltas[index])
            for key in arrays.keys() - {"mask", AVERAGE}:
                arrays[key] = xp.where(flag, old.arrays[index][key], arrays[key])
            if AVERAGE in arrays:
                again = functional.moved_average(
                    xp, plan, old, index, params[index], deltas[index], mask
                )
                applied = new.counters.step > old.counters.step
                arrays[AVERAGE] = xp.where(flag & applied, again, arrays[AVERAGE])
            own = np.arange(len(params)) == index
            new = new._replace(counts=xp.where(flag & own, old.counts, new.counts))
        return deltas, new

    def old_figures(self) -> Array:
        return None if self.figures is None else self.value(self.figures)

    def measure(
        self, grads: Grads, deltas: list[Array], weights: list[Array], old: Array, begins: Array
    ) -> Array:
        """The two tables of `figures` after a step. The second changes if it `begins` a streak."""
        xp, rows = self.xp, zip(self.aligned(grads), deltas, weights, strict=True)
        table = xp.concat([diagnostics.measure(xp, *row) for row in rows])
        table = xp.reshape(table, (1, *old.shape[1:]))
        return xp.concat([table, xp.where(begins, table, old[1:])])

    def needs_warning(self, after: Counters, before: Counters) -> Array:
        alarming = after.alarming(before)
        return alarming if self.figures is None else alarming | after.begins_skipping(before)

    def write(self, old: OptimizerState, new: OptimizerState) -> None:
        """Store the arrays of `new` that are not those of `old`."""
        rows = zip(*(flatten(self.plan, state) for state in (self.state, old, new)), strict=True)
        for variable, before, after in rows:
            if after is not before:
                variable.assign(after)

    @property
    def preconditioned(self) -> bool:
        return any(entry.preconditioned for entry in self.plan.entries)

    @property
    def may_warn(self) -> bool:
        """Whether there can be streaks of skipped steps or of failed roots."""
        return self.plan.recipe.guarded or self.preconditioned
