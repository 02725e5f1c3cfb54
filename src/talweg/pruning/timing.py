"""When masks are chosen, and how many weights they keep."""

import functools

import numpy as np

from talweg.ops import Array, Ops, framework_of, host
from talweg.pruning.settings import Prune
from talweg.schedules import SparsityRamp
from talweg.schedules.base import evaluate


def due(xp: Ops, prune: Prune, step: Array) -> Array:
    """Whether the masks are chosen anew after the update that has `step` updates before it."""
    ramp = prune.sparsity
    if not isinstance(ramp, SparsityRamp):
        return step % prune.every == 0
    on_beat = (step - ramp.begin) % prune.every == 0
    return (on_beat & (step >= ramp.begin) & (step < ramp.end)) | (step == ramp.end)


def last_due(prune: Prune, step: int) -> int | None:
    """The last step before this one that is due, if any is."""
    ramp = prune.sparsity
    if isinstance(ramp, SparsityRamp) and step > ramp.end:
        return ramp.end
    beats = range(ramp.begin if isinstance(ramp, SparsityRamp) else 0, step, prune.every)
    return beats[-1] if beats else None


def kept(xp: Ops, prune: Prune, step: Array, size: int) -> Array:
    """round(size·(1 − sparsity)) at a step that is due, as Python gives it. Needs `wide_types`."""
    if framework_of(step) in ("numpy", "torch"):
        return round(size * (1 - float(evaluate(host, prune.sparsity, int(step)))))
    share = size * (1 - xp.astype(_traced_sparsity(xp, prune, step), "float64"))
    nearest = xp.floor(share + 0.5)
    return xp.astype(xp.where(nearest - share == 0.5, 2 * xp.floor(nearest / 2), nearest), "int64")


def _traced_sparsity(xp: Ops, prune: Prune, step: Array) -> Array:
    ramp = prune.sparsity
    if not isinstance(ramp, SparsityRamp):
        return evaluate(xp, ramp, step)
    # A compiler may change the last bit of the ramp's arithmetic, and so the side on which half a
    # weight falls. The ramp has few due steps, so their values are looked up.
    levels = _levels(ramp, prune.every)
    beat = xp.maximum(step - ramp.begin, 0) // prune.every
    index = xp.astype(xp.where(step >= ramp.end, len(levels) - 1, beat), "int32")
    # Not levels[index], for which TensorFlow would compile again at each new value.
    return xp.sum(xp.where(xp.arange(len(levels)) == index, xp.astype(levels, "float64"), 0.0))


@functools.lru_cache(maxsize=8)
def _levels(ramp: SparsityRamp, every: int) -> np.ndarray:
    return np.array([ramp(step) for step in (*range(ramp.begin, ramp.end, every), ramp.end)])
