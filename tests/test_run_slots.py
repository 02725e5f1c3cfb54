"""Slots that start as a copy of the parameter or belong to the run, and sums over all weights."""

import copy

import numpy as np
import pytest
import torch
from harness import COMPILED, PATHS, error, problem, run, start
from run_slot_rules import Anchored, DoG, dog_by_hand

import talweg as tw

PARAMS, GRADS = problem({"w": (6, 9), "u": (4, 7), "b": (5,), "s": ()}, steps=6)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("path", ["numpy", *PATHS])
def test_a_rate_from_sums_over_all_parameters_follows_its_formula(path):
    grads = [{k: x for k, x in g.items() if k != "u" or i % 2} for i, g in enumerate(GRADS)]
    result = run(path, DoG(), PARAMS, grads, "float64")
    assert error(result, dog_by_hand(PARAMS, grads), PARAMS) < 1e-12


@pytest.mark.parametrize("path", ["numpy", *COMPILED])
def test_a_rule_in_blocks_has_them_too(path):
    matrices = expected = {name: PARAMS[name] for name in "wu"}
    for grads in GRADS:
        rms = np.sqrt(np.mean(np.concatenate([x.ravel() ** 2 for x in expected.values()])))
        expected = {k: (x + PARAMS[k]) / 2 - grads[k] / rms for k, x in expected.items()}
    grads = [{name: x[name] for name in matrices} for x in GRADS]
    result = run(path, Anchored(block_size=4), matrices, grads, "float64")
    assert error(result, expected, PARAMS) < 1e-12


@pytest.mark.parametrize("path", COMPILED)
def test_a_skipped_step_leaves_them_and_a_resume_restores_them(path):
    poisoned = GRADS[0] | {"b": GRADS[0]["b"] * np.nan}
    with start(path, tw.Recipe(DoG(), skip_nonfinite=True), PARAMS) as training:
        for grads in [*GRADS[:2], poisoned, *GRADS[2:4]]:
            training.step(grads)
        halfway, saved = training.params(), training.save()
        training.restart(halfway)
        training.load(saved)
        for grads in GRADS[4:]:
            training.step(grads)
        assert error(training.params(), dog_by_hand(PARAMS, GRADS), PARAMS) < 1e-5


def test_a_copy_of_a_torch_optimiser_keeps_them():
    weight = torch.ones(3, requires_grad=True)
    weight.grad, optimizer = torch.ones(3), tw.torch.Optimizer([weight], DoG())
    optimizer.step()
    twin = copy.deepcopy(optimizer)
    (other,) = twin.param_groups[0]["params"]
    other.grad = weight.grad
    optimizer.step(), twin.step()
    assert torch.equal(weight, other)


def test_state_without_them_is_refused():
    weight = torch.ones(3, requires_grad=True)
    saved = tw.torch.Optimizer([("w", weight)], tw.SGD()).state_dict()
    with pytest.warns(UserWarning, match="matches no parameter"):
        optimizer = tw.torch.Optimizer([("w", weight)], tw.Recipe(tw.SGD(), overrides={"x": DoG()}))
    with pytest.raises(ValueError, match="does not fit the run: it lacks 'dog distance'"):
        optimizer.load_state_dict(saved)


def test_lazy_gradients_cannot_be_summed_over_all_weights():
    with pytest.raises(ValueError, match="lazy=True cannot serve DoG"):
        tw.Recipe(DoG(), lazy=True)


@pytest.mark.parametrize("path", COMPILED)
def test_the_copy_is_of_the_weights_that_the_first_step_finds(path):
    with start(path, DoG(), {name: x + 1 for name, x in PARAMS.items()}) as training:
        saved = training.save()
        training.restart(PARAMS)
        training.load(saved)
        list(map(training.step, GRADS))
        assert error(training.params(), dog_by_hand(PARAMS, GRADS), PARAMS) < 1e-5
