"""The state of a step that is under way, which may take its gradients in several parts."""

import copy
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from talweg.engine.plan import Plan
from talweg.torch._kernels.tables import Words
from talweg.torch._step import tensors
from talweg.torch._step.batching import Batcher
from talweg.torch._step.gradients import Gradients
from talweg.torch._step.inputs import Rules, StepInputs
from talweg.torch._step.measurements import Measurements
from talweg.torch._step.step_counter import StepCounter
from talweg.torch._step.tensors import TensorList, Weights
from talweg.torch._step.workspace import Writer

Rounds = Sequence[tuple[list[int], Batcher]]
"""For each round, the entries that single ranks own, and the maker of this rank's jobs."""


class Part(NamedTuple):
    """The checked gradients of the entries that are `present`, with all else that updates them.

    `kinds` is the same object from step to step while the same jobs can serve.
    """

    weights: Weights
    present: list[int]
    kinds: object
    rounds: Rounds


class Progress:
    """A step that has begun. One that is skipped has no `inputs`.

    All work that may write runs with this as its context manager. If that raises after something
    was written, the run is marked as damaged.
    """

    def __init__(self, rules: Rules, counter: StepCounter, step: int, writer: Writer) -> None:
        self.rules, self.counter, self.step, self.writer = rules, counter, step, writer
        self.inputs: StepInputs | None = None
        self.measurements: Measurements | None = None
        self.prunes = False
        self.present: list[int] = []
        """The entries that have been given their gradients."""
        self.failures: list[Tensor] = []
        """For each refresh, the number of blocks on which a solver failed."""
        self.squares: Tensor | None = None
        """The sum of squares of the gradients of the parts that were measured."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and self.writer.has_written:
            raise self.damage(f"{type(error).__name__}: {error}") from error

    def damage(self, cause: str) -> RuntimeError:
        """Have the optimiser refuse to go on, and give the error that says so."""
        if not self.counter.damage:
            self.counter.damage = f"step {self.step} was partly applied ({cause})"
        return self.counter.refusal()


class Subset:
    """Some entries whose gradients arrive together, with their checks and jobs kept for next time.

    The indices are in rising order. After its first use, its cost follows the number of its own
    entries and not that of the whole model's.
    """

    def __init__(
        self,
        indices: Sequence[int],
        plan: Plan,
        params: Sequence[Tensor],
        batcher: Batcher,
        fused: bool,
    ) -> None:
        self._indices, self._size = list(indices), len(params)
        self._params = [params[index] for index in indices]
        self._signatures = tensors.Signatures(self._params)
        entries = [plan.entries[index] for index in indices]
        self._gradients = Gradients(entries, self._params, plan.recipe.lazy, fused)
        self._rounds: Rounds = [([], copy.copy(batcher))]  # a batcher remembers one set of jobs

    def still_fits(self) -> bool:
        return self._signatures.match(self._params) and all(map(tensors.is_allocated, self._params))

    def take(self, grads: Sequence[Tensor], extras: Weights) -> Part:
        """Make a `Part` of these entries' gradients, with the masks, carries and averages."""
        taken = self._gradients.take(grads)
        weights = {"grad": self._spread(taken), "param": self._spread(self._params), **extras}
        return Part(weights, self._indices, self._gradients.kinds, self._rounds)

    def sum_of_squares(self, part: Part) -> Any:
        grads = TensorList(part.weights["grad"][index] for index in self._indices)
        return self._gradients.sum_of_squares(grads, [1.0] * len(grads))

    def _spread(self, values: Sequence[Tensor]) -> TensorList:
        spread = _MostlyNone([None] * self._size)
        for index, x in zip(self._indices, values, strict=True):
            spread[index] = x
        return spread


class _MostlyNone(TensorList):
    """A list that is mostly None, and so reads only the addresses that it is asked for."""

    def addresses_of(self, indices: Sequence[int], distinct: bool = True) -> Words:
        return array("q", tensors.addresses([self[index] for index in indices]))
