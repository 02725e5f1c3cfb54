"""Which weights stay, against a stable sort, in every framework's layout."""

import functools
import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from harness import from_channels_last, to_channels_last
from hypothesis import given, settings
from hypothesis import strategies as st

from talweg import Prune
from talweg.layout import Layout
from talweg.ops import host, namespace
from talweg.pruning import masks
from talweg.schedules import SparsityRamp, Warmup

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def top(scores, sparsity):
    """The masks of the highest scores in several arrays, with ties to the earlier."""
    flat = np.concatenate([x.ravel() for x in scores])
    keep = np.zeros(flat.size, bool)
    keep[np.argsort(-flat, stable=True)[: round(flat.size * (1 - sparsity))]] = True
    parts = np.split(keep, np.cumsum([x.size for x in scores])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, scores, strict=True)]


def block_means(w, block):
    w = abs(w.astype("float64")).reshape(len(w), -1)
    rows, columns = (range(0, n, size) for n, size in zip(w.shape, block, strict=True))
    return np.array([[w[i : i + block[0], j : j + block[1]].mean() for j in columns] for i in rows])


def expected(prune, step, weights):
    """Weights and masks are in torch's layout."""
    sparsity = prune.sparsity(step) if callable(prune.sparsity) else prune.sparsity
    scores = [block_means(w, prune.block) if prune.block else abs(w) for w in weights]
    if prune.pattern:
        n, m = prune.pattern
        for score in scores:
            groups = score.reshape(len(score), -1, m, math.prod(score.shape[2:]))
            np.put_along_axis(groups, np.argsort(-groups, 2, stable=True)[:, :, :n], np.inf, 2)
    groups = [scores] if prune.scope == "global" else [[score] for score in scores]
    kept = [mask for group in groups for mask in top(group, sparsity)]
    if not prune.block:
        return kept
    tiles = (np.kron(mask, np.ones(prune.block, bool)) for mask in kept)
    return [x[: len(w), : w[0].size].reshape(w.shape) for x, w in zip(tiles, weights, strict=True)]


def choose(prune, channels_last, step, weights):
    axes = ("k" * (len(w.shape) - 2) for w in weights)
    axes = [spatial + "io" if channels_last else "oi" + spatial for spatial in axes]
    layouts = [Layout(tuple(w.shape), letters) for w, letters in zip(weights, axes, strict=True)]
    return masks.choose(namespace(weights[0]), prune, step, weights, layouts)


def flipped(function, convert, step, weights):
    chosen = function(convert(step), [convert(to_channels_last("", w)) for w in weights])
    return [from_channels_last("", mask) == 1 for mask in chosen]


def in_numpy(prune):
    return functools.partial(flipped, functools.partial(choose, prune, True), np.asarray)


def in_torch(prune):
    return lambda step, weights: choose(prune, False, step, list(map(torch.tensor, weights)))


def in_jax(prune):
    return functools.partial(flipped, jax.jit(functools.partial(choose, prune, True)), np.asarray)


def in_tensorflow(prune):
    function = functools.partial(choose, prune, True)
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return functools.partial(flipped, compiled, tf.constant)


def check(chooser, prune, step, weights):
    for got, mask in zip(chooser(step, weights), expected(prune, step, weights), strict=True):
        np.testing.assert_array_equal(got, mask, err_msg=f"{prune} at step {step}")


KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "tied": lambda rng, shape: rng.integers(-2, 3, shape),
    "zero": lambda rng, shape: np.zeros(shape),
    "close": lambda rng, shape: 1 + rng.integers(0, 9, shape) * 2.0**-23,
    "subnormal": lambda rng, shape: rng.integers(-9, 9, shape) * 2.0**-140,
}


@pytest.mark.parametrize("framework", [in_numpy, in_torch])
@seeded
@given(
    st.lists(st.lists(st.integers(1, 6), min_size=2, max_size=4), min_size=1, max_size=3),
    st.sampled_from([0, 0.25, 0.5, 0.875, 1]) | st.floats(0, 1),
    st.sampled_from(["tensor", "global"]),
    st.sampled_from(list(KINDS)),
    st.sampled_from(["float16", "float32", "float64"]),
)
def test_exactly_the_largest_stay(framework, shapes, sparsity, scope, kind, dtype):
    rng, prune = np.random.default_rng(0), Prune(sparsity, scope=scope)
    check(framework(prune), prune, 0, [KINDS[kind](rng, shape).astype(dtype) for shape in shapes])


