"""The paths that a model's variables would have if it were the first in its process.

Keras names a layer or a variable after its class, and numbers those names across all models: the
same code gives "dense" and "dense_1" at first, and then "dense_2" and "dense_3". Other names stay.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import keras

from talweg.keras._layers import all_layers
from talweg.snapshot.records import Record

Path: TypeAlias = tuple[str, ...]


def renumbered(records: Sequence[Record], model: keras.Layer | None) -> list[Record]:
    """With both spellings of the first layer of a class: Keras' "dense", and Flax's "dense_0"."""
    ranks = {} if model is None else _ranks(model)

    def paths(record: Record) -> tuple[str, ...]:
        without, with_zero = [], []
        for path in _leading_paths(record.name):
            counted = ranks.get(path)
            without.append(counted.removesuffix("_0") if counted else path[-1])
            with_zero.append(counted or path[-1])
        return "/".join(without), "/".join(with_zero)

    return [replace(record, renumbered=paths(record)) for record in records]


def _ranks(model: keras.Layer) -> dict[Path, str]:
    """The name of each layer or variable that Keras named, counted among its siblings from 0."""
    numbered = {}
    for member in [*all_layers(model), *model.weights]:
        match = re.fullmatch(r"(.+?)(?:_(\d+))?", member.name)
        if match and _is_named_after_its_class(match[1], member):
            numbered[member.name] = match[1], int(match[2] or 0)
    siblings: dict[tuple[Path, str], dict[int, Path]] = defaultdict(dict)
    for path in (path for weight in model.weights for path in _leading_paths(weight.path)):
        if path[-1] in numbered:
            stem, number = numbered[path[-1]]
            siblings[path[:-1], stem][number] = path
    return {
        paths[number]: f"{stem}_{rank}"
        for (_, stem), paths in siblings.items()
        for rank, number in enumerate(sorted(paths))
    }


def _leading_paths(name: str) -> list[Path]:
    """For "a/b" they are ("a",) and ("a", "b")."""
    parts = tuple(name.split("/"))
    return [parts[: length + 1] for length in range(len(parts))]


def _is_named_after_its_class(stem: str, member: object) -> bool:
    """`Bidirectional` puts a direction in front of the names of its two layers."""
    stem = re.sub(r"^(forward|backward)_", "", stem)
    return stem.replace("_", "") == type(member).__name__.replace("_", "").lower()
