"""What a race trains."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from talweg._warnings import warn
from talweg.engine.rendering import format_bytes
from talweg.rules import AdamW

DATA_LIMIT = 128 * 2**20
"""The bytes of a user's data that a built-in workload holds. Of more, it takes a sample."""

VALIDATION_SEED = 2**32 - 1
"""Draws a generated workload's held-out batches. torch reads only the low 32 bits of a seed."""

Batch: TypeAlias = Any
"""A tensor, or tuples, lists and dicts of tensors, with examples along the first axis."""


_OWN_FILES = ("race-study.log*", "race-winner*.yaml")
_OTHER_FRAMEWORKS = {"keras", "tensorflow", "flax", "equinox"}


class NotTorch(ValueError):
    def __init__(self, model: object) -> None:
        kind = f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}"
        kind = kind.removeprefix("builtins.")
        super().__init__(f"the race trains torch.nn.Module models only, and this one is a {kind}")


@dataclass(frozen=True)
class Workload:
    """What a race trains: a torch model, its data and its loss.

    Args:
        model: A function that builds a fresh model. torch is seeded before each call.
        batches: The training batches, as a list, a `DataLoader` or a function of a seed. They start
            again when they run out.
        loss: A function `loss(model, batch)` that gives the mean loss on a batch.
        validation: The held-out batches, which count equally.
        name: What tables and plots call the workload.
        metrics: A function of a model and its validation loss that gives further figures to report.
        samples: A function that draws RGB images from a trained model, as an array of uint8 with
            the shape [count, height, width, 3].
        files: The files that the data came from, which no output may overwrite.
        baseline: AdamW as tuned for this workload. Tuning starts from it.

    Examples:
        >>> data = [(x, x.sum(1, keepdim=True)) for x in torch.randn(20, 32, 8)]
        >>> task = tw.race.Workload(
        ...     model=lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1)),
        ...     batches=data[2:],
        ...     loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        ...     validation=data[:2],
        ... )
    """

    model: Callable[[], torch.nn.Module]
    batches: Iterable[Batch] | Callable[[int], Iterable[Batch]]
    loss: Callable[[torch.nn.Module, Batch], torch.Tensor]
    validation: Iterable[Batch]
    _: KW_ONLY
    name: str = "custom"
    metrics: Callable[[torch.nn.Module, float], Mapping[str, float]] | None = None
    samples: Callable[[torch.nn.Module], np.ndarray] | None = None
    files: tuple[Path, ...] = ()
    baseline: AdamW | None = None

    def __post_init__(self) -> None:
        if _libraries(self.model) & _OTHER_FRAMEWORKS and not _is_module(self.model):
            raise NotTorch(self.model)
        if not isinstance(self.baseline, AdamW | None):
            raise ValueError(f"Workload: baseline must be a talweg.AdamW, got {self.baseline!r}")
        if _is_module(self.model) or not callable(self.model):
            raise ValueError("Workload: model must be a function that builds a fresh model")
        if isinstance(self.batches, Iterator):
            raise ValueError("Workload: batches can be read only once; pass a function of a seed")
        object.__setattr__(self, "validation", list(self.validation))
        if not self.validation:
            raise ValueError("Workload: validation holds no batches")

    def check_fresh(self) -> None:
        """Refuse a `model` that reuses weights, since each entrant would go on from the last."""
        first, second = self.model(), self.model()
        if not _is_module(first):
            raise NotTorch(first)
        trained = {p.data_ptr() for p in first.parameters() if p.requires_grad and p.numel()}
        if any(p.data_ptr() in trained for p in second.parameters()):
            raise ValueError("Workload: model must build a fresh model, with weights of its own")

    def stream(self, seed: int) -> Iterator[Batch]:
        """Training batches without end. A function gets a new seed for each pass."""
        for pass_seed in itertools.count(seed, 1_000_003):
            source = self.batches(pass_seed) if callable(self.batches) else self.batches
            batches = iter(source)
            if (first := next(batches, None)) is None:
                raise ValueError("Workload: batches holds no batches")
            yield first
            yield from batches

    def validate(self, model: torch.nn.Module) -> float:
        """The mean loss over the held-out batches."""
        device = next(model.parameters()).device
        batches = (map_tensors(lambda x: x.to(device), batch) for batch in self.validation)
        losses = [float(self.loss(model, batch)) for batch in batches]
        return sum(losses) / len(losses)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> Batch:
    """`batch` with `function` applied to each of its tensors."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, x) for key, x in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(map_tensors(function, x) for x in batch)
    return batch


def files_in(path: Path) -> list[Path]:
    """The file itself, or a folder's files in order, but for hidden ones and the race's own."""
    if not path.is_dir():
        return [path]
    found = (file for file in sorted(path.rglob("*")) if file.is_file())
    found = (file for file in found if not any(map(file.match, _OWN_FILES)))
    return [f for f in found if not any(part[0] == "." for part in f.relative_to(path).parts)]


def warn_of_sampling(source: object, size: int, kept: int) -> None:
    sizes = format_bytes(size), format_bytes(kept)
    warn("{} holds {}, so the race samples {} from all over it".format(source, *sizes))


def _is_module(model: object) -> bool:
    return isinstance(model, torch.nn.Module)


def _libraries(model: object) -> set[str]:
    """Those that its class and its base classes come from."""
    return {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
