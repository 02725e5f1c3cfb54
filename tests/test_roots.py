"""Inverse roots, against matrices built from a known spectrum."""

import contextlib
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from talweg.linalg import inverse_root
from talweg.linalg.products import largest_eigenvalue
from talweg.linalg.roots import SYNC_FREE, Method, solve
from talweg.ops import host, namespace

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

every_method = pytest.mark.parametrize("method", typing.get_args(Method))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
powers = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 16])

RUNNERS = {
    "numpy": lambda f, *args: f(*args),
    "torch": lambda f, *args: f(*map(torch.tensor, args)),
    "jax.jit": lambda f, *args: jax.jit(f)(*map(jnp.asarray, args)),
    "tensorflow": lambda f, *args: f(*map(tf.constant, args)),
    "tensorflow XLA": lambda f, *args: tf.function(f, jit_compile=True)(*map(tf.constant, args)),
}


def with_spectrum(values, seed=0):
    """The same seed gives the same eigenvectors, so a root is known without being solved for."""
    n = len(values)
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]
    return (q * values) @ q.T


def error(got, expected):
    return np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)


@every_method
@seeded
@given(st.integers(1, 24), powers, st.floats(0, 8), st.floats(-9, 9), st.integers(0, 99))
def test_known_spectrum_in_float64(method, n, p, condition, scale, seed):
    values = np.logspace(scale, scale - condition, n)
    result = inverse_root(with_spectrum(values, seed), p, method=method)
    assert result.converged
    assert error(result.root, with_spectrum(values ** (-1 / p), seed)) < 1e-13 * 10**condition


@every_method
@seeded
@given(st.integers(1, 24), powers, st.floats(0, 3), st.floats(-30, 30), st.integers(0, 99))
def test_known_spectrum_in_float32_at_any_scale(method, n, p, condition, scale, seed):
    values = np.logspace(scale, scale - condition, n)
    result = inverse_root(with_spectrum(values, seed).astype(np.float32), p, method=method)
    assert result.converged
    assert result.root.dtype == np.float32
    assert error(result.root, with_spectrum(values ** (-1 / p), seed)) < 2e-4


