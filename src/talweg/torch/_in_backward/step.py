"""One step, from its first gradient in a backward pass to the call of `step()`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from talweg.engine.routing import MAIN
from talweg.torch import _internals
from talweg.torch._step import tensors
from talweg.torch._step.executor import Executor
from talweg.torch._step.interrupts import Uninterrupted
from talweg.torch._training import Training

_BATCHES = 32
"""About how many batches a step has. One more costs a fixed time, and one fewer costs memory."""


class Lookup:
    """What every step needs to know of one executor's parameters. A batch has `limit` bytes."""

    def __init__(self, executor: Executor) -> None:
        self.indices = {param: index for index, param in enumerate(executor.params)}
        self.sizes = [param.numel() * param.element_size() for param in executor.params]
        self.limit = sum(self.sizes) // _BATCHES
        self.routes = {MAIN, *(entry.route for entry in executor.plan.entries)}


class _Arrival(NamedTuple):
    """A gradient as it came."""

    grad: Tensor
    version: object
    extremes: Tensor | None

    @classmethod
    def of(cls, grad: Tensor, wary: bool) -> Self:
        readable = wary and grad.numel() and tensors.is_plain(grad)
        return cls(grad, _internals.version(grad), _extremes(grad) if readable else None)

    def is_still(self, grad: Tensor | None) -> bool:
        if grad is not self.grad or _internals.version(grad) != self.version:
            return False
        return self.extremes is None or torch.equal(self.extremes, _extremes(grad))


class OpenStep:
    """Collects gradients into batches, applies each batch, and frees it.

    A batch is applied only when the next gradient has come. So one gradient is always left for
    `step()`, and shows whether anyone has clipped, unscaled or cleared them in the meantime. Its
    version shows most such changes. A `wary` step also reads values, and waits for the device.
    """

    def __init__(
        self, training: Training, executor: Executor, lookup: Lookup, *, measure: bool, wary: bool
    ) -> None:
        self.executor, self._lookup, self._measure, self._wary = executor, lookup, measure, wary
        self._rules = {route: training.rules.rule(route) for route in lookup.routes}
        self._progress = executor.begin(
            self._rules.__getitem__, training.counter, diagnose=training.diagnose
        )
        self._arrived: set[int] = set()
        self._waiting: dict[int, _Arrival] = {}
        # Autograd has a thread for each device, and each thread applies its own batches.
        self._batches: dict[torch.device, tuple[list[int], int]] = {}

    @property
    def has_written(self) -> bool:
        return self._progress.writer.has_written

    def receive(self, param: Tensor, grad: Tensor) -> None:
        index, lookup = self._lookup.indices.get(param), self._lookup
        if index is None:
            return
        if index in self._arrived:
            raise self.failure(
                f"under in_backward=True, {self._name(index)} has got a second gradient before "
                "step(). To accumulate, run all backward passes but the last under "
                "optimizer.accumulating(). To checkpoint a shared weight, pass "
                "use_reentrant=False. To go on with another optimiser, set in_backward to False"
            )
        self._waiting[index] = _Arrival.of(grad, self._wary)
        self._arrived.add(index)
        if index in self.executor.shared:  # the backward pass may still need it by its other name
            return
        batch, size = self._batches.get(param.device, ([], 0))
        if batch and size + lookup.sizes[index] > lookup.limit:
            self._batches[param.device] = [index], lookup.sizes[index]
            self._check_untouched(batch)
            self._apply(batch)
        else:
            self._batches[param.device] = [*batch, index], size + lookup.sizes[index]

    def check(self, executor: Executor) -> list[int]:
        """Raise unless the step can be finished, and give the entries that are left to update."""
        if executor is not self.executor:
            raise self.failure(
                "under in_backward=True, the parameters, their groups or their state changed "
                "between backward() and step()"
            )
        left = [index for index, param in enumerate(executor.params) if param.grad is not None]
        self._check_untouched([*self._waiting, *self._arrived.intersection(left)])
        return left

    def finish(self, left: list[int]) -> Tensor | None:
        """Update the entries that are left, prune and count. Gives the norm, if it is measured."""
        if left:
            self._apply(left)
        return self.executor.finish(self._progress)

    def has_the_settings_of(self, training: Training) -> bool:
        return self._rules == {route: training.rules.rule(route) for route in self._rules}

    def failure(self, cause: str) -> RuntimeError:
        """The error for a step that cannot be right. If it has written, the run is damaged."""
        return self._progress.damage(cause) if self.has_written else RuntimeError(cause)

    def _check_untouched(self, indices: Sequence[int]) -> None:
        for index in indices:
            arrival = self._waiting.get(index)
            if arrival is None or not arrival.is_still(self.executor.params[index].grad):
                raise self.failure(
                    f"under in_backward=True, the gradient of {self._name(index)} was changed "
                    "between its arrival and step(), as by clip_grad_norm_, a GradScaler, DDP or "
                    "model.zero_grad(). No such change can reach all the gradients"
                )

    def _apply(self, indices: Sequence[int]) -> None:
        params = self.executor.params
        grads: dict[int, Any] = {index: params[index].grad for index in indices}
        with Uninterrupted():
            self.executor.update(self._progress, grads, measure=self._measure)
            for index in indices:
                params[index].grad = None
                self._waiting.pop(index, None)

    def _name(self, index: int) -> str:
        return self.executor.plan.entries[index].name


def _extremes(x: Tensor) -> Tensor:
    return torch.stack([x.amin(), x.amax()]).nan_to_num()
