"""The first-order rules against each other, their papers' recurrences and closed forms."""

import functools
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import COMPILED, RULES, error, problem, run, start

import talweg as tw
from talweg.layout import Layout
from talweg.schedules import LinearDecay, PiecewiseConstant

CONVERSIONS = json.loads((Path(__file__).parent / "reference/conversions.json").read_text())
PARAMS, GRADS = problem({"vector": (5,), "matrix": (4, 6)}, 20)


def train(rule):
    return run("numpy", rule, PARAMS, GRADS, "float64")


@pytest.mark.parametrize(
    ("rule", "same"),
    [
        (tw.QHAdam(0.1, nus=(1, 1), weight_decay=0.1), tw.Adam(0.1, weight_decay=0.1)),
        (tw.QHAdam(0.1, weight_decay=0.1, decoupled=True), tw.AdamW(0.1, weight_decay=0.1)),
        (tw.QHM(0.1, nu=0, weight_decay=0.1), tw.SGD(0.1, weight_decay=0.1)),
        (tw.QHM(1.0, momentum=0.9, nu=1), tw.SGD(0.1, momentum=0.9)),
        (tw.QHM(1.0, momentum=0.9, nu=0.9), tw.SGD(0.1, momentum=0.9, nesterov=True)),
        (tw.SGD(0.1, 0.9, rate_in_momentum=True), tw.SGD(0.1, 0.9)),
        (tw.PowerSign(0.1, base=1), tw.SGD(0.1)),
        (tw.AddSign(0.1, alpha=2, sign_decay=0), tw.SGD(0.2)),
        (
            tw.Adafactor(0.1, tw.schedules.AdafactorAdam(0.9), 0, None, parameter_scale=False),
            tw.Adam(0.1, betas=(0, 0.9), eps=0),
        ),
    ],
    ids=lambda rule: rule.name,
)
def test_identities(rule, same):
    assert error(train(rule), train(same), PARAMS) < 1e-12


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_is_torchs_in_float64(name):
    import torch

    arguments = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
    values = {key: torch.tensor(x) for key, x in PARAMS.items()}
    optimizer = getattr(torch.optim, name)(values.values(), **arguments)
    for grad in GRADS:
        for key, x in values.items():
            x.grad = torch.tensor(grad[key])
        optimizer.step()
    expected = {key: x.numpy() for key, x in values.items()}
    assert error(train(getattr(tw, name)(**arguments)), expected, PARAMS) < 1e-12


def test_scheduled_settings_are_read_at_every_step():
    def jump(before, after):
        return PiecewiseConstant([7], [before, after])

    rule = tw.QHM(jump(0.1, 0.3), jump(0.5, 0.9), jump(0.7, 0.2), jump(0.0, 0.1))
    x, m = PARAMS["vector"], 0
    for step, grad in enumerate(GRADS):
        lr, beta, nu, decay = (0.1, 0.5, 0.7, 0.0) if step < 7 else (0.3, 0.9, 0.2, 0.1)
        g = grad["vector"] + decay * x
        m = beta * m + (1 - beta) * g
        x = x - lr * ((1 - nu) * g + nu * m)
    np.testing.assert_allclose(train(rule)["vector"], x, 1e-12)


# QHM's conversions. Each recurrence is the converted optimiser as its authors state it.

START = np.array([1.0, -2.0, 0.5])


def gradient(x):
    return np.array([0.3, 0.6, 0.9]) * x + 0.2 * np.sin(3 * x)


def pid(kp, ki, kd):
    beta = kd / (kd - kp)
    x, integral, derivative, last = START, 0, 0, 0
    while True:
        e = -gradient(x)
        integral, derivative, last = integral + e, beta * derivative + (1 - beta) * (e - last), e
        yield (x := START + kp * e + ki * integral + kd * derivative)


def synthesized_nesterov(alpha, beta1, beta2):
    x = now = before = START
    while True:
        before, now = now, now + beta1 * (now - before) - alpha * gradient(x)
        yield (x := now + beta2 * (now - before))


def robust_momentum(lipschitz, kappa, rho=None):
    rho = rho or 1 - kappa**-0.5
    alpha = kappa * (1 - rho) ** 2 * (1 + rho) / lipschitz
    gamma = rho**3 / ((kappa - 1) * (1 - rho) ** 2 * (1 + rho))
    return synthesized_nesterov(alpha, kappa * rho**3 / (kappa - 1), gamma)


