"""The masks with which a recipe begins to prune in mid-run, when the snapshot has none."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from talweg.ops import host
from talweg.pruning import masks
from talweg.pruning.settings import Prune
from talweg.snapshot.records import Record


class Pruning(NamedTuple):
    """An optimiser's settings, and a function from a parameter's index to all its weights."""

    prune: Prune
    weights: Callable[[int], np.ndarray]


class NewMasks:
    """Makes up for the last choice before `step`, since after a ramp there would be no other."""

    def __init__(self, pruning: Pruning, targets: Sequence[Record], step: int) -> None:
        self._prune, self._weights = pruning
        self._layouts = {i: x.layout for i, x in enumerate(targets) if "mask" in x.keys}
        self._last = masks.last_due(self._prune, step)

    def of(self, index: int) -> np.ndarray:
        chosen = self._of_all if self._prune.scope == "global" else self._choose([index])
        return np.asarray(chosen[index], order="C")

    @functools.cached_property
    def _of_all(self) -> dict[int, np.ndarray]:
        return self._choose(list(self._layouts))

    def _choose(self, indices: list[int]) -> dict[int, np.ndarray]:
        weights, layouts = [*map(self._weights, indices)], [self._layouts[i] for i in indices]
        if self._last is None:
            chosen = masks.inherit(host, self._prune, weights, layouts)
        else:
            chosen = masks.choose(host, self._prune, self._last, weights, layouts)
        return dict(zip(indices, chosen, strict=True))
