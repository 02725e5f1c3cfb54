"""A training step for each kind of optimiser, with the optimiser's part of it timed."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch

import talweg as tw
from talweg.race.settings import CLIP
from talweg.race.workload import Batch
from talweg.recipe import Recipe

Loss = Callable[[torch.nn.Module, Batch], torch.Tensor]


def now(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter()


class Stepper:
    """Trains a model by one batch per call. `optimizer_seconds` includes clipping."""

    def __init__(self, model: torch.nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.optimizer_seconds = 0.0
        self._device = next(model.parameters()).device
        self._rates = [(group, group.get("lr")) for o in optimizers for group in o.param_groups]

    def __call__(self, batch: Batch, weight: float) -> torch.Tensor:
        """Take a step, and return the loss before it. `weight` is this rank's in their average."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What the report says about the optimiser, as fields of a `Run`."""
        raise NotImplementedError

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model has the weights to validate."""
        return nullcontext()

    def scale_rates(self, factor: float) -> None:
        """Act as a torch scheduler, since a recipe's schedule cannot follow the clock."""
        for group, rate in self._rates:
            if rate is not None:
                group["lr"] = rate * factor

    def _start(self, *_: object) -> None:
        self._started = now(self._device)

    def _stop(self, *_: object) -> None:
        self.optimizer_seconds += now(self._device) - self._started


class TalwegStepper(Stepper):
    def __init__(self, model: torch.nn.Module, loss: Loss, recipe: Recipe) -> None:
        self._optimizer = tw.torch.Optimizer(model, recipe)
        super().__init__(model, [self._optimizer])
        self._optimizer.register_step_pre_hook(self._start)
        self._optimizer.register_step_post_hook(self._stop)
        self._step = tw.torch.train_step(loss, model, self._optimizer)

    def __call__(self, batch: Batch, weight: float) -> torch.Tensor:
        return self._step(batch)[0]  # which weighs the ranks by itself

    def averaged(self) -> AbstractContextManager[None]:
        return self._optimizer.averaged() if self._optimizer.recipe.averages else nullcontext()

    def facts(self) -> dict[str, Any]:
        explanation = self._optimizer.explain()
        sparsity = self._optimizer.stats().get("sparsity")
        return {
            "state_bytes": explanation.state_bytes,
            "paths": sorted({row.path for row in explanation.rows}),
            "sparsity": None if sparsity is None else float(sparsity),
        }


class TorchStepper(Stepper):
    def __init__(
        self, model: torch.nn.Module, loss: Loss, factory: Callable[..., torch.optim.Optimizer]
    ) -> None:
        self._model, self._loss = model, loss
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        super().__init__(model, _build(factory, model, self._parameters))
        closure = inspect.signature(self.optimizers[0].step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def __call__(self, batch: Batch, weight: float) -> torch.Tensor:
        loss = self._backward(batch, weight)
        self._start()
        torch.nn.utils.clip_grad_norm_(self._parameters, CLIP.norm)  # foreach wherever it exists
        closure: Any = [lambda: self._backward(batch, weight)] if self._needs_closure else []
        for optimizer in self.optimizers:
            optimizer.step(*closure)
        self._stop()
        return loss

    def facts(self) -> dict[str, Any]:
        return {"state_bytes": _bytes([optimizer.state for optimizer in self.optimizers])}

    def _backward(self, batch: Batch, weight: float) -> torch.Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss = self._loss(self._model, batch)
        (loss if weight == 1 else weight * loss).backward()
        return loss.detach()


def _build(
    factory: Callable[..., torch.optim.Optimizer],
    model: torch.nn.Module,
    parameters: list[torch.nn.Parameter],
) -> list[torch.optim.Optimizer]:
    """Build an entrant's optimisers: its own, and AdamW beside it if it takes only matrices.

    Such a class, like torch's Muon, gets the weights of all linear layers but the last, the head.
    """
    try:
        optimizer = factory(parameters)
    except ValueError:
        linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
        hidden = {id(weight) for weight in linear[:-1] if weight.requires_grad}
        if not hidden:
            raise
    else:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"it must return a torch.optim.Optimizer, got {optimizer!r:.80}")
        return [optimizer]
    first = factory([p for p in parameters if id(p) in hidden])
    rest = [p for p in parameters if id(p) not in hidden]
    return [first, torch.optim.AdamW(rest, first.defaults["lr"], weight_decay=0, fused=True)]


def _bytes(state: object) -> int:
    if isinstance(state, torch.Tensor):
        return state.numel() * state.element_size()
    if isinstance(state, Mapping):
        return _bytes(list(state.values()))
    return sum(map(_bytes, state)) if isinstance(state, list | tuple) else 0