def accsgd(delta, kappa, xi, eps=0.7):
    alpha = 1 - eps**2 * xi / kappa
    x = mean = START
    while True:
        g = gradient(x)
        mean = alpha * mean + (1 - alpha) * (x - kappa * delta / eps * g)
        yield (x := (eps * (x - delta * g) + (1 - alpha) * mean) / (eps + 1 - alpha))


def two_state_optimizer(h, k, l, m, q, z):  # noqa: E741
    x, a = START, k / (1 - h) * START  # at rest
    while True:
        g = gradient(x)
        a, x = h * a + k * x + l * g, m * a + q * x + z * g
        yield x


@pytest.mark.parametrize(
    ("recurrence", "arguments"),
    [
        (pid, (-0.1, 0.3, 0.9)),
        (synthesized_nesterov, (0.1, 0.9, 0.6)),
        (robust_momentum, (5.0, 15.0, 0.8)),
        (robust_momentum, (5.0, 15.0)),
        (accsgd, (0.1, 100.0, 10.0)),
        (accsgd, (0.1, 100.0, 4.0, 0.5)),
        (two_state_optimizer, (0.7, 0.3, 0.1, 0.2, 0.8, -0.4)),
        (two_state_optimizer, (0.9, 0.0, 0.1, -0.3, 1.0, -0.05)),
    ],
)
def test_a_conversion_tracks_the_optimiser_that_it_converts(recurrence, arguments):
    rule = getattr(tw.QHM, f"from_{recurrence.__name__}")(*arguments)
    with start("numpy", rule, {"x": START}, "float64") as training:
        for _, expected in zip(range(30), recurrence(*arguments), strict=False):
            training.step({"x": gradient(training.params()["x"])})
            np.testing.assert_allclose(training.params()["x"], expected, atol=1e-12)


@pytest.mark.parametrize("case", CONVERSIONS, ids=lambda case: case["name"])
def test_conversions_match_qhoptim(case):
    rule = getattr(tw.QHM, case["name"])(*case["args"])
    got = {key: getattr(rule, key) for key in case["expected"]}
    assert got == pytest.approx(case["expected"], rel=1e-9)


