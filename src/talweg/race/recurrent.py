"""An LSTM model of text."""

import functools
from pathlib import Path

import torch
from torch import nn

from talweg.race.corpus import language_modelling
from talweg.race.workload import Workload


class Recurrent(nn.Module):
    """Maps bytes [batch, time] to the logits of the next byte [batch, time, 256]."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width // 2)
        self.lstm = nn.LSTM(width // 2, width, layers, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def recurrent(
    data: str | Path | None = None,
    *,
    width: int = 128,
    layers: int = 1,
    context: int = 48,
    batch_size: int = 32,
    validation_batches: int = 16,
) -> Workload:
    """Predict the next byte of a file, of a folder's files, or of Python's standard library."""
    return language_modelling(
        "recurrent",
        functools.partial(Recurrent, width, layers),
        data,
        context=context,
        batch_size=batch_size,
        validation_batches=validation_batches,
    )
