"""The interpreter that takes small blocks through a whole update, against NumPy in float64."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import error, problem, run, start
from hypothesis import given, settings
from hypothesis import strategies as st

import talweg as tw
from talweg.rules import Rate, Slot
from talweg.torch._kernels import blas, threads
from talweg.torch._kernels.small_blocks import SmallBlocks

pytestmark = pytest.mark.skipif(not blas.sgemm(), reason="torch's BLAS cannot be reached")

MUON = tw.Muon(0.1, 0.8, weight_decay=0.1, rounds=3, balance=True)


@dataclass(frozen=True)
class Medley(tw.Rule, abstract=True):
    """Has every instruction, transposed operands, and products that only look symmetric."""

    lr: Rate = 0.1
    weight_decay: Rate = 0.0

    def view(self, layout):
        return layout.matrices()

    def slots(self, shape):
        n, rows, columns = shape
        return {"flipped": Slot((n, columns, rows), 0.5), "side": Slot((n, rows, rows), 0.1)}

    def update(self, xp, grad, param, state, c):
        flipped = xp.maximum(xp.transpose(grad), -abs(state["flipped"]))
        one, other = (xp.matmul(x, xp.transpose(x)) / x.shape[-1] for x in (grad, param))
        side = xp.matmul(xp.matmul(grad, xp.transpose(grad)), xp.matmul(param, xp.transpose(param)))
        side = xp.quadratic(side / xp.norm(side), 0.5, -1.0, 2.0) + xp.matmul(one, other)
        step = xp.matmul(xp.transpose(side - state["side"]), xp.transpose(flipped))
        step = xp.minimum(step, xp.sum(abs(step), -1) * xp.sum(abs(grad), -2))
        return -c.lr * step / xp.norm(step), {"flipped": flipped, "side": xp.transpose(side)}


@pytest.fixture
def launches(monkeypatch):
    seen, compute = [], SmallBlocks.compute
    monkeypatch.setattr(SmallBlocks, "compute", lambda *x: seen.append(1) or compute(*x))
    return seen


def distance(recipe, shapes, path="torch-fused"):
    params, grads = problem(shapes, steps=3)
    expected = run("numpy", recipe, params, grads, "float64")
    return error(run(path, recipe, params, grads), expected, params)


@pytest.mark.parametrize("rule", [MUON, Medley()], ids=["muon", "medley"])
def test_it_is_as_near_to_numpy_as_torchs_own_operations_for_any_shape(rule, launches):
    sides = st.sampled_from([2, 3, 17, 64, 130, 200])

    @settings(max_examples=12, deadline=None, derandomize=True, database=None)
    @given(sides, sides, st.integers(1, 3))
    def check(rows, columns, count):
        launches.clear()
        shapes = {f"w{i}": (rows, columns) for i in range(count)}
        assert distance(rule, shapes) < max(2 * distance(rule, shapes, "torch-eager"), 1e-5)
        assert len(launches) == 3

    check()


def test_it_reads_split_matrices_kernels_and_the_numbers_of_each_tensor(launches):
    overrides = {"qkv": {"split": 3}, "b": {"momentum": 0.5, "lr_scale": 0.3}}
    shapes = {"qkv": (24, 8), "a": (8, 8), "b": (8, 8), "conv": (5, 2, 3, 3)}
    assert distance(tw.Recipe(MUON, clip=tw.Clip(), overrides=overrides), shapes) < 1e-5
    assert launches


@pytest.mark.parametrize("openmp", [True, False])
def test_each_thread_has_scratch_memory_of_its_own(openmp, launches, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert distance(MUON, {f"w{i}": (96, 128) for i in range(9)} | {"u": (40, 30)}) < 1e-5
    finally:
        torch.set_num_threads(before)
    assert launches


def test_large_blocks_other_types_and_a_missing_blas_take_torchs_products(launches, monkeypatch):
    params, grads = problem({"w": (9, 5)}, steps=2)
    with start("torch-fused", MUON, params, "float64") as training:
        list(map(training.step, grads))
    assert distance(MUON, {"w": (300, 300)}) < 1e-5
    monkeypatch.setattr(blas, "sgemm", lambda: None)
    result = run("torch-fused", MUON, params, grads)
    np.testing.assert_allclose(result["w"], training.params()["w"], atol=1e-5)
    assert not launches
