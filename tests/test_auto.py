"""`talweg.auto`, and the rate that it takes from the initial weights."""

import copy
import math
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import yaml
from harness import COMPILED, PATHS, error, problem, run, start
from torch import nn

import talweg as tw

SHAPES = {"embed": (7, 4), "w": (6, 9), "zero": (6, 9), "u": (4, 7), "head": (3, 4), "b": (5,)}
PARAMS, GRADS = problem(SHAPES, steps=6)
PARAMS = PARAMS | {"w": PARAMS["w"] / 8, "u": PARAMS["u"] / 2, "zero": np.zeros((6, 9))}
RMS = math.sqrt((np.sum(PARAMS["w"] ** 2) + np.sum(PARAMS["u"] ** 2)) / (54 + 28))
AUTO = tw.auto(16)
RATE = 14 * RMS / 4


def by_hand(recipe, rate=RATE):
    """The same recipe with its rate written out."""
    return replace(recipe, rule=replace(recipe.rule, lr=rate), auto_rate=None)


def train(model, recipe, steps):
    optimizer = tw.torch.Optimizer(model, recipe)
    for _ in range(steps):
        x = torch.randn(64, 8)
        optimizer.zero_grad()
        (loss := (model(x)[:, 0] - x[:, 0] + x[:, 1] / 2).square().mean()).backward()
        optimizer.step()
    return loss.item(), optimizer


@pytest.mark.parametrize(
    ("steps", "momentum", "warmup"), [(100, 0.7, 5), (900, 0.9, 45), (10_000, 0.95, 500)]
)
def test_the_numbers_of_version_1_never_move(steps, momentum, warmup):
    assert tw.auto(steps) == tw.Recipe(
        tw.Muon(1.0, momentum, weight_decay=0.02, rounds=3, balance=True),
        tw.schedules.WarmupStableDecay(steps, warmup, steps // 2),
        tw.Clip(1.0),
        auto_rate=tw.AutoRate(steps, version=1),
    )
    assert tw.AutoRate(steps).at(0.5) == pytest.approx(7 / math.sqrt(steps))


@pytest.mark.parametrize("path", ["numpy", *PATHS])
def test_the_rate_follows_the_hidden_weights_that_are_not_zero(path):
    with start(path, AUTO, PARAMS, "float64") as training:
        list(map(training.step, GRADS))
        assert training.stats()["lr"] == pytest.approx(RATE)
        expected = run("numpy", by_hand(AUTO), PARAMS, GRADS, "float64")
        assert error(training.params(), expected, PARAMS) < 1e-9


@pytest.mark.parametrize("path", COMPILED)
def test_an_override_with_its_own_rate_keeps_it_and_a_scale_multiplies(path):
    overrides = {"embed": tw.AdamW(0.003), "b": {"lr": 0.002}, "u": {"lr_scale": 0.5}}
    recipe = replace(AUTO, overrides=overrides)
    expected = run("numpy", by_hand(recipe), PARAMS, GRADS, "float64")
    assert error(run(path, recipe, PARAMS, GRADS, "float64"), expected, PARAMS) < 1e-9


@pytest.mark.parametrize("path", COMPILED)
def test_a_resumed_run_is_bit_identical_and_measures_nothing_again(path):
    poisoned = GRADS[0] | {"b": GRADS[0]["b"] * np.nan}
    with start(path, AUTO, {name: 3 * x for name, x in PARAMS.items()}) as training:
        before_any_step = training.save()
        training.restart(PARAMS)  # as when weights are loaded after the optimiser is made
        training.load(before_any_step)
        list(map(training.step, [poisoned, *GRADS[:3]]))
        halfway, saved = training.params(), training.save()
        list(map(training.step, GRADS[3:]))
        unbroken = training.params()
        training.restart(halfway)
        training.load(saved)
        list(map(training.step, GRADS[3:]))
        np.testing.assert_equal(training.params(), unbroken)
        assert training.stats()["lr"] == pytest.approx(RATE)


@pytest.mark.filterwarnings("ignore:no parameter is a hidden")
@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize(
    ("shapes", "inputs"), [({"w": (6, 9)}, 9), ({"head": (3, 4), "b": (3,)}, 4), ({"b": (3,)}, 1)]
)
def test_with_nothing_to_measure_it_takes_the_size_of_torchs_linear(shapes, inputs, path):
    params, grads = problem(shapes, steps=2)
    with start(path, AUTO, {name: 0 * x for name, x in params.items()}) as training:
        list(map(training.step, grads))
        assert training.stats()["lr"] == pytest.approx(14 / 4 / math.sqrt(3 * inputs))


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize("value", [1e-5, np.inf])
def test_a_matrix_that_is_next_to_zero_or_not_finite_is_left_out(value, path):
    with start(path, AUTO, PARAMS | {"zero": np.full((6, 9), value)}) as training:
        training.step(GRADS[0])
        assert training.stats()["lr"] == pytest.approx(RATE)


@pytest.mark.parametrize("path", COMPILED)
def test_balance_outlives_a_gradient_whose_squares_overflow(path):
    huge = {name: 1e19 * x if name == "w" else x for name, x in GRADS[0].items()}
    result = run(path, tw.Muon(rounds=3, balance=True), PARAMS, [huge, *GRADS])
    assert np.isfinite(result["w"]).all()


def test_an_lr_that_was_meant_as_a_rate_warns():
    with pytest.warns(UserWarning, match="rule has lr=0.001, which under auto is a factor"):
        replace(AUTO, rule=tw.AdamW(1e-3))
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 3e-4}]
    with pytest.warns(UserWarning, match="group 1 has lr=0.0003"):
        tw.torch.Optimizer(model, AUTO, groups=groups)