@every_method
@seeded
@given(st.integers(2, 24), powers, st.floats(-9, 9), st.floats(-8, 2), st.floats(0, 1))
def test_rank_deficient_with_either_damping(method, n, p, scale, damping, share):
    values = 10**scale * np.concatenate([np.linspace(1, 0.5, n // 2), np.zeros(n - n // 2)])
    delta = 10 ** (scale + damping)
    dampings = {"damping": share * delta, "relative_damping": (1 - share) * 10**damping}
    result = inverse_root(with_spectrum(values), p, method=method, **dampings)
    assert result.converged
    assert error(result.root, with_spectrum((values + delta) ** (-1 / p))) < 1e-6


@every_method
@seeded
@given(st.integers(2, 12), powers, st.floats(3, 12), st.sampled_from([-1, 0, 1]), st.booleans())
def test_convergence_is_never_claimed_for_a_wrong_root(method, n, p, condition, sign, damped):
    values = np.logspace(0, -condition, n)
    values[-1] *= sign
    a = with_spectrum(values).astype(np.float32)
    delta = float(10**-condition) * damped
    result = inverse_root(a, p, method=method, damping=delta)
    exact, vectors = np.linalg.eigh(a.astype(np.float64) + delta * np.eye(n))
    if exact[0] <= 0:
        assert not result.converged
    elif result.converged:
        assert error(result.root, (vectors * exact ** (-1 / p)) @ vectors.T) < 0.05 / p


@every_method
def test_damping_that_rounding_alters_is_not_convergence(method):
    assert not inverse_root(np.ones((2, 2), np.float32), 1, method=method, damping=1.7e-7).converged


def test_the_residual_is_measured_on_the_root():
    # eigh treats the negative eigenvalue as 0, so in that direction HᵖB is (δ − 0.25)/δ.
    result = inverse_root(with_spectrum([3.0, 1.0, -0.25]), 3, damping=1.0)
    assert result.residual == pytest.approx(0.25)
    assert not result.converged


@every_method
def test_the_residual_of_a_float32_root_is_its_true_one(method):
    a = with_spectrum(np.logspace(0, -4, 32)).astype(np.float32)
    root, residual, _ = inverse_root(a, 4, method=method)
    true = np.linalg.norm(np.linalg.matrix_power(root.astype(np.float64), 4) @ a - np.eye(32))
    assert true / 2 < residual < true * 5


@every_method
def test_an_error_that_rises_before_it_falls(method):
    root = inverse_root([[1, 2], [2, 5]], 2, method=method).root
    np.testing.assert_allclose(root @ root, [[5, -2], [-2, 1]], rtol=1e-11)


@every_method
@pytest.mark.parametrize("runner", RUNNERS)
def test_bad_matrices_spoil_nothing_in_any_framework(method, runner):
    values = np.array([1, 0.5, 0.1, 0.01, 0])
    a, expected = with_spectrum(values), with_spectrum((values + 1e-3) ** -0.25)
    hole = np.where(np.eye(5, k=3), np.nan, a)
    batch = [a, 1e-30 * a, 1e30 * a, 0 * a, hole, a + np.diag([np.inf, 0, 0, 0, 0]), 0 * a, -a]
    batch = np.reshape(batch, (2, 4, 5, 5)).astype(np.float32)
    damping = np.reshape([0, 0, 0, 16, 0, 1, 0, 0], (2, 4, 1, 1)).astype(np.float32)

    def run(a, damping):
        return solve(namespace(a), a, 4, method, damping, 1e-3)

    roots, ok = map(np.asarray, RUNNERS[runner](run, batch, damping))
    assert ok.shape == (2, 4, 1, 1)
    assert ok[0].all()
    assert not ok[1, :3].any()
    assert np.isfinite(roots[ok[..., 0, 0]]).all()
    for root, scale in zip(roots[0], [1, 1e-30, 1e30], strict=False):
        assert error(root, expected * scale**-0.25) < 2e-4
    assert error(roots[0, 3], np.eye(5) / 2) < 1e-5


@every_method
@pytest.mark.parametrize("runner", [name for name in RUNNERS if name != "numpy"])
def test_float64_in_every_framework(method, runner):
    values = np.logspace(0, -6, 6)
    batch = np.stack([with_spectrum(values), with_spectrum(values * [1, 1, -1, 1, 1, 1])])

    def run(a, damping):
        return inverse_root(a, 3, method=method, damping=damping)

    with jax.enable_x64() if "jax" in runner else contextlib.nullcontext():
        root, residual, converged = map(np.asarray, RUNNERS[runner](run, batch, np.array(1e-7)))
    assert converged.tolist() == [True, False]
    assert residual[0] < 1e-7
    assert error(root[0], with_spectrum((values + 1e-7) ** (-1 / 3))) < 1e-8


@every_method
@pytest.mark.parametrize(("n", "rank", "steps"), [(784, 1, 1), (64, 3, 1000)])
def test_shampoo_statistics_whose_small_eigenvalues_are_rounding_noise(method, n, rank, steps):
    generator = torch.Generator().manual_seed(0)
    g = torch.randn(n, rank, generator=generator)
    weights = torch.rand(steps, generator=generator).tolist()
    a = sum(weight * (g @ g.T) for weight in weights)
    root, ok = solve(namespace(a), a, 4, method, 0.0, 1e-6)

    u, singular, _ = np.linalg.svd(g.double().numpy(), full_matrices=False)
    values = sum(weights) * singular**2
    delta = 1e-6 * values[0]
    assert ok.item()
    assert (
        error(root, (u * (values + delta) ** -0.25) @ u.T + (np.eye(n) - u @ u.T) / delta**0.25)
        < 0.05
    )
    assert error(root.numpy() @ u, u * values**-0.25) < 0.01


@seeded
@given(
    st.integers(1, 64), st.floats(-5, 0), st.sampled_from([("float32", 4e-3), ("float64", 1e-7)])
)
def test_the_largest_eigenvalue_above_a_cluster(n, gap, case):
    dtype, tolerance = case
    a = with_spectrum([1] + [1 - 10**gap] * (n - 1)).astype(dtype)
    estimate, slack = largest_eigenvalue(host, a)
    assert estimate.item() == pytest.approx(1, rel=tolerance)
    assert estimate.item() * slack > 1 - 1e-6


@pytest.mark.parametrize("method", sorted(SYNC_FREE))
def test_sync_free_methods_read_no_value(method):
    a = torch.empty(3, 8, 8, device="meta")
    root, ok = solve(namespace(a), a, 4, method, a[:, :1, :1], 1e-6)
    assert (root.shape, ok.shape, ok.dtype) == ((3, 8, 8), (3, 1, 1), torch.bool)


@every_method
def test_an_empty_batch(method):
    assert inverse_root(np.zeros((0, 3, 3)), 2, method=method).converged.shape == (0,)


def test_a_batch_of_unknown_length():
    signature = [tf.TensorSpec((None, 2, 2))]
    run = tf.function(lambda a: inverse_root(a, 2, method="newton").root, input_signature=signature)
    np.testing.assert_allclose(run(4 * tf.eye(2, batch_shape=[3])), [np.eye(2) / 2] * 3, atol=1e-6)


def test_half_precision_gives_a_float32_root():
    root = inverse_root(4 * torch.eye(3, dtype=torch.bfloat16), 2).root
    torch.testing.assert_close(root, torch.eye(3) / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p": 0}, "inverse_root: p must be finite and at least 1"),
        ({"p": 1.5}, "p must be a whole number"),
        ({"p": True}, "p must be a whole number"),
        ({"method": "newtn"}, "did you mean 'newton'"),
        ({"damping": -1.0}, "damping must be finite and at least 0"),
        ({"relative_damping": np.nan}, "relative_damping must be finite"),
        ({"a": np.ones(3)}, "square matrices"),
        ({"a": np.ones((2, 3))}, r"got shape \(2, 3\)"),
        ({"a": np.ones((0, 0))}, "n ≥ 1"),
        ({"a": np.eye(2, dtype=complex)}, "real matrices"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        inverse_root(**{"a": np.eye(2), "p": 2} | change)


def test_relative_damping_cannot_be_traced():
    with pytest.raises(TypeError, match="relative_damping cannot be traced"):
        jax.jit(lambda r: inverse_root(jnp.eye(2), 2, relative_damping=r))(0.1)