RAMP = SparsityRamp(final=1, end=8, power=1)
VARIANTS = {
    "tensor": (Prune(RAMP, every=1), KINDS),
    "global": (Prune(RAMP, every=1, scope="global"), KINDS),
    "blocks": (Prune(RAMP, every=1, scope="global", block=(2, 16)), ["normal", "zero"]),
    "2:4": (Prune(Warmup(8) * 0.5, pattern=(2, 4)), KINDS),
}


@pytest.mark.parametrize("framework", [in_numpy, in_torch, in_jax, in_tensorflow])
@pytest.mark.parametrize(("prune", "kinds"), VARIANTS.values(), ids=VARIANTS)
def test_every_framework_picks_the_same_masks(framework, prune, kinds):
    rng, chooser = np.random.default_rng(0), framework(prune)
    for kind, step in itertools.product(kinds, range(9)):
        weights = [KINDS[kind](rng, shape).astype("float32") for shape in [(5, 20), (3, 4, 3, 2)]]
        check(chooser, prune, step, weights)


@pytest.mark.parametrize("framework", [in_numpy, in_torch])
@pytest.mark.parametrize(("prune", "kinds"), VARIANTS.values(), ids=VARIANTS)
def test_cutting_large_weights_into_slabs_changes_no_mask(monkeypatch, framework, prune, kinds):
    monkeypatch.setattr(masks, "_SLAB", 30)
    test_every_framework_picks_the_same_masks(framework, prune, kinds)


def test_global_ranking_holds_no_copy_of_the_model():
    weights = [np.random.default_rng(0).random((4096, 2048), "float32")] * 2
    tracemalloc.start()
    try:
        chosen = choose(Prune(0.75, scope="global"), False, 0, weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(map(np.count_nonzero, chosen)) == weights[0].size // 2
    assert peak < 0.6 * sum(w.nbytes for w in weights)  # the masks themselves are a quarter


def test_a_pattern_keeps_n_of_every_m_input_channels():
    w = np.random.default_rng(0).normal(size=(3, 8, 2, 2))
    (mask,) = in_numpy(Prune(pattern=(1, 4)))(0, [w])
    assert (mask.reshape(3, 2, 4, 2, 2).sum(2) == 1).all()


def test_pruning_does_not_hide_a_nan():
    w = np.array([[1, np.nan, 3, -np.inf]], "float32")
    assert choose(Prune(0.5), False, 0, [w])[0].tolist() == [[False, True, False, True]]


@pytest.mark.parametrize(
    ("prune", "steps"),
    [
        (Prune(SparsityRamp(final=0.5, begin=3, end=14), every=4), [3, 7, 11, 14]),
        (Prune(SparsityRamp(final=0.5, begin=5, end=5)), [5]),
        (Prune(0.5, every=8), [0, 8, 16]),
    ],
)
def test_when_masks_are_chosen(prune, steps):
    assert [step for step in range(20) if masks.due(host, prune, step)] == steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sparsity": 1.5}, r"sparsity must be in \[0, 1\], got 1.5"),
        ({"sparsity": -0.1}, r"sparsity must be in \[0, 1\]"),
        ({"sparsity": Warmup(5) * 2}, r"sparsity must stay in \[0, 1\]"),
        ({}, "needs the argument 'sparsity', or a 'pattern'"),
        ({"sparsity": 0.5, "every": 0}, "every must be finite and at least 1"),
        ({"sparsity": 0.5, "scope": "globl"}, "did you mean 'global'"),
        ({"sparsity": 0.5, "block": (0, 4)}, r"block\[0\] must be"),
        ({"sparsity": 0.5, "include": []}, "include is empty"),
        ({"pattern": (5, 4)}, "pattern 5:4 is impossible"),
        ({"pattern": (2, 4), "sparsity": 0.8}, "gives a sparsity of 0.5"),
        ({"pattern": (2, 4), "block": (2, 2)}, "does not go together with block"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Prune(**arguments)


@pytest.mark.parametrize("sparsity", [0.5, SparsityRamp(final=0.5, begin=2, end=9)])
def test_the_last_step_that_was_due(sparsity):
    prune = Prune(sparsity, every=3)
    for step in range(14):
        before = [x for x in range(step) if masks.due(host, prune, x)]
        assert masks.last_due(prune, step) == max(before, default=None)
