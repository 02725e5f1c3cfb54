"""The default workload: a byte-level transformer on text."""

import functools
from pathlib import Path

from talweg.race.corpus import language_modelling
from talweg.race.transformer import Transformer
from talweg.race.workload import Workload


def text(
    data: str | Path | None = None,
    *,
    width: int = 128,
    layers: int = 2,
    heads: int = 4,
    context: int = 64,
    batch_size: int = 32,
    validation_batches: int = 12,
) -> Workload:
    """Predict the next byte of a file, of a folder's files, or of Python's standard library."""
    return language_modelling(
        "text",
        functools.partial(Transformer, width, layers, heads, context),
        data,
        context=context,
        batch_size=batch_size,
        validation_batches=validation_batches,
    )
