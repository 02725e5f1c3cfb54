"""Low precision, the guard, and what happens when a solver fails."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import RULES, error, problem, run, start
from torch_helpers import (
    Tied,
    assert_identical,
    every_rule,
    leaves,
    loss_of,
    set_grads,
    snapshot,
    tokens,
)

import talweg as tw

Optimizer = tw.torch.Optimizer
both_paths = pytest.mark.parametrize("fused", [True, False])
HALVES = [torch.bfloat16, torch.float16]


@every_rule
@pytest.mark.sampled
def test_float16_weights_and_zero_gradients_give_no_update_and_finite_state(rule):
    params = leaves((6, 6), (4,), dtype=torch.float16)
    before, optimizer = (
        snapshot_of(params),
        Optimizer(params, rule.with_checked_settings(weight_decay=0.0)),
    )
    for _ in range(5):
        set_grads(params, 0, scale=0.0)
        optimizer.step()
    assert_identical(snapshot_of(params), before)
    assert all(x.isfinite().all() for state in optimizer.state.values() for x in state.values())
    assert {row.path for row in optimizer.explain()} == {"fused: Numba"}
    assert optimizer.stats()["root_failures"] == 0


def snapshot_of(params):
    return [param.detach().clone() for param in params]


@pytest.mark.parametrize("dtype", HALVES)
def test_the_kernel_rounds_every_half_precision_number_as_torch_does(dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weights = weights[weights.isfinite() & (weights.abs() > 1e-30)].requires_grad_()
    weights.grad = weights.detach().roll(3)
    expected = (weights.detach().float() - 2**-8 * weights.grad.float()).to(dtype)
    Optimizer([weights], tw.SGD(2**-8)).step()
    assert_identical(weights.detach(), expected)


@both_paths
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("kahan", "moved"), [(True, 0.1), (False, 0.0)])
def test_kahan_keeps_a_thousand_small_updates(kahan, moved, dtype, fused):
    weights = torch.ones(64, dtype=dtype, requires_grad=True)
    weights.grad = torch.ones_like(weights)
    optimizer = Optimizer([weights], tw.Recipe(tw.SGD(1e-4), kahan=kahan), fused=fused)
    generator = torch.get_rng_state()
    for _ in range(1000):
        optimizer.step()
    assert 1 - weights.detach().float().mean() == pytest.approx(moved, rel=0.02)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch cannot have them")
def test_float32_gradients_serve_bfloat16_weights():
    (weights,) = leaves((8,), dtype=torch.bfloat16)
    weights.grad_dtype = torch.float32
    weights.grad = torch.full((8,), 1 + 2**-12)
    optimizer = Optimizer([weights], tw.SGD(momentum=0.5))
    optimizer.step()
    assert_identical(optimizer.state[weights]["m"], weights.grad)


@every_rule
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_with_one_inf_changes_nothing(rule, unscale):
    recipe = tw.Recipe(rule, clip=tw.Clip(), prune=tw.Prune(0.5, every=1))
    models = Tied(), Tied()
    scaled, plain = (Optimizer(model, recipe) for model in models)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(5):
        scaled.zero_grad(), plain.zero_grad()
        scaler.scale(loss_of(models[0], tokens(step))).backward()
        if step == 2:
            models[0].branch.bias.grad[0] = torch.inf
        else:
            loss_of(models[1], tokens(step)).backward()
            plain.step()
        if unscale:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        assert_identical(snapshot(scaled), snapshot(plain))
    assert scaled.stats()["step"] == 4


@every_rule
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_the_guard_leaves_everything_untouched_at_any_step(rule, poison):
    params = leaves((6, 6), (4,))
    optimizer = Optimizer(params, tw.Recipe(rule, prune=tw.Prune(0.5, 2), skip_nonfinite=True))
    for step in range(5):
        before = snapshot(optimizer)
        set_grads(params, step)
        params[1].grad[-1] = poison
        optimizer.step()
        assert_identical(snapshot(optimizer), before)
        set_grads(params, step)
        optimizer.step()
    assert (optimizer.stats()["step"], optimizer.stats()["skipped"]) == (5, 5)


def test_a_long_streak_of_skips_warns_once():
    params = leaves((4,))
    optimizer = Optimizer(params, tw.Recipe(tw.Adam(), clip=tw.Clip()))
    set_grads(params, 0, scale=torch.nan)
    with pytest.warns(RuntimeWarning, match=r"20 steps in a row.*non-finite \(nan\)") as caught:
        for _ in range(70):
            optimizer.step()
    assert len(caught) == 1


@pytest.mark.parametrize("path", ["torch-fused", "jax-jit", "keras-eager"])
@pytest.mark.parametrize("rule", [tw.Shampoo(block_size=1024), tw.SOAP(block_size=1024), tw.Muon()])
@pytest.mark.sampled
def test_a_wide_layer_with_rank_one_and_then_zero_gradients_stays_finite(rule, path):
    rng = np.random.default_rng(0)
    grad = np.outer(rng.standard_normal(16), rng.standard_normal(784))
    with start(path, rule, {"w": np.zeros_like(grad)}) as training:
        for step in range(12):
            training.step({"w": grad * (step < 3)})
        weights = training.params()["w"]
        assert np.isfinite(weights).all()
        assert 0 < np.abs(weights).max() < 0.5
        assert training.stats()["root_failures"] == 0


def break_solver(monkeypatch, name, works=lambda a: False):
    solver, calls = getattr(torch.linalg, name), []

    def broken(a):
        calls.append(a.dtype)
        if works(a):
            return solver(a)
        raise torch.linalg.LinAlgError("the algorithm failed to converge")

    monkeypatch.setattr(torch.linalg, name, broken)
    return calls


PARAMS, GRADS = problem({"w": (6, 6)}, steps=12)
SHAMPOO = replace(RULES["shampoo"], start_step=1, refresh_every=1)


def test_a_failed_root_is_tried_with_more_damping_and_then_in_float64(monkeypatch):
    damped = run("torch-fused", replace(SHAMPOO, relative_damping=0.1), PARAMS, GRADS[:3])
    calls = break_solver(monkeypatch, "eigh", works=lambda a: a.dtype == torch.float64)
    with start("torch-fused", SHAMPOO, PARAMS) as training:
        for grads in GRADS[:3]:
            training.step(grads)
        assert calls[:3] == [torch.float32, torch.float32, torch.float64]
        assert error(training.params(), damped, PARAMS) < 1e-4
        assert training.stats()["root_failures"] == 3


def test_a_root_that_always_fails_leaves_the_previous_one(monkeypatch):
    stale = run("torch-fused", replace(SHAMPOO, refresh_every=100), PARAMS, GRADS[:4])
    with start("torch-fused", SHAMPOO, PARAMS) as training:
        training.step(GRADS[0])
        break_solver(monkeypatch, "eigh")
        for grads in GRADS[1:4]:
            training.step(grads)
        assert error(training.params(), stale, PARAMS) < 1e-6


def test_with_no_root_at_all_the_graft_steps_and_the_streak_warns_once(monkeypatch):
    break_solver(monkeypatch, "eigh")
    adam = tw.AdamW(SHAMPOO.lr, SHAMPOO.betas, weight_decay=SHAMPOO.weight_decay)
    with pytest.warns(RuntimeWarning, match="10 refreshes in a row") as caught:
        result = run("torch-fused", SHAMPOO, PARAMS, GRADS)
    assert len(caught) == 1
    assert error(result, run("numpy", adam, PARAMS, GRADS, "float64"), PARAMS) < 1e-4


@pytest.mark.parametrize(("solver", "failures"), [("eigh", 1), ("qr", 3)])
def test_soap_goes_on_when_a_solver_fails(solver, failures, monkeypatch):
    break_solver(monkeypatch, solver)
    with start("torch-fused", RULES["soap"], PARAMS) as training, warnings.catch_warnings():
        warnings.simplefilter("error")
        for grads in GRADS:
            training.step(grads)
        assert 0.01 < np.abs(training.params()["w"] - PARAMS["w"]).max() < 1
        assert training.stats()["root_failures"] == failures


@pytest.mark.parametrize("name", ["shampoo", "soap", "muon"])
@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15])
def test_matrix_rules_survive_extreme_gradients(name, scale):
    params, grads = problem({"w": (6, 12)}, steps=8, scale=scale)
    result = run("torch-fused", RULES[name], params, grads)
    assert np.abs(result["w"] - params["w"]).max() < 1
