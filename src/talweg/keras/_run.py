"""A plan, and the variables that it reads and writes. Each backend adds how a step is run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from talweg.engine.counters import Counters
from talweg.engine.functional import RunState
from talweg.engine.plan import Plan
from talweg.keras._parameters import Variable
from talweg.ops import Array, Ops

Grads: TypeAlias = dict[int, Array]
"""The gradients that exist, by the index of their entry in the plan."""

Jit: TypeAlias = bool | Literal["auto"]


@dataclass(eq=False)
class Run:
    """`state` holds Keras variables. `rate` is the learning rate, which began as `first_rate`."""

    plan: Plan
    params: Sequence[Variable]
    state: RunState
    rate: Variable
    first_rate: float
    jit: Jit

    xp: ClassVar[Ops]

    def __post_init__(self) -> None:
        self._seen = Counters()

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        """Take a step on gradients that are already reduced over the replicas."""
        raise NotImplementedError

    def paths(self) -> list[str]:
        """How each entry's step is executed."""
        raise NotImplementedError

    def value(self, variable: Variable) -> Array:
        return variable.value

    def scale(self) -> Array:
        """What has been done to the learning rate, as a factor."""
        rate = self.value(self.rate)
        return self.xp.where(rate == self.first_rate, 1.0, rate / self.first_rate)

    def tally(self) -> Counters:
        return Counters(*map(self.value, self.state.tally))

    def read(self) -> tuple[list[Array], RunState]:
        return [self.value(param) for param in self.params], self.state.map(self.value)

    def write(self, old: RunState, new: RunState) -> None:
        """Store the arrays of `new` that are not those of `old`."""
        before, after = old.named(), new.named()
        for name, variable in self.state.named().items():
            if after[name] is not before[name]:
                variable.assign(after[name])

    def aligned(self, grads: Grads) -> list[Array]:
        """For each entry, its gradient or None."""
        return [grads.get(index) for index in range(len(self.params))]

    @property
    def preconditioned(self) -> bool:
        return any(entry.preconditioned for entry in self.plan.entries)

    @property
    def may_warn(self) -> bool:
        """Whether there can be streaks of skipped steps or of failed roots."""
        return self.plan.recipe.guarded or self.preconditioned

    def warn_late(self) -> None:
        """Give the warnings that the steps themselves could not."""

    def warn(self, tally: Counters, before: Counters | None = None) -> None:
        """Warn of the streaks that have become long since `before`, or since the last look.

        Every replica reports the same step, and only the first is heard.
        """
        tally, seen = Counters(*map(float, tally)), self._seen
        self._seen = tally
        if (tally.step, tally.skipped) != (seen.step, seen.skipped):
            tally.warn(Counters(*map(float, before or seen)))
