"""Muon against torch's and against its formula, and what the matrix rules' options compute."""

import numpy as np
import pytest
import torch
from harness import COMPILED, error, problem, run

import talweg as tw
from talweg.linalg.orthogonal import fitted_rounds, orthogonalise
from talweg.ops import host

SHAPES = {"square": (16, 16), "tall": (40, 8), "wide": (8, 40)}
PARAMS, GRADS = problem(SHAPES, steps=5)


def through_singular_values(x, rounds, stretch=False):
    u, values, vt = np.linalg.svd(x / (np.linalg.norm(x) + 1e-7), full_matrices=False)
    values = values / (values**8).sum() ** (1 / 8) if stretch else values
    for a, b, c in rounds:
        values = a * values + b * values**3 + c * values**5
    return (u * values) @ vt


def by_formula(name, rule):
    param, m, squares = PARAMS[name], 0.0, 0.0
    for grad in (grads[name] for grads in GRADS):
        m = rule.momentum * m + (1 - rule.momentum) * grad
        ahead = rule.momentum * m + (1 - rule.momentum) * grad if rule.nesterov else m
        if rule.balance:
            squares = 0.95 * squares + 0.05 * grad**2
            by_row, by_column = (squares.mean(axis) / squares.mean() + 0.01 for axis in (1, 0))
            ahead = ahead / np.sqrt(np.outer(by_row, by_column))
        rounds = fitted_rounds(rule.rounds) if rule.rounds else [(3.4445, -4.775, 2.0315)] * 5
        step = through_singular_values(ahead, rounds, bool(rule.rounds)) * max(m.shape) ** 0.5
        param = param - rule.lr * (0.2 * step + rule.weight_decay * param)
    return param


@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "rounds": 3}, {"balance": True}])
@pytest.mark.sampled
def test_muon_in_float32_follows_its_formula_in_float64(options, path):
    rule = tw.Muon(0.5, 0.9, weight_decay=0.1, **options)
    expected = {name: by_formula(name, rule) for name in SHAPES}
    assert error(run(path, rule, PARAMS, GRADS), expected, PARAMS) < 1e-5


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_is_as_near_to_torchs_as_that_is_to_the_formula(nesterov):
    params = {
        k: torch.tensor(x, dtype=torch.float32, requires_grad=True) for k, x in PARAMS.items()
    }
    settings = {"lr": 0.1, "momentum": 0.9, "nesterov": nesterov, "weight_decay": 0.1}
    theirs = torch.optim.Muon(params.values(), adjust_lr_fn="match_rms_adamw", **settings)
    for grads in GRADS:
        for name, param in params.items():
            param.grad = torch.tensor(grads[name], dtype=torch.float32)
        theirs.step()
    expected, rule = {k: x.detach().numpy() for k, x in params.items()}, tw.Muon(**settings)
    rounding = error({name: by_formula(name, rule) for name in SHAPES}, expected, PARAMS)
    assert error(run("torch-fused", rule, PARAMS, GRADS), expected, PARAMS) < rounding + 1e-5 < 0.03


@pytest.mark.parametrize("count", range(1, 13))
def test_fitted_rounds_stay_bounded_and_close_in_on_one(count):
    values = np.geomspace(1e-9, 1, 64)
    rng = np.random.default_rng(count)
    u, v = (np.linalg.qr(rng.standard_normal((n, 64)))[0] for n in (64, 200))
    x = np.float32((u * values) @ v.T / np.linalg.norm(values))[None]
    result = np.linalg.svd(orthogonalise(host, x, fitted_rounds(count), stretch=True)[0])[1]
    assert result.max() < 2
    assert count < 8 or np.abs(result[: (values > 2e-3).sum()] - 1).max() < 0.01


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_large_blocks_refreshed_side_by_side_match_numpy(name):
    """Their statistics are computed in bands, and their refreshes on separate threads."""
    params, grads = problem({"a": (260, 40), "b": (260, 40), "c": (260, 40)}, steps=5)
    rule = tw.Rule.from_dict({"name": name, "refresh_every": 2, "block_size": 512})
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = run("torch-fused", rule, params, grads, "float64")
    finally:
        torch.set_num_threads(before)
    assert error(result, run("numpy", rule, params, grads, "float64"), params) < 1e-6