def test_from_nadam_looks_ahead_with_the_first_moment():
    x, m, v = PARAMS["vector"], 0, 0
    for t, g in enumerate((grad["vector"] for grad in GRADS), 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        x = x - 0.1 * (0.8 * m / (1 - 0.8**t) + 0.2 * g) / (np.sqrt(v / (1 - 0.9**t)) + 1e-8)
    np.testing.assert_allclose(train(tw.QHAdam.from_nadam(0.1, 0.8, 0.9))["vector"], x, 1e-12)


# Sign rules

SIGN_RULES = {
    "e": (tw.PowerSign(), lambda c, step: math.e**c),
    "ten": (tw.PowerSign(base=10), lambda c, step: 10**c),
    "e_decayed": (
        tw.PowerSign(sign_decay=LinearDecay(10)),
        lambda c, step: math.e ** (c * (1 - step / 10)),
    ),
    "ten_decayed": (
        tw.PowerSign(base=10, sign_decay=LinearDecay(10)),
        lambda c, step: 10 ** (c * (1 - step / 10)),
    ),
    "added": (
        tw.AddSign(alpha=0.5, sign_decay=LinearDecay(10)),
        lambda c, step: 0.5 + c * (1 - step / 10),
    ),
}


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_sign_rules_follow_their_formula(path, dtype):
    kind = getattr(ml_dtypes, dtype, None) or np.dtype(dtype).type
    rounded = functools.partial(np.asarray, dtype=kind)
    x0, g0 = np.arange(1.0, 5.0), rounded([0.1, 0.1, 0.01, 0.01]).astype("float64")
    grads = [g0] * 4 + [-g0] * 3
    recipe = tw.Recipe(tw.SGD(), overrides={name: rule for name, (rule, _) in SIGN_RULES.items()})
    every = functools.partial(dict.fromkeys, SIGN_RULES)
    result = run(path, recipe, every(x0), list(map(every, grads)), dtype)
    for name, (_, gain) in SIGN_RULES.items():
        x, m = x0, 0
        for step, g in enumerate(grads):
            m = 0.9 * m + 0.1 * g
            x = rounded(x - 0.1 * gain(np.sign(g) * np.sign(m), step) * g).astype("float64")
        rounding = float(ml_dtypes.finfo(kind).eps) * (1 if "16" in dtype else len(grads))
        np.testing.assert_allclose(result[name], x, rtol=rounding, err_msg=name)


def test_a_zero_average_has_no_sign():
    rule = tw.AddSign(lr=1, alpha=3, beta=0.5)
    grads = [{"x": np.array([2.0])}, {"x": np.array([-1.0])}]  # m is 1, then 0
    assert run("numpy", rule, {"x": np.zeros(1)}, grads)["x"] == -(3 + 1) * 2 + 3 * 1


# Adafactor


def test_adafactor_normalises_a_rank_one_gradient_in_every_slice_of_a_third_axis():
    rng = np.random.default_rng(0)
    g = rng.normal(size=(12, 1, 3)) * rng.normal(size=(1, 8, 3))
    rule = tw.Adafactor(1.0, clip_threshold=None, parameter_scale=False, min_dim_to_factor=8)
    result = run("numpy", rule, {"w": 0 * g}, [{"w": g}], "float64")
    np.testing.assert_allclose(result["w"], -np.sign(g), 1e-12)


@pytest.mark.parametrize(
    ("factor", "torch_axes", "keras_axes", "expected"),
    [
        ("largest", "oihw", "hwio", "io"),
        ("largest", "boi", "bio", "io"),
        ("channels", "oihw", "hwio", "io"),
        ("trailing", "oihw", "hwio", "hw"),
        ("trailing", "oiw", "wio", "iw"),
        ("trailing", "iow", "woi", "ow"),
        ("trailing", "boi", "bio", "io"),
    ],
)
def test_adafactor_factors_the_same_axes_in_any_layout(factor, torch_axes, keras_axes, expected):
    for axes in (torch_axes, keras_axes):
        view = tw.Adafactor(factor=factor, min_dim_to_factor=4).view(Layout((4,) * len(axes), axes))
        assert {axes[axis] for axis in view.order[-2:]} == set(expected)


@pytest.mark.parametrize("eps_floors", [False, True])
def test_adafactor_leaves_rows_without_a_gradient_alone(eps_floors):
    g = np.zeros((4, 4))
    g[0, 0] = 1e9
    rule = tw.Adafactor(min_dim_to_factor=4, eps_floors=eps_floors)
    result = run("numpy", rule, {"w": np.ones((4, 4))}, [{"w": 0 * g}, {"w": g}])["w"]
    assert result[0, 0] < 1
    assert (result.ravel()[1:] == 1).all()


# Bad arguments


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": -1}, "lr must be finite and at least 0, got -1"),
        ({"lr": math.nan}, "lr must be finite"),
        ({"lr": "0.1"}, "lr must be a number or a Schedule"),
        ({"weight_decay": math.inf}, "weight_decay must be finite"),
        ({"weight_decoy": 0}, "no argument 'weight_decoy'; did you mean 'weight_decay'"),
    ],
)
def test_every_rule_checks_its_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        type(RULES[name])(**arguments)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tw.Adam(betas=(0.9, 1.5)), r"Adam: betas\[1\] must be in \[0, 1\), got 1.5"),
        (lambda: tw.Adam(betas=0.9), "betas must be a list of 2 values"),
        (lambda: tw.Adam(betas=(LinearDecay(5), 0.9)), r"must stay in \[0, 1\), but .* reaches 1"),
        (lambda: tw.SGD(nesterov=1), "nesterov must be true or false"),
        (lambda: tw.QHAdam(nus=(1.5, 1)), r"nus\[0\] must be in \[0, 1\]"),
        (lambda: tw.PowerSign(base=0), "base must be finite and above 0"),
        (lambda: tw.Adafactor(factor="larges"), "did you mean 'largest'"),
        (lambda: tw.Adafactor(clip_threshold=0), "clip_threshold must be finite and above 0"),
        (lambda: tw.QHM.from_pid(1, 1, 1), "kd − kp is 0"),
        (lambda: tw.QHM.from_robust_momentum(1, 1), "kappa .* must be above 1"),
        (lambda: tw.QHM.from_two_state_optimizer(0.7, 1, 0.1, 1, 0.8, -1), "needs k·m"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
