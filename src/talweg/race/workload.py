"""What a race trains."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Batch: TypeAlias = Any
"""A tensor, or tuples, lists and dicts of tensors, with examples along the first axis."""


@dataclass(frozen=True)
class Workload:
    """A model, its data and its loss.

    Args:
        model: builds a fresh model. torch is seeded before each call.
        batches: gives the training batches for a seed.
        loss: the mean loss of a model on a batch, as `loss(model, batch)`.
        validation: held-out batches of equal size.
    """

    model: Callable[[], torch.nn.Module]
    batches: Callable[[int], Iterable[Batch]]
    loss: Callable[[torch.nn.Module, Batch], torch.Tensor]
    validation: Sequence[Batch]
    name: str = "custom"

    def validate(self, model: torch.nn.Module) -> float:
        """The mean loss over the held-out batches."""
        model.eval()
        with torch.no_grad():
            losses = [float(self.loss(model, batch)) for batch in self.validation]
        model.train()
        return sum(losses) / len(losses)
