"""The rms of gradients, updates and weights, against NumPy's from the weights before and after."""

import warnings

import numpy as np
import pytest
import torch
from harness import COMPILED, PATHS, RULES, problem, start

import talweg as tw

SHAPES = {"w": (6, 9), "conv": (6, 3, 2, 2), "embedding": (130, 127), "b": (5,), "s": ()}
PARAMS, GRADS = problem(SHAPES, steps=3)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def assert_describes(found, grads, before, after, rel=1e-5):
    assert found.keys() == before.keys()
    for name, x in after.items():
        figures = rms(grads.get(name, 0)), rms(x - before[name]), rms(x)
        expected = dict(zip(("grad_rms", "update_rms", "weight_rms"), figures, strict=True))
        assert found[name] == pytest.approx(expected, rel=rel, nan_ok=True), name


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon", "shampoo"])
@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
@pytest.mark.sampled
def test_they_describe_the_last_step_and_change_nothing(name, path):
    recipe = tw.Recipe(RULES[name], clip=tw.Clip(1.0))
    grads = [{key: x for key, x in grad.items() if key != "b"} for grad in GRADS]
    with start(path, recipe, PARAMS, "float64", diagnostics=True) as training:
        assert training.diagnostics() == {}
        for grad in grads:
            before = training.params()
            training.step(grad)
            assert_describes(training.diagnostics(), grad, before, training.params())
        with start("numpy", recipe, PARAMS, "float64") as plain:
            list(map(plain.step, grads))
        for key, x in training.params().items():
            np.testing.assert_allclose(x, plain.params()[key], atol=1e-9)


@pytest.mark.parametrize("path", PATHS)
def test_the_first_skipped_step_names_the_first_gradient_that_is_not_finite(path):
    bad = GRADS[1] | {
        "conv": GRADS[1]["conv"] * np.nan,
        "embedding": GRADS[1]["embedding"] * np.inf,
    }
    with start(path, tw.Recipe(tw.SGD(), clip=tw.Clip()), PARAMS, diagnostics=True) as training:
        training.step(GRADS[0])
        before = training.params()
        with warnings.catch_warnings(record=True, action="always") as caught:
            training.step(bad), training.step(bad)
            assert training.stats()["skipped"] == 2
        (message,) = (str(x.message) for x in caught if "talweg" in str(x.message))
        assert "skipped step 1: the gradient of conv is not finite" in message
        assert_describes(training.diagnostics(), bad, before, before)


@pytest.mark.parametrize("path", COMPILED)
def test_they_are_opt_in(path):
    with start(path, tw.SGD(), PARAMS) as training, pytest.raises(ValueError, match="=True"):
        training.diagnostics()


@pytest.mark.parametrize("path", ["torch-fused", "keras-eager"])
@pytest.mark.parametrize("saved_with", [True, False])
def test_they_can_be_switched_at_a_checkpoint(path, saved_with):
    with start(path, tw.AdamW(), PARAMS, diagnostics=saved_with) as first:
        first.step(GRADS[0])
        with start(path, tw.AdamW(), first.params(), diagnostics=not saved_with) as second:
            second.load(first.save())
            first.step(GRADS[1]), second.step(GRADS[1])
            np.testing.assert_equal(second.params(), first.params())


def test_in_jax_a_state_gains_and_loses_them_and_works_with_map_params():
    import optax

    params = {"w": np.ones((3, 4), "float32")}
    plain, watched = (tw.jax.optimizer(tw.SGD(0.5, 0.9), diagnostics=x) for x in (False, True))
    _, state = watched.update(params, plain.init(params), params)
    assert tw.jax.diagnostics(state) == {"w": {"grad_rms": 1, "update_rms": 0.5, "weight_rms": 0.5}}
    zeroed = optax.tree.map_params(watched, np.zeros_like, state)
    assert tw.jax.diagnostics(zeroed) == tw.jax.diagnostics(state)
    assert plain.update(params, state, params)[1].diagnostics is None


def test_lazy_rows_are_measured_against_the_whole_table():
    table = torch.nn.Embedding(8, 2, sparse=True, _weight=torch.ones(8, 2))
    optimizer = tw.torch.Optimizer(table, tw.Recipe(tw.SGD(1.0), lazy=True), diagnostics=True)
    table(torch.tensor([1, 5])).sum().backward()
    optimizer.step()
    expected = {"grad_rms": 0.5, "update_rms": 0.5, "weight_rms": 0.75**0.5}
    assert optimizer.diagnostics() == {"weight": pytest.approx(expected)}
