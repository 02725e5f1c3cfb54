"""Every schedule, on every kind of step, against reference numbers and closed forms."""

import functools
import json
import math
import pickle
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

from talweg import schedules as s
from talweg.schedules import Schedule

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

REFERENCE = json.loads((Path(__file__).parent / "reference/schedules.json").read_text())
BIG = 2**24  # float32 cannot tell BIG + 1 from BIG
STEPS = [0, 1, 2, 3, 4, 5, 9, 10, 11, 24, 25, 26, 49, 50, 51, 74, 75, 79, 80, 81, 99, 100, 101, 500]
STEPS += [BIG + i for i in range(7)] + [2**31 - 1]


def half_cosine(x):
    return (1 + math.cos(math.pi * x)) / 2


def ramp(t, begin, end):
    return min(max(Fraction(t - begin, end - begin), 0), 1)


CLOSED_FORMS = [
    (s.Constant(0.3), lambda t: 0.3),
    (s.Warmup(10), lambda t: min(t / 10, 1)),
    (s.Warmup(49, start=0.3), lambda t: 0.3 + 0.7 * ramp(t, 0, 49)),
    (s.Cosine(100), lambda t: half_cosine(ramp(t, 0, 100))),
    (
        s.Cosine(100, warmup=10, final=0.1),
        lambda t: t / 10 if t < 10 else 0.1 + 0.9 * half_cosine(ramp(t, 10, 100)),
    ),
    (
        s.WarmupStableDecay(100, warmup=10, decay=20, final=0.1),
        lambda t: np.interp(t, [0, 10, 80, 100], [0, 1, 1, 0.1]),
    ),
    (s.Polynomial(100, power=0.5, final=0.1), lambda t: 0.1 + 0.9 * (1 - ramp(t, 0, 100)) ** 0.5),
    (s.InverseSqrt(10), lambda t: t / 10 if t < 10 else math.sqrt(10 / t)),
    (s.Transformer(512, 10), lambda t: 512**-0.5 * min(1, t / 10) / math.sqrt(max(t, 10))),
    (s.Exponential(0.5, every=100), lambda t: 0.5 ** (t / 100)),
    (s.Staircase(0.9, every=25), lambda t: 0.9 ** (t // 25)),
    (s.Annealing(0.97, floor=0.1), lambda t: max(0.97**t, 0.1)),
    (s.PiecewiseConstant([10, 50], [1, 0.1, 0.3]), lambda t: [1, 0.1, 0.3][(t >= 10) + (t >= 50)]),
    (s.LinearDecay(100), lambda t: 1 - ramp(t, 0, 100)),
    (s.CosineDecay(100), lambda t: half_cosine(ramp(t, 0, 100))),
    (s.CosineDecay(100, periods=1.25), lambda t: half_cosine(2.5 * ramp(t, 0, 100))),
    (s.CosineDecay(100, periods=2, zero_after=1), lambda t: half_cosine(t / 25) * (t < 50)),
    (s.RestartDecay(100, periods=4), lambda t: half_cosine(t % 25 / 25) * (t < 100)),
    (s.RestartDecay(100, 4, zero_after=2), lambda t: half_cosine(t % 25 / 25) * (t < 50)),
    (s.RestartDecay(100, 1.5, zero_after=9), lambda t: half_cosine(1.5 * ramp(t, 0, 100) % 1)),
    (s.RestartDecay(55, periods=2.2), lambda t: half_cosine(t % 25 / 25) * (t < 55)),
    (s.RestartDecay(100, 10 / 3), lambda t: half_cosine(t % 30 / 30) * (t < 100)),
    (s.RestartDecay(10**8, 47), lambda t: half_cosine(47 * ramp(t, 0, 10**8) % 1) * (t < 10**8)),
    (s.AdafactorPower(0.8, offset=3), lambda t: 1 - (max(t - 3, 0) + 1) ** -0.8),
    (s.AdafactorAdam(0.9999), lambda t: 0.9999 * (1 - 0.9999**t) / (1 - 0.9999 ** (t + 1))),
    (s.AdafactorAdam(0.0), lambda t: 0),
    (
        s.SparsityRamp(initial=0.1, final=0.9, begin=10, end=80),
        lambda t: 0.9 - 0.8 * (1 - ramp(t, 10, 80)) ** 3,
    ),
    (2 * s.Warmup(4) * s.LinearDecay(50), lambda t: 2 * ramp(t, 0, 4) * (1 - ramp(t, 0, 50))),
    (
        s.Join([s.Warmup(10), s.Constant(0.5), s.LinearDecay(50)], [10, 50]),
        lambda t: t / 10 if t < 10 else 0.5 if t < 50 else 1 - ramp(t, 50, 100),
    ),
    # Phases of length 0 are over before they start.
    (s.Warmup(0), lambda t: 1),
    (s.InverseSqrt(0), lambda t: max(t, 1) ** -0.5),
    (s.Transformer(4, 0), lambda t: 0.5 * max(t, 1) ** -0.5),
    (s.LinearDecay(0), lambda t: 0),
    (s.CosineDecay(0), lambda t: 0),
    (s.RestartDecay(0), lambda t: 0),
    (s.Polynomial(0, final=0.2), lambda t: 0.2),
    (s.Cosine(4, warmup=4, final=0.2), lambda t: t / 4 if t < 4 else 0.2),
    (s.WarmupStableDecay(10, final=0.2), lambda t: 1 if t < 10 else 0.2),
    (s.SparsityRamp(final=0.5, begin=10, end=10), lambda t: 0.5 * (t >= 10)),
    # Steps stay integers.
    (s.PiecewiseConstant([BIG + 1], [1, 2]), lambda t: 1 + (t > BIG)),
    (s.Staircase(0.5, every=BIG + 1), lambda t: 0.5 ** (t // (BIG + 1))),
    (
        s.Join([s.Constant(2), s.Warmup(4)], [BIG + 1]),
        lambda t: ramp(t, BIG + 1, BIG + 5) if t > BIG else 2,
    ),
    (s.WarmupStableDecay(BIG + 5, decay=4), lambda t: 1 - ramp(t, BIG + 1, BIG + 5)),
    (
        s.SparsityRamp(final=1, begin=BIG + 1, end=BIG + 5, power=1),
        lambda t: ramp(t, BIG + 1, BIG + 5),
    ),
    (s.AdafactorPower(1, offset=BIG + 1), lambda t: 1 - 1 / max(t - BIG, 1)),
    (
        s.RestartDecay(2 * BIG + 2, 2),
        lambda t: half_cosine(2 * ramp(t, 0, 2 * BIG + 2) % 1) * (t < 2 * BIG),
    ),
]
SCHEDULES = [schedule for schedule, _ in CLOSED_FORMS]


def on_ints(read, steps):
    return np.transpose([read(step) for step in steps])


def on_numpy(read, steps, dtype):
    return read(np.array(steps, dtype))


def on_torch(read, steps, dtype):
    return read(torch.tensor(steps, dtype=getattr(torch, dtype)))


def on_torch_scalars(read, steps):
    return on_ints(read, torch.tensor(steps))


def on_jax(read, steps, dtype):
    with jax.enable_x64(dtype == "int64"):
        return on_ints(jax.jit(read), [jnp.asarray(step, dtype) for step in steps])


def on_tensorflow(read, steps, dtype):
    compiled = tf.function(read, jit_compile=True, autograph=False)
    return on_ints(compiled, [tf.constant(step, dtype) for step in steps])


def on_a_tensorflow_variable(read, steps):
    return read(tf.Variable(steps, dtype=tf.int64))


READERS = {f.__name__: f for f in (on_ints, on_torch_scalars, on_a_tensorflow_variable)} | {
    f"{f.__name__}_{dtype}": functools.partial(f, dtype=dtype)
    for f in (on_numpy, on_torch, on_jax, on_tensorflow)
    for dtype in ("int32", "int64")
}


def read_all(reader, schedules, steps):
    """A row of values for each schedule, from one compiled function."""
    rows = READERS[reader](lambda step: [schedule(step) for schedule in schedules], steps)
    return [np.asarray(row) for row in rows]


def test_every_schedule_has_a_closed_form_and_is_exported():
    ours = {cls for cls in Schedule._members.values() if cls.__module__.startswith("talweg.")}
    assert ours == {type(schedule) for schedule in SCHEDULES}
    assert {cls.__name__ for cls in ours} <= set(s.__all__)


@pytest.mark.parametrize("reader", READERS)
def test_reference_numbers(reader):
    steps = sorted({step for case in REFERENCE for step in case["steps"]})
    schedules = [Schedule.from_dict(case["schedule"]) for case in REFERENCE]
    for case, row in zip(REFERENCE, read_all(reader, schedules, steps), strict=True):
        got = row[np.searchsorted(steps, case["steps"])]
        np.testing.assert_allclose(got, case["expected"], 1e-5, err_msg=str(case["schedule"]))


@pytest.mark.parametrize("reader", READERS)
def test_closed_forms(reader):
    rtol, atol = (1e-5, 1e-7) if reader == "on_jax_int32" else (1e-11, 1e-15)
    rows = read_all(reader, SCHEDULES, STEPS)
    for (schedule, formula), row in zip(CLOSED_FORMS, rows, strict=True):
        expected = np.array([float(formula(step)) for step in STEPS])
        assert row.shape == expected.shape, schedule
        np.testing.assert_allclose(row, expected, rtol, atol, err_msg=str(schedule))


@pytest.mark.parametrize("reader", READERS)
def test_a_long_decay_keeps_its_relative_accuracy_to_the_end(reader):
    n, left = 10**6, np.array([100, 3, 1, 0])
    line, cosine = left / n, np.sin(np.pi / 2 * left / n) ** 2
    cases = {
        s.LinearDecay(n): line,
        s.WarmupStableDecay(n, decay=n): line,
        s.Polynomial(n, power=2): line**2,
        s.Cosine(n): cosine,
        s.CosineDecay(n): cosine,
        s.RestartDecay(n): cosine,
    }
    for schedule, row in zip(cases, read_all(reader, cases, (n - left).tolist()), strict=True):
        np.testing.assert_allclose(row, cases[schedule], 1e-5, err_msg=str(schedule))


@pytest.mark.parametrize(
    ("warmup", "expected"), [(0, [1]), (1, [0, 1]), (4, [0, 0.25, 0.5, 0.75, 1])]
)
def test_every_warmup_is_the_same_sequence(warmup, expected):
    for schedule in [
        s.Warmup(warmup),
        s.Cosine(100, warmup),
        s.WarmupStableDecay(100, warmup),
        s.InverseSqrt(warmup),
        s.Transformer(1, warmup) * max(warmup, 1) ** 0.5,
    ]:
        assert [schedule(step) for step in range(warmup + 1)] == expected, schedule


def test_an_int_gives_a_float_and_an_array_keeps_its_shape():
    for schedule in SCHEDULES:
        assert type(schedule(3)) is float
        assert schedule(np.int64(3)) == schedule(3)
        grid = schedule(np.arange(6).reshape(2, 3))
        assert grid.shape == (2, 3)
        np.testing.assert_allclose(grid.ravel(), [schedule(step) for step in range(6)], 1e-14)


def test_unsigned_steps_do_not_wrap_around():
    for schedule in SCHEDULES:
        steps = np.arange(12)
        np.testing.assert_array_equal(schedule(steps.astype(np.uint32)), schedule(steps))


def test_round_trips():
    for schedule in SCHEDULES:
        assert Schedule.from_dict(json.loads(json.dumps(schedule.to_dict()))) == schedule
        assert pickle.loads(pickle.dumps(schedule)) == schedule


def test_products_are_flat():
    a, b = s.Warmup(4), s.LinearDecay(8)
    assert a * (b * 2) == (a * b) * 2 == s.Product([a, b, s.Constant(2)])
    assert (np.float32(0.5) * a)(2) == (a * np.float32(0.5))(2) == 0.25
    with pytest.raises(TypeError):
        a * "2"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: s.Warmup(-1), "Warmup: steps must be finite and at least 0"),
        (lambda: s.Warmup(1.5), "whole number"),
        (lambda: s.Warmup("10"), "whole number"),
        (lambda: s.Cosine(10, warmup=11), "warmup must be at most steps"),
        (lambda: s.Cosine(10, warmpu=1), "did you mean 'warmup'"),
        (lambda: s.WarmupStableDecay(10, 6, 6), r"warmup \+ decay must be at most steps"),
        (lambda: s.Constant(math.nan), "must be finite"),
        (lambda: s.Exponential(1.5), r"decay must be in \(0, 1\]"),
        (lambda: s.Staircase(every=0), "every must be finite and at least 1"),
        (lambda: s.Transformer(0, 10), "hidden_size"),
        (lambda: s.AdafactorAdam(1.0), r"beta2 must be in \[0, 1\)"),
        (lambda: s.SparsityRamp(final=0.5, begin=5, end=4), "before begin"),
        (lambda: s.SparsityRamp(final=1.5, end=4), r"final must be in \[0, 1\]"),
        (lambda: s.PiecewiseConstant([1, 2], [1.0]), "2 boundaries need 3 values"),
        (lambda: s.PiecewiseConstant([2, 1], [1, 2, 3]), "rising order"),
        (lambda: s.Join([s.Warmup(1)], [5]), "need 2 schedules"),
        (lambda: s.Join([s.Warmup(1), "cosine"], [5]), r"schedules\[1\] must be a Schedule"),
        (lambda: Schedule.from_dict({"name": "cosin", "steps": 1}), "did you mean 'cosine'"),
        (lambda: Schedule.from_dict({"name": "cosine"}), "needs the argument 'steps'"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
