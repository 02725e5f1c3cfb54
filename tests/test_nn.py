"""The model helpers, against Lingvo's numbers, closed forms and SciPy."""

import dataclasses
import json
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from talweg import nn
from talweg.ops import framework_of, namespace

ACTIVATIONS = json.loads((Path(__file__).parent / "reference/activations.json").read_text())
NAMES = [case["name"] for case in ACTIVATIONS]


def torch_gradient(f, x):
    return torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0]


def tensorflow_gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


@dataclasses.dataclass
class Framework:
    name: str
    array: Callable
    generator: Callable
    gradient: Callable | None = None


NUMPY = Framework("numpy", lambda x, dtype="float32": np.asarray(x, dtype), np.random.default_rng)
TORCH = Framework(
    "torch",
    lambda x, dtype="float32": torch.tensor(x, dtype=getattr(torch, dtype)),
    lambda seed: torch.Generator().manual_seed(seed),
    torch_gradient,
)
JAX = Framework(
    "jax",
    lambda x, dtype="float32": jnp.asarray(x, dtype),
    jax.random.key,
    lambda f, x: jax.jit(jax.grad(lambda x: f(x).sum()))(x),
)
TENSORFLOW = Framework(
    "tensorflow",
    lambda x, dtype="float32": tf.cast(np.asarray(x), dtype),
    tf.random.Generator.from_seed,
    tensorflow_gradient,
)


def each(*frameworks):
    return pytest.mark.parametrize("fw", frameworks, ids=lambda fw: fw.name)


every_framework = each(NUMPY, TORCH, JAX, TENSORFLOW)
differentiable = each(TORCH, JAX, TENSORFLOW)


def values(x):
    return (x.detach().double().numpy() if torch.is_tensor(x) else np.asarray(x)).astype(np.float64)


def kind(x):
    return framework_of(x), namespace(x).dtype(x)


