"""Chooses which weights stay. Internal: every driver and every pruner calls this."""

from collections.abc import Sequence
from functools import partial

from talweg.layout import Layout
from talweg.ops import Array, Ops, host, work_dtype
from talweg.pruning import blocks, patterns
from talweg.pruning.selection import largest, magnitude_keys
from talweg.pruning.settings import Prune
from talweg.pruning.timing import due, kept, last_due
from talweg.schedules.base import evaluate

__all__ = ["check", "choose", "due", "inherit", "inherits", "last_due"]

_SLAB = 1 << 20  # about how many weights of one tensor the host works on at a time


def check(prune: Prune, name: str, layout: Layout) -> None:
    """Raise ValueError if the parameter cannot be pruned as asked."""
    if prune.pattern and patterns.channels(layout) % prune.pattern[1]:
        n, m = prune.pattern
        raise ValueError(
            f"Prune: pattern {n}:{m} needs a multiple of {m} inputs, but {name!r} of shape "
            f"{layout.shape} has {patterns.channels(layout)}; name it in exclude to leave it dense"
        )


def choose(
    xp: Ops, prune: Prune, step: Array, weights: Sequence[Array], layouts: Sequence[Layout]
) -> list[Array]:
    """The masks (True = keep) for a step that is `due`, each in its weight's shape."""
    masks = {
        i: xp.full(layout.shape, True, "bool", weights[i])
        for i, layout in enumerate(layouts)
        if not layout.size
    }
    filled = [i for i in range(len(weights)) if i not in masks]
    with xp.wide_types():
        for group in [filled] if filled and prune.scope == "global" else [[i] for i in filled]:
            cut = {i: _slabs(xp, prune, weights[i], layouts[i]) for i in group}
            slabs = [slab for i in group for slab in cut[i]]
            ranked = iter(_rank(xp, prune, step, *zip(*slabs, strict=True)))
            for i in group:
                parts = [next(ranked) for _ in cut[i]]
                masks[i] = xp.concat(parts, layouts[i].order[0]) if parts[1:] else parts[0]
    return [masks[i] for i in range(len(weights))]


def inherits(prune: Prune) -> bool:
    """Whether any sparsity is asked for at step 0, and so whether `inherit` can prune anything."""
    return bool(evaluate(host, prune.sparsity, 0))


def inherit(
    xp: Ops, prune: Prune, weights: Sequence[Array], layouts: Sequence[Layout]
) -> list[Array]:
    """The masks with which a run starts, so that a model that comes in sparse keeps its zeros.

    They prune only weights that are zero already, up to the sparsity of step 0. A tensor that is
    all zeros has merely been initialised so, and stays free to learn.
    """

    def unless_blank(x: Array) -> Array:
        return xp.cond(xp.all(x == 0), lambda: x + 1, lambda: x)

    weights = list(map(unless_blank, weights))
    chosen = choose(xp, prune, 0, weights, layouts)
    return [mask | (x != 0) for mask, x in zip(chosen, weights, strict=True)]


def _slabs(xp: Ops, prune: Prune, weight: Array, layout: Layout) -> list[tuple[Array, Layout]]:
    """A large weight as views that follow one another in canonical order, to bound temporaries."""
    if layout.size <= _SLAB or not xp.in_host_memory(weight):
        return [(weight, layout)]
    axis, unit = layout.order[0], prune.block[0] if prune.block else 1
    length = layout.shape[axis]
    rows = unit * max(_SLAB * length // (layout.size * unit), 1)
    before = (slice(None),) * axis
    views = (weight[(*before, slice(start, start + rows))] for start in range(0, length, rows))
    return [(view, Layout(tuple(view.shape), layout.axes)) for view in views]


def _rank(
    xp: Ops, prune: Prune, step: Array, weights: Sequence[Array], layouts: Sequence[Layout]
) -> list[Array]:
    """The masks of weights that compete with one another."""
    dtype = work_dtype(*map(xp.dtype, weights))
    units = layouts
    if prune.block:
        units = [blocks.grid(layout, prune.block) for layout in layouts]
        score = partial(blocks.keys, xp, block=prune.block)
    elif prune.pattern:
        score = partial(patterns.keys, xp, pattern=prune.pattern)
    else:
        score = partial(_weight_keys, xp)
    keys = [partial(score, *pair, dtype) for pair in zip(weights, layouts, strict=True)]

    size = sum(unit.size for unit in units)
    k = kept(xp, prune, step, size)
    if prune.pattern:
        floor = size // prune.pattern[1] * prune.pattern[0]
        k = max(k, floor) if isinstance(k, int) else xp.maximum(k, floor)
    masks = largest(xp, keys, [unit.matrices() for unit in units], k, dtype, weights[0])
    if prune.block:
        return [blocks.expand(xp, *pair, prune.block) for pair in zip(masks, layouts, strict=True)]
    return masks


def _weight_keys(xp: Ops, weight: Array, layout: Layout, dtype: str) -> Array:
    return magnitude_keys(xp, weight, dtype)