def test_a_model_whose_layers_start_at_zero_learns():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    torch.manual_seed(0)
    block = Residual(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    model = nn.Sequential(block, nn.Linear(8, 1))
    for layer in (block[2], model[1]):
        nn.init.zeros_(layer.weight)
    assert train(model, tw.auto(100), 100)[0] < 0.01
    assert block[2].weight.abs().min() > 0


@pytest.mark.parametrize("path", COMPILED)
def test_explain_shows_the_rate_before_the_first_step_and_after_it(path):
    with start(path, AUTO, PARAMS) as training:
        for grads in GRADS[:3]:
            if path == "jax-jit":
                table = tw.jax.explain(AUTO, training.values, training.state)
            else:
                table = training.optimizer.explain()
            assert table.weight_scale == pytest.approx(RMS)
            assert [row.base_lr for row in table] == pytest.approx([RATE] * len(PARAMS))
            assert f"chose the rate {RATE:.3g}" in table
            training.step(grads)


def test_explain_says_so_where_there_are_no_values_to_measure():
    model = nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(2)))
    shapes = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in SHAPES.items()}
    for table in (tw.torch.Optimizer(model, AUTO).explain(), tw.jax.explain(AUTO, shapes)):
        assert table.weight_scale is None and "The first step measures" in table


def test_a_copy_and_a_changed_group_go_on_from_the_measured_rate():
    _, optimizer = train(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), AUTO, 3)
    twin = copy.deepcopy(optimizer)
    twin.param_groups[0]["lr"] = 0.5
    assert twin.explain().rows[0].lr == pytest.approx(optimizer.stats()["lr"] / 2)


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_a_file_records_the_version(suffix, tmp_path):
    (tmp_path / "short.yaml").write_text("preset: {name: auto, steps: 10000}")
    recipe = tw.load(tmp_path / "short.yaml")
    recipe.save(saved := tmp_path / f"saved.{suffix}")
    assert tw.load(saved) == recipe == tw.auto(10_000, version=1)
    if suffix != "toml":
        assert yaml.safe_load(saved.read_text())["auto_rate"] == {"steps": 10_000, "version": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "auto: steps must be"),
        ({"steps": 2.5}, "auto: steps must be"),
        ({"steps": 10, "version": 2}, "no version 2 .* upgrade talweg"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.auto(**arguments)


def test_jax_asks_for_the_parameters():
    recipe = replace(AUTO, rule=replace(AUTO.rule, weight_decay=0.0))
    transformation, params = tw.jax.optimizer(recipe), {"w": jax.numpy.ones((2, 2))}
    with pytest.raises(ValueError, match=r"auto_rate reads .* pass params"):
        transformation.update(params, transformation.init(params))