def test_no_framework_is_loaded_for_numpy_arrays():
    script = """
import sys, numpy as np
from talweg import linalg, nn, schedules
nn.sample(nn.activation("gelu")(np.ones(3))), nn.rms([np.ones(3)]), linalg.inverse_root([[1]], 2)
assert not {"torch", "jax", "tensorflow", "keras"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Activations


@every_framework
@pytest.mark.parametrize("case", ACTIVATIONS, ids=NAMES)
def test_activations_match_lingvo(fw, case):
    y = nn.activation(case["name"])(fw.array([case["x"]]))
    assert kind(y) == (fw.name, "float32")
    np.testing.assert_allclose(values(y), [case["expected"]], rtol=0, atol=1e-5)
    assert nn.activation_flops(case["name"].title()) == case["flops"]


@differentiable
@pytest.mark.parametrize("name", NAMES)
def test_activation_gradients_match_finite_differences(fw, name):
    f, x = nn.activation(name), np.array([-2.5, 0.3, 6.5, -0.7, 1.1, 3.0])
    expected = [(f(x + step) - f(x - step)).sum() / 2e-6 for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(values(fw.gradient(f, fw.array(x))), expected, atol=1e-5)


@every_framework
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_activations_in_half_precision(fw, dtype, tolerance):
    x = [-200, -12, -3, -0.5, 200, 0.25, 2, 12]
    for name in NAMES:
        y = nn.activation(name)(fw.array(x, dtype))
        assert kind(y) == (fw.name, dtype), name
        np.testing.assert_allclose(values(y), nn.activation(name)(x), tolerance, 1e-5, err_msg=name)


@differentiable
def test_the_cube_in_gelu_does_not_overflow_float16(fw):
    gradient = fw.gradient(nn.activation("gelu_approximate"), fw.array([-300, 300], "float16"))
    assert values(gradient).tolist() == [0, 1]


def test_a_model_that_holds_an_activation_can_be_pickled():
    assert pickle.loads(pickle.dumps(nn.activation("relu6")))(np.array(7.0)) == 6


# Gumbel noise and sampling


@every_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_noise_has_the_gumbel_distribution_and_its_tail(fw, dtype):
    noise = nn.gumbel((100, 1000), fw.generator(0), temperature=2.0, dtype=dtype)
    assert (kind(noise), tuple(noise.shape)) == ((fw.name, dtype), (100, 1000))
    noise = values(noise).ravel()
    assert stats.kstest(noise, stats.gumbel_r(scale=2).cdf).statistic < 0.006
    assert 2 * 9 < noise.max() < np.inf  # a float16 u ends at 2·7.6, a bfloat16 one at 2·5.5


@every_framework
@pytest.mark.parametrize(("low", "high"), [(0, 1e-45), (1 - 1e-12, 1)])
def test_u_stays_strictly_inside_the_unit_interval(fw, low, high):
    noise = nn.gumbel(8, fw.generator(0), low=low, high=high, dtype="float32")
    assert np.isfinite(values(noise)).all()


def test_u_is_uniform_between_low_and_high():
    u = np.exp(-np.exp(-nn.gumbel(5000, np.random.default_rng(0), low=0.25, high=0.5)))
    assert stats.kstest(u, stats.uniform(0.25, 0.25).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("generator", "dtype", "expected"),
    [
        (lambda: np.random.default_rng(1), None, ("numpy", "float64")),
        (lambda: np.random.default_rng(1), np.float16, ("numpy", "float16")),
        (lambda: TORCH.generator(1), None, ("torch", "float32")),
        (lambda: TORCH.generator(1), torch.float64, ("torch", "float64")),
        (lambda: jax.random.PRNGKey(1), None, ("jax", "float32")),
        (lambda: jax.random.key(1), jnp.bfloat16, ("jax", "bfloat16")),
        (lambda: TENSORFLOW.generator(1), None, ("tensorflow", "float32")),
        (lambda: tf.constant([1, 2]), tf.float64, ("tensorflow", "float64")),
        (lambda: (1, 2), None, ("tensorflow", "float32")),
    ],
)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_generator_decides_the_framework_and_the_numbers(generator, dtype, expected, shape):
    first, second = (nn.gumbel(shape, generator(), dtype=dtype) for _ in range(2))
    assert (kind(first), tuple(first.shape)) == (expected, shape)
    np.testing.assert_array_equal(values(first), values(second))


@differentiable
def test_noise_is_differentiable_in_the_temperature(fw):
    def noise(temperature):
        return nn.gumbel(5, fw.generator(0), temperature=temperature)

    gradient = fw.gradient(noise, fw.array(3.0))
    assert values(gradient) == pytest.approx(values(noise(1.0)).sum(), rel=1e-5)


@every_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@settings(derandomize=True, database=None, deadline=None, max_examples=4)
@given(st.lists(st.integers(-2, 2), min_size=4, max_size=4), st.sampled_from([0.7, 1.0, 3.0]))
def test_frequencies_follow_the_softmax(fw, dtype, offsets, temperature):
    logits = 100 + np.array([*offsets, -np.inf])  # bfloat16 has steps of 0.5 here
    batch = fw.array(np.tile(logits, (20_000, 1)), dtype)
    drawn = nn.sample(batch, fw.generator(0), temperature=temperature)
    counts = np.bincount(np.asarray(drawn), minlength=5)
    expected = 20_000 * special.softmax(logits[:4] / temperature)
    assert counts[4] == 0
    assert stats.chisquare(counts[:4], expected).pvalue > 1e-4


@every_framework
def test_temperature_zero_takes_the_largest_along_the_axis(fw):
    logits = fw.array([[0.0, 2.0, 1.0], [0.1, 0.0, 1.0]])
    assert values(nn.sample(logits, fw.generator(0), temperature=0, axis=0)).tolist() == [1, 0, 0]


@each(NUMPY, TORCH, TENSORFLOW)
def test_sampling_without_a_generator(fw):
    assert set(values(nn.sample(fw.array(np.zeros((200, 2)))))) == {0, 1}


def test_a_generator_leaves_the_global_one_alone():
    before = torch.get_rng_state()
    nn.sample(torch.zeros(4), TORCH.generator(0))
    assert torch.equal(before, torch.get_rng_state())


# Channel layouts

LAYOUTS = [
    (nn.channels_to_rows, nn.rows_to_channels),
    (nn.channels_to_columns, nn.columns_to_channels),
]


@every_framework
def test_each_element_goes_to_its_row_or_column(fw):
    x = np.arange(2 * 3 * 4 * 5 * 2).reshape(2, 3, 4, 5, 2)
    rows, columns = (values(flatten(fw.array(x))) for flatten, _ in LAYOUTS)
    assert (rows.shape, columns.shape) == ((2, 15, 4, 2), (2, 3, 20, 2))
    for b, h, w, c, d in np.ndindex(x.shape):
        assert rows[b, c * 3 + h, w, d] == columns[b, h, w * 5 + c, d] == x[b, h, w, c, d]


@every_framework
@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(st.tuples(st.integers(0, 2), *[st.integers(1, 4)] * 4))
def test_layouts_round_trip(fw, shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    for flatten, restore in LAYOUTS:
        result = restore(flatten(fw.array(x, "int32")), shape[3])
        assert kind(result) == (fw.name, "int32")
        np.testing.assert_array_equal(values(result), x)


@differentiable
def test_layouts_are_differentiable(fw):
    x = np.arange(24.0).reshape(1, 2, 3, 2, 2)
    gradient = fw.gradient(lambda x: nn.channels_to_rows(x) ** 2, fw.array(x))
    np.testing.assert_allclose(values(gradient), 2 * x, rtol=1e-6)


# rms


@every_framework
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 2**13), ("float16", 2**-14), ("bfloat16", 2.0**125), ("float32", 2.0**-100)],
)
def test_rms_of_a_tree_whose_squares_leave_the_type(fw, dtype, size):
    a, b, empty = (fw.array(size * np.array(x, float), dtype) for x in ([1, -2, 2], [[4]], []))
    result = nn.rms({"a": a, "rest": [None, (b, empty)]})
    assert (kind(result), tuple(result.shape)) == ((fw.name, "float32"), ())
    assert values(result) / size == pytest.approx(2.5, rel=1e-6)


@every_framework
@pytest.mark.parametrize("value", [0.0, np.inf, np.nan])
def test_rms_passes_on_zero_infinity_and_nan(fw, value):
    np.testing.assert_equal(values(nn.rms(fw.array([0.0, value]))), value)


@differentiable
def test_the_gradient_of_rms(fw):
    x = np.array([1.0, -2.0, 2.0, 4.0])
    np.testing.assert_allclose(values(fw.gradient(nn.rms, fw.array(x))), x / 10, rtol=1e-6)
    np.testing.assert_array_equal(values(fw.gradient(nn.rms, fw.array(0 * x))), 0)


def test_rms_of_each_frameworks_own_containers():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: jax.Array

    layer = torch.nn.Linear(1, 2, bias=False, dtype=torch.float64)
    layer.weight.data = torch.tensor([[1e200], [7e200]], dtype=torch.float64)
    assert nn.rms(layer.parameters()).item() == pytest.approx(5e200, rel=1e-15)
    for tree in [
        [1, 7.0],
        Layer(jnp.array([1.0, 7.0])),
        tf.Variable([1.0, 7.0]),
        torch.tensor([10.0, 0, 0, 0]).to_sparse(),
        tf.IndexedSlices(tf.constant([4.0, 6.0]), tf.constant([1, 1]), tf.constant([4])),
    ]:
        assert float(nn.rms(tree)) == pytest.approx(5)


# All together


def model(x, generator):
    rows = nn.channels_to_rows(nn.activation("swish_glu")(x))
    y = nn.columns_to_channels(nn.channels_to_columns(nn.rows_to_channels(rows, 3)), 3)
    return nn.sample(y, generator, temperature=0.0), nn.rms([x, y])


def with_unknown_lengths(f):
    signature = [tf.TensorSpec([None] * 5), tf.TensorSpec([2], tf.int32)]
    return tf.function(f, input_signature=signature, jit_compile=True)


@pytest.mark.parametrize(
    ("fw", "compiler", "generator"),
    [
        (TORCH, lambda f: torch.compile(f, backend="eager", fullgraph=True), lambda: None),
        (JAX, jax.jit, lambda: jax.random.key(0)),
        (TENSORFLOW, with_unknown_lengths, lambda: tf.constant([1, 2])),
    ],
    ids=["torch", "jax", "tensorflow"],
)
def test_compiled(fw, compiler, generator):
    x = np.random.default_rng(0).normal(size=(2, 2, 4, 3, 6))
    got = compiler(model)(fw.array(x), generator())
    for result, expected in zip(got, model(x, None), strict=True):
        np.testing.assert_allclose(values(result), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.activation("gleu"), "did you mean"),
        (lambda: nn.activation_flops(None), "must be a string"),
        (lambda: nn.activation("glu")(torch.ones(2, 3)), r"even length, got shape \(2, 3\)"),
        (lambda: nn.gumbel(3, 42), "must be a numpy.random.Generator"),
        (lambda: nn.gumbel(3, None, dtype="int32"), "dtype must be one of"),
        (lambda: nn.gumbel(3, None, temperature=-1), "temperature must be"),
        (lambda: nn.gumbel(3, None, low=0.5, high=0.5), "low < high"),
        (lambda: nn.sample(jnp.ones(3)), "pass a key"),
        (lambda: nn.sample(torch.ones(3), np.random.default_rng()), "need a torch generator"),
        (lambda: nn.channels_to_rows(np.ones((2, 3))), r"\[B, H, W, C, D\], got shape"),
        (lambda: nn.rows_to_channels(np.ones((1, 4, 1, 1)), 3), "4 rows do not divide into 3"),
        (lambda: nn.columns_to_channels(np.ones((1, 1, 4, 1)), 0), "at least 1"),
        (lambda: nn.rms([np.ones(0)]), "at least one element"),
        (lambda: nn.rms({"a": "text"}), "got str"),
        (lambda: nn.rms(np.ones(2, complex)), "real arrays"),
        (lambda: nn.rms([torch.ones(1), jnp.ones(1)]), "jax and torch"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
