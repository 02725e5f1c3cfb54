"""Muon's half-precision products, against float64 and beside torch.optim.Muon's bfloat16."""

from itertools import product

import numpy as np
import pytest
import torch
from harness import COMPILED, error, problem, run

import talweg as tw

SHAPES = [(16, 64), (192, 48), (64, 64)]
DECAYS = [0.5, 1, 1.5, 2]


def ill_conditioned(shape, decay):
    """A gradient whose singular values fall as k^−decay."""
    rng, rank = np.random.default_rng(0), min(shape)
    u, v = (np.linalg.qr(rng.standard_normal((side, rank)))[0] for side in shape)
    return np.float32((u * np.arange(1.0, rank + 1) ** -decay) @ v.T).astype("float64")


GRADS = {
    f"w{i}_{j}": ill_conditioned(s, d) for i, s in enumerate(SHAPES) for j, d in enumerate(DECAYS)
}
ZEROS = {name: np.zeros_like(grad) for name, grad in GRADS.items()}


def distance(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def error_of_torchs_muon(grad, rounds):
    weight = torch.zeros(grad.shape, requires_grad=True)
    weight.grad = torch.tensor(grad, dtype=torch.float32)
    settings = {"ns_steps": rounds, "adjust_lr_fn": "match_rms_adamw"}
    torch.optim.Muon([weight], lr=1.0, momentum=0.0, **settings).step()
    u, values, vt = np.linalg.svd(grad / np.linalg.norm(grad), full_matrices=False)
    for _ in range(rounds):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return distance(weight.detach().numpy(), -0.2 * max(grad.shape) ** 0.5 * (u * values) @ vt)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has had Muon since 2.9")
@pytest.mark.parametrize(
    ("path", "rounds"),
    [
        *product(["torch-fused", "torch-eager"], [None, *range(1, 9)]),
        *product(["jax-jit", "keras-eager"], [None, 5]),
    ],
)
def test_half_is_nearer_to_float64_than_torchs_muon_is(path, rounds):
    exact = run("numpy", tw.Muon(1.0, 0.0, rounds=rounds), ZEROS, [GRADS], "float64")
    half = run(path, tw.Muon(1.0, 0.0, rounds=rounds, precision="half"), ZEROS, [GRADS])
    for name, grad in GRADS.items():
        # The lower bound is far above float32's error, so the products really were in half.
        assert 5e-5 < distance(half[name], exact[name]) < error_of_torchs_muon(grad, rounds or 5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("path", COMPILED)
def test_half_follows_float64_over_several_steps(path, dtype):
    params, grads = problem({"square": (8, 8), "conv": (6, 4, 2, 2)}, steps=4)
    expected = run("numpy", tw.Muon(0.1, rounds=3), params, grads, "float64")
    result = run(path, tw.Muon(0.1, rounds=3, precision="half"), params, grads, dtype)
    assert 1e-5 < error(result, expected, params) < 5e-3


@pytest.mark.parametrize("rounds", [None, 3, 6])
@pytest.mark.parametrize("scale", [0, 1e-9, 1.5e-9, 3e-9, 1e-7, 1, 1e15])
@pytest.mark.sampled
def test_half_stays_bounded_on_a_large_gradient_of_rank_one_at_any_scale(scale, rounds):
    """Spread over many entries, its squares are the first to underflow."""
    grad = np.full((384, 768), scale / (384 * 768) ** 0.5)
    rule = tw.Muon(1.0, 0.0, rounds=rounds, precision="half")
    step = run("torch-fused", rule, {"w": 0 * grad}, [{"w": grad}])["w"]
    assert np.linalg.norm(step, 2) < 1.8 * 0.2 * 768**0.5
    assert bool(step.any()) == bool(scale)


@pytest.mark.parametrize("path", COMPILED)
def test_auto_is_float32_on_a_cpu(path):
    params, grads = problem({"w": (4, 12)}, steps=2)
    auto, wide = (run(path, tw.Muon(precision=x), params, grads) for x in ("auto", "float32"))
    np.testing.assert_equal(auto, wide)


@pytest.mark.parametrize(
    ("precision", "device", "dtype", "shown"),
    [
        ("auto", "cpu", torch.float32, "float32"),
        ("auto", "meta", torch.float32, "half"),
        ("auto", "meta", torch.bfloat16, "half"),
        ("auto", "meta", torch.float64, "float64"),
        ("float32", "meta", torch.float32, "float32"),
        ("half", "cpu", torch.float32, "half"),
    ],
)
def test_explain_shows_the_precision(precision, device, dtype, shown):
    model = torch.nn.Linear(4, 4, device=device, dtype=dtype)
    explanation = tw.torch.Optimizer(model, tw.Muon(precision=precision)).explain()
    assert [row.precision for row in explanation] == [shown, ""]
    assert "precision" in explanation and shown in explanation
    assert "precision" not in tw.torch.Optimizer(model, tw.AdamW()).explain()


@pytest.mark.parametrize(
    ("precision", "platform", "half"),
    [("auto", "cpu", False), ("auto", "cuda", True), ("float32", "cuda", False)],
)
def test_jax_chooses_by_the_platform_that_it_compiles_for(precision, platform, half):
    import jax

    params, tx = {"w": jax.numpy.ones((4, 12))}, tw.jax.optimizer(tw.Muon(precision=precision))
    traced = jax.jit(tx.update).trace(params, tx.init(params), params)
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    assert {"xf16>" in line for line in lines if "dot_general" in line} == {half}
    assert tw.jax.explain(tw.Muon(precision=precision), params).rows[0].precision == "float32"


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision cannot be 'halve'; did you mean 'half'"):
        tw.Muon(precision="halve")
