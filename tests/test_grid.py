"""Every rule, in every framework, on every path. A new rule is found by itself."""

import functools

import numpy as np
import pytest
from harness import COMPILED, PATHS, RULES, error, one_at_a_time, problem, run, start

import talweg as tw

SHAPES = {"w": (6, 9), "conv": (6, 3, 2, 2), "embedding": (9, 4), "b": (5,), "s": ()}
PARAMS, GRADS = problem(SHAPES, steps=8)

every_rule = pytest.mark.parametrize("name", RULES)


def recipe(name):
    schedule = tw.schedules.Cosine(steps=10, warmup=2)
    return tw.Recipe(RULES[name], schedule=schedule, clip=tw.Clip(13.0))


@functools.cache
def on_numpy(name):
    return run("numpy", recipe(name), PARAMS, GRADS, "float64")


@every_rule
@pytest.mark.parametrize("path", PATHS)
def test_float64_agrees_with_numpy(name, path):
    result = run(path, recipe(name), PARAMS, GRADS, "float64")
    assert error(result, on_numpy(name), PARAMS) < 1e-8


@every_rule
@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
def test_float32_agrees_with_numpy_skips_a_nan_and_resumes_exactly(name, path):
    poisoned = GRADS[0] | {"b": GRADS[0]["b"] * np.nan}
    with start(path, recipe(name), PARAMS) as training:
        for grads in [*GRADS[:3], poisoned, *GRADS[3:5]]:
            training.step(grads)
        halfway, saved = training.params(), training.save()
        for grads in GRADS[5:]:
            training.step(grads)
        result, stats = training.params(), training.stats()
        assert error(result, on_numpy(name), PARAMS) < 1e-3
        assert (stats["step"], stats["skipped"], stats["root_failures"]) == (8, 1, 0)
        assert stats["lr"] == pytest.approx(0.01 * recipe(name).schedule(7))
        assert stats["grad_norm"] == pytest.approx(np.hypot.reduce(flat(GRADS[-1])))

        training.restart(halfway)
        training.load(saved)
        for grads in GRADS[5:]:
            training.step(grads)
        np.testing.assert_equal(training.params(), result)
        assert training.stats() == stats


@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon", "shampoo", "soap"])
def test_xla_agrees_with_its_machine_code_optimised(name):
    """The tensors are long enough for vector instructions, and leave a remainder."""
    params, grads = problem({"w": (6, 6), "embedding": (37, 19), "b": (133,)}, steps=8)
    poisoned = grads[0] | {"b": grads[0]["b"] * np.nan}
    result = run("jax-optimised", recipe(name), params, [*grads[:3], poisoned, *grads[3:]])
    assert error(result, run("numpy", recipe(name), params, grads, "float64"), params) < 1e-3


# Only two sets of gradients occur, since each is compiled anew. The blocks all have one shape.
_TURNS = (("steady", "odd"), ("steady", "late", "b"))
_ORDER = (0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1)
UNEVEN, _FULL = problem(
    dict.fromkeys(["steady", "odd", "late", "absent"], (6, 6)) | {"b": (5,)}, len(_ORDER)
)
SOMETIMES = [{key: x[key] for key in _TURNS[i]} for x, i in zip(_FULL, _ORDER, strict=True)]


@every_rule
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("path", ["numpy", *PATHS])
def test_absent_late_and_alternating_gradients_count_by_parameter(name, path):
    result = run(path, RULES[name], UNEVEN, SOMETIMES, "float64")
    assert error(result, one_at_a_time(RULES[name], UNEVEN, SOMETIMES), UNEVEN) < 1e-8
    unmoved = [key for key, x in result.items() if np.array_equal(x, UNEVEN[key])]
    assert unmoved == ["absent"]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("path", ["numpy", *COMPILED])
def test_the_rate_follows_the_run_and_the_bias_correction_the_parameter(path):
    """Adam's first update has the size of the rate, whenever it comes."""
    schedule = tw.schedules.Cosine(steps=10)
    result = run(path, tw.Recipe(tw.Adam(0.01, eps=0), schedule), UNEVEN, SOMETIMES[:4], "float64")
    np.testing.assert_allclose(abs(result["late"] - UNEVEN["late"]), 0.01 * schedule(3), rtol=1e-9)


def flat(table):
    return np.concatenate([x.ravel() for x in table.values()])


@every_rule
@pytest.mark.parametrize("path", ["torch-fused", "torch-eager", "jax-jit"])
def test_tiny_and_empty_tensors_do_not_disturb_the_others(name, path):
    odd = {"a": (), "b": (1,), "c": (0,), "d": (0, 4), "e": (1, 1)}
    params, grads = problem(odd | {"w": (4, 4)}, steps=4)
    together = run(path, RULES[name], params, grads, "float64")
    for key, x in params.items():
        alone = [{key: grad[key]} for grad in grads]
        expected = run("numpy", tw.Recipe(RULES[name]), {key: x, "z": np.eye(2)}, alone, "float64")
        np.testing.assert_allclose(together[key], expected[key], rtol=1e-8)


@pytest.mark.parametrize("name", ["adam", "qhadam", "adafactor", "shampoo", "soap", "muon"])
@pytest.mark.parametrize("path", COMPILED)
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
