"""The paths that a model's variables would have if it were the first in its process.

Keras names a layer or a variable after its class, and numbers those names across all models: the
same code gives "dense" and "dense_1" at first, and then "dense_2" and "dense_3". Other names stay.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import keras

from talweg.keras._layers import all_layers
from talweg.snapshot.records import Record


def renumbered(records: Sequence[Record], model: keras.Layer | None) -> list[Record]:
    """With both spellings of the first layer of a class: Keras' "dense", and Flax's "dense_0"."""
    numbers: dict[str, dict[str, int]] = defaultdict(dict)
    for member in [] if model is None else [*all_layers(model), *model.weights]:
        match = re.fullmatch(r"(.+?)(?:_(\d+))?", member.name)
        if match and _is_named_after_its_class(match[1], member):
            numbers[match[1]][member.name] = int(match[2] or 0)
    ranks = {
        name: (stem, rank)
        for stem, layers in numbers.items()
        for rank, name in enumerate(sorted(layers, key=layers.__getitem__))
    }
    with_zero = {name: f"{stem}_{rank}" for name, (stem, rank) in ranks.items()}
    without = {name: x.removesuffix("_0") for name, x in with_zero.items()}

    def paths(record: Record) -> tuple[str, ...]:
        parts = record.name.split("/")
        return tuple("/".join(table.get(x, x) for x in parts) for table in (without, with_zero))

    return [replace(record, renumbered=paths(record)) for record in records]


def _is_named_after_its_class(stem: str, member: object) -> bool:
    """`Bidirectional` puts a direction in front of the names of its two layers."""
    stem = re.sub(r"^(forward|backward)_", "", stem)
    return stem.replace("_", "") == type(member).__name__.replace("_", "").lower()
