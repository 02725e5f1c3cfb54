"""The masks with which a recipe begins to prune in mid-run, if the snapshot's do not serve."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from talweg.ops import host
from talweg.pruning import masks
from talweg.pruning.settings import Prune
from talweg.schedules import SparsityRamp
from talweg.snapshot.records import Record


class Pruning(NamedTuple):
    """An optimiser's settings, and a function from a parameter's index to all its weights."""

    prune: Prune
    weights: Callable[[int], np.ndarray]


def is_outdated(recipe: Mapping[str, Any] | None, prune: Prune, step: int) -> bool:
    """Whether a snapshot's `recipe` pruned otherwise than `prune`, whose last choice is past."""
    ramp = prune.sparsity
    if recipe is None or not isinstance(ramp, SparsityRamp) or step <= ramp.end:
        return False
    old, new = json.loads(json.dumps([recipe.get("prune") or {}, prune.to_dict()]))
    return any(old.get(key) != new.get(key) for key in ("sparsity", "scope", "block", "pattern"))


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
        """A tensor that is all zeros has merely been initialised so, and is not pruned."""
        weights = {i: self._weights(i) for i in indices}
        blank = {i: np.ones(x.shape, bool) for i, x in weights.items() if not x.any()}
        rest = [i for i in indices if i not in blank]
        tensors = [weights[i] for i in rest], [self._layouts[i] for i in rest]
        if self._last is None:
            chosen = masks.inherit(host, self._prune, *tensors)
        else:
            chosen = masks.choose(host, self._prune, self._last, *tensors)
        return blank | dict(zip(rest, chosen, strict=True))
