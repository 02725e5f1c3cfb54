"""The fused CPU step: equal to the eager one, inside its tensors, and at home on any machine."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace

import pytest
import torch
from harness import RULES
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_helpers import (
    assert_identical,
    every_rule,
    every_separate_rule,
    leaves,
    set_grads,
    snapshot,
)

import talweg as tw
from talweg.rules import Slot
from talweg.torch._kernels import native, threads

Optimizer = tw.torch.Optimizer
GUARD, MARGIN = 12345.0, 64


class Arena:
    """Hands out tensors with guard values around them, and in the gaps between their elements."""

    def __init__(self):
        self.pairs = []

    def place(self, values, order, gap):
        stored = values.permute(order)
        memory = torch.full((2 * MARGIN + gap * values.numel(),), GUARD, dtype=values.dtype)
        inverse = [order.index(axis) for axis in range(len(order))]
        x = memory[MARGIN:-MARGIN:gap].view(stored.shape).permute(inverse).copy_(values)
        self.pairs.append((memory, gap))
        return x

    def assert_intact(self):
        for memory, gap in self.pairs:
            outside = torch.ones_like(memory, dtype=torch.bool)
            outside[MARGIN:-MARGIN:gap] = False
            assert (memory[outside] == torch.tensor(GUARD, dtype=memory.dtype)).all()


@st.composite
def tensors(draw):
    """A shape, and how the parameter and its gradient each lie in memory."""
    sizes = st.sampled_from([0, 1, 2, 3, 6, 6, 13, 40])
    shape = draw(st.lists(sizes, max_size=3) | st.just([3, 2, 2, 3]))
    layout = st.tuples(st.permutations(range(len(shape))), st.sampled_from([1, 1, 1, 2]))
    return shape, draw(layout), draw(layout)


@every_rule
@pytest.mark.filterwarnings("ignore:no parameter is a hidden")
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    specs=st.lists(tensors(), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float64, torch.float64, torch.float32, torch.bfloat16]),
    present=st.lists(st.integers(0, 15).map(lambda x: x | x >> 1), min_size=4, max_size=4),
    lr=st.floats(0, 0.1),
    weight_decay=st.sampled_from([0.0, 0.3]),
)
@pytest.mark.sampled
def test_fused_equals_eager_and_stays_inside(rule, specs, dtype, present, lr, weight_decay):
    recipe = tw.Recipe(
        rule.with_checked_settings(lr=lr, weight_decay=weight_decay), clip=tw.Clip(3.0)
    )
    plain, arena = leaves(*(shape for shape, *_ in specs), dtype=dtype), Arena()
    placed = [arena.place(x.detach(), *spec[1]) for x, spec in zip(plain, specs, strict=True)]
    placed = [x.requires_grad_() for x in placed]
    strides = [x.stride() for x in placed]
    fused, eager = Optimizer(placed, recipe), Optimizer(plain, recipe, fused=False)
    for step, bits in enumerate(present):
        set_grads(plain, step)
        for index, (x, y, spec) in enumerate(zip(plain, placed, specs, strict=True)):
            x.grad = x.grad if bits >> index & 1 else None
            y.grad = None if x.grad is None else arena.place(x.grad, *spec[2])
        fused.step(), eager.step()
        assert_identical([x.grad for x in placed], [x.grad for x in plain])
    arena.assert_intact()
    assert [x.stride() for x in placed] == strides
    if dtype != torch.bfloat16:
        tolerance = 1e-10 if dtype == torch.float64 else 2e-5
        torch.testing.assert_close(placed, plain, rtol=tolerance, atol=tolerance)
        return
    # Both round the same float32 sum, so only the rare weight near a tie goes the other way.
    ours, theirs = (torch.cat([x.detach().flatten() for x in each]) for each in (placed, plain))
    assert (ours != theirs).sum() <= 1 + len(ours) // 200
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-3)


@every_rule
@pytest.mark.parametrize("openmp", [True, False])
def test_many_tiles_give_the_same_bits_on_any_threads(rule, openmp, monkeypatch):
    def run(count, fused=True):
        torch.set_num_threads(count)
        params = leaves((300, 300), (40_000,), dtype=torch.float64)
        recipe = tw.Recipe(
            rule.with_checked_settings(block_size=200) if rule.name == "shampoo" else rule
        )
        optimizer = Optimizer(params, replace(recipe, clip=tw.Clip()), fused=fused)
        for step in range(2):
            set_grads(params, step)
            optimizer.step()
        return params

    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    try:
        one, three, eager = run(1), run(3), run(1, fused=False)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(three, eager, rtol=0, atol=1e-9)
    if not hasattr(rule, "companion"):  # the library's products depend on its threads
        assert_identical(one, three)


def move(x):
    x.data = x.data.clone()


def transpose(x):
    x.data = x.data.t().contiguous().t()


def to_float32_and_back(x):
    x.data = x.data.float() if x.dtype == torch.float64 else x.data.double()


@every_rule
@pytest.mark.parametrize("change", [move, transpose, to_float32_and_back])
def test_parameters_may_move_between_steps(rule, change):
    moved, still = (leaves((6, 6), (6, 6), dtype=torch.float64) for _ in range(2))
    optimizers, left_behind = (Optimizer(moved, rule), Optimizer(still, rule)), []
    for step in range(4):
        left_behind.append((moved[0].data, moved[0].data.clone()))
        moved[0].grad = None
        change(moved[0])
        for params, optimizer in zip((moved, still), optimizers, strict=True):
            set_grads(params, step)
            optimizer.step()
    torch.testing.assert_close(moved, still, rtol=0, atol=1e-5)
    for now, then in left_behind:
        assert now.data_ptr() == moved[0].data_ptr() or torch.equal(now, then)


@every_separate_rule
def test_state_may_be_replaced_or_reset_from_outside(rule):
    edited, plain = leaves((6, 6), (4,)), leaves((6, 6), (4,))
    optimizers = [Optimizer(edited, rule), Optimizer(plain, rule)]
    for step in range(6):
        for state in optimizers[0].state.values():
            for key, x in state.items():
                state[key] = x.clone() if step % 2 else x
                x.data = x.data.clone()
        if step == 4:
            optimizers[0].state.clear()
            optimizers[1] = Optimizer(plain, rule)
        for params, optimizer in zip((edited, plain), optimizers, strict=True):
            set_grads(params, step)
            optimizer.step()
    assert_identical(*map(snapshot, optimizers))


@every_rule
def test_parameters_that_come_to_share_memory_get_both_updates(rule):
    rule = rule.with_checked_settings(weight_decay=0.0)
    a, b = shared = leaves((6, 6), (6, 6))
    apart = [a.detach().clone().requires_grad_() for _ in shared]
    start, optimizers = a.detach().clone(), (Optimizer(shared, rule), Optimizer(apart, rule))
    optimizers[0].explain()
    b.data = a.data
    for params, optimizer in zip((shared, apart), optimizers, strict=True):
        set_grads(params, 0)
        optimizer.step()
    torch.testing.assert_close(a, apart[0] + apart[1] - start)
    assert all("shares memory" in row.path for row in optimizers[0].explain())


@every_rule
@pytest.mark.parametrize("victim", ["resized", "param", "grad", "state"])
def test_tensors_that_shrank_are_refused_before_a_kernel_sees_them(rule, victim):
    other, param = params = leaves((6, 6), (6, 6))
    optimizer = Optimizer(params, rule)
    set_grads(params, 0)
    optimizer.step()
    before = other.detach().clone()
    if victim == "resized":
        param.data = torch.zeros(2, 2)
    else:
        slot = list(optimizer.state[param].values())[-1]
        {"param": param, "grad": param.grad, "state": slot}[victim].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"param1 had shape|memory of param\d.* has been freed"):
        optimizer.step()
    assert_identical(other.detach(), before)


def test_twenty_shapes_and_five_optimisers_share_their_kernels():
    def compiled_by(shapes):
        before, params = native.load.cache_info().misses, leaves(*shapes)
        set_grads(params, 0)
        for rule in RULES.values():
            Optimizer(params, rule.with_checked_settings(lr=len(shapes) / 100)).step()
        return native.load.cache_info().misses - before

    compiled_by([(5, 6), (6, 6), (5, 2), (3,)])
    assert compiled_by([(6 * i, 6 * j) for i in range(1, 6) for j in range(1, 5)]) == 0


@dataclass(frozen=True)
class Kitchen(tw.Rule, abstract=True):
    """Uses each operation that a kernel has, numbers of its own, and the default `scalars`."""

    lr: float = 0.1
    weight_decay: float = 0.0
    bounds: tuple[float, float] = (-0.5, 0.5)
    signed: bool = True

    def slots(self, shape):
        return {"last": Slot(shape, 1.0), "older": Slot(shape)}

    def update(self, xp, grad, param, state, c):
        x = xp.minimum(xp.maximum(grad, c.bounds[0]), self.bounds[1]) + abs(param) ** 0.3
        x = xp.where((grad > 0) & ~(param <= 0) | (grad == param), xp.exp(-x), xp.log(1 + x**2))
        x = x * xp.sign(state["older"]) if c.signed else x
        return -c.lr * x, {"last": grad, "older": state["last"]}


def test_a_rule_from_outside_is_fused_too():
    runs = [leaves((50,), dtype=torch.float64) for _ in range(2)]
    for params, fused in zip(runs, (True, False), strict=True):
        optimizer = Optimizer(params, Kitchen(), fused=fused)
        assert optimizer.explain().rows[0].path.startswith("fused" if fused else "eager")
        for step in range(5):
            optimizer.param_groups[0].update(bounds=(-0.5, step / 4), signed=step != 3)
            set_grads(params, step)
            optimizer.step()
    torch.testing.assert_close(*runs, rtol=1e-12, atol=0)


def test_denormal_moments_are_flushed_and_the_processors_mode_is_put_back():
    params = leaves((8,))
    optimizer = Optimizer(params, tw.Adam())
    set_grads(params, 0, scale=1e-20)
    optimizer.step()
    assert not optimizer.state[params[0]]["v"].any() or "x86" not in os.uname().machine
    assert float(torch.tensor(1e-20) * 1e-20) > 0


SCRIPT = """
    import sys, torch, talweg as tw
    {before}
    x = torch.ones(100_000, requires_grad=True)
    optimizer = tw.torch.Optimizer([x], tw.SGD(0.25))
    def step(_=None):
        x.grad = torch.ones_like(x)
        optimizer.step()
        return x.unique().tolist()
    {after}
    print(step(), optimizer.explain().rows[0].path, sys.modules.get("numba") is not None)
