"""Every rule, in every framework, on every path. A new rule is found by itself."""

import numpy as np
import pytest
from harness import ALL_RULES, COMPILED, PATHS, RULES, error, one_at_a_time, problem, run

import talweg as tw
from talweg.testing import _grid as grid
from talweg.testing._grid import SOMETIMES, UNEVEN

every_rule = pytest.mark.parametrize("name", ALL_RULES)
ALONE = [name for name, rule in ALL_RULES.items() if not rule.run_slots()]


def recipe(name):
    return grid.full_recipe(ALL_RULES[name])


@every_rule
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sampled
def test_float64_agrees_with_numpy(name, path):
    grid.float64_agrees_with_numpy(ALL_RULES[name], path)


@every_rule
@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
@pytest.mark.sampled
def test_float32_agrees_with_numpy_skips_a_nan_and_resumes_exactly(name, path):
    grid.float32_agrees_skips_a_nan_and_resumes_exactly(ALL_RULES[name], path)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon", "shampoo", "soap"])
def test_xla_agrees_with_its_machine_code_optimised(name):
    """The tensors are long enough for vector instructions, and leave a remainder."""
    params, grads = problem({"w": (6, 6), "embedding": (37, 19), "b": (133,)}, steps=8)
    poisoned = grads[0] | {"b": grads[0]["b"] * np.nan}
    result = run("jax-optimised", recipe(name), params, [*grads[:3], poisoned, *grads[3:]])
    assert error(result, run("numpy", recipe(name), params, grads, "float64"), params) < 1e-3


@every_rule
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("path", [*COMPILED, "torch-eager", "keras-eager"])
@pytest.mark.sampled
def test_gradients_may_be_absent_late_or_alternating(name, path):
    grid.gradients_may_be_absent_late_or_alternating(ALL_RULES[name], path)


@pytest.mark.parametrize("name", ALONE)
def test_each_parameter_counts_its_own_updates(name):
    result = run("numpy", ALL_RULES[name], UNEVEN, SOMETIMES, "float64")
    assert error(result, one_at_a_time(ALL_RULES[name], UNEVEN, SOMETIMES), UNEVEN) < 1e-8
    unmoved = [key for key, x in result.items() if np.array_equal(x, UNEVEN[key])]
    assert unmoved == ["absent"]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("path", ["numpy", *COMPILED])
def test_the_rate_follows_the_run_and_the_bias_correction_the_parameter(path):
    """Adam's first update has the size of the rate, whenever it comes."""
    schedule = tw.schedules.Cosine(steps=10)
    result = run(path, tw.Recipe(tw.Adam(0.01, eps=0), schedule), UNEVEN, SOMETIMES[:4], "float64")
    np.testing.assert_allclose(abs(result["late"] - UNEVEN["late"]), 0.01 * schedule(3), rtol=1e-9)


@every_rule
@pytest.mark.parametrize("path", ["torch-fused", "torch-eager", "jax-jit"])
@pytest.mark.sampled
def test_tensors_may_be_tiny_or_empty(name, path):
    grid.tensors_may_be_tiny_or_empty(ALL_RULES[name], path)


@pytest.mark.parametrize("name", ALONE)
def test_tiny_and_empty_tensors_do_not_disturb_the_others(name):
    odd = {"a": (), "b": (1,), "c": (0,), "d": (0, 4), "e": (1, 1)}
    params, grads = problem(odd | {"w": (4, 4)}, steps=4)
    together = run("numpy", ALL_RULES[name], params, grads, "float64")
    alone = one_at_a_time(ALL_RULES[name], params, grads)
    for key, x in together.items():
        np.testing.assert_allclose(x, alone[key], rtol=1e-8)


@pytest.mark.parametrize("name", ["adam", "qhadam", "adafactor", "shampoo", "soap", "muon"])
@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.sampled
def test_a_hundred_gradients_near_eps_agree(name, path):
    params, grads = problem({"w": (6, 6), "b": (5,)}, steps=100, scale=1e-7)
    expected = run("numpy", RULES[name], params, grads, "float64")
    assert error(run(path, RULES[name], params, grads), expected, params) < 1e-3


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_soap_agrees_while_its_statistics_have_a_null_space(path, dtype, tolerance):
    params, grads = problem({"w": (24, 3)}, steps=9)
    rule = tw.SOAP(refresh_every=2)
    expected = run("numpy", rule, params, grads, "float64")
    assert error(run(path, rule, params, grads, dtype), expected, params) < tolerance