"""


def launch(cache, before="", after=""):
    script = textwrap.dedent(SCRIPT).format(before=before, after=after)
    environment = os.environ | {"TALWEG_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def said(process):
    try:
        return process.communicate(timeout=200)[0].strip()
    finally:
        process.kill()


def test_two_processes_fill_the_cache_and_a_third_needs_no_compiler_even_across_a_fork(tmp_path):
    for process in [launch(tmp_path), launch(tmp_path)]:
        assert said(process).startswith("[0.75] fused: Numba")
    assert [file.suffix for file in tmp_path.iterdir()] == [".kernel"]
    loader = "torch.utils.data.DataLoader([0], num_workers=1, collate_fn=step)"
    process = launch(tmp_path, after=f"step(); print(list({loader}))")
    assert said(process) == "[[0.5]]\n[0.5] fused: Numba False"


def test_without_numba_the_step_is_eager(tmp_path):
    process = launch(tmp_path, before="sys.modules['numba'] = sys.modules['llvmlite'] = None")
    assert said(process) == "[0.75] eager: Numba is not installed False"


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    def train(cache):
        monkeypatch.setenv("TALWEG_CACHE_DIR", str(cache))
        x = torch.ones(3, requires_grad=True)
        x.grad = torch.ones(3)
        optimizer = Optimizer([x], tw.SGD(0.25))
        optimizer.step()
        return x.tolist(), optimizer.explain().rows[0].path

    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    monkeypatch.setattr(tw.torch._kernels.cpu, "build", tw.torch._kernels.cpu.build.__wrapped__)
    expected = [0.75] * 3, "fused: Numba"
    assert train(tmp_path) == expected
    (file,) = tmp_path.iterdir()
    sound = file.read_bytes()
    for damaged in (b"", sound[:-9], sound[:200] + b"\xff" * 64 + sound[264:]):
        file.write_bytes(damaged)
        assert train(tmp_path) == expected
        assert file.read_bytes() != damaged
    assert train(file / "no folder can be made here") == expected
