"""Averages of the weights, beside torch's `AveragedModel`, and their swap for the weights."""

import copy
import functools
from dataclasses import replace

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from harness import COMPILED, RULES, error, problem, start
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_helpers import Tied, assert_identical, loss_of, snapshot, through_a_file, tokens, train

import talweg as tw

PARAMS, FULL = problem({"w": (6, 9), "conv": (6, 3, 2, 2), "b": (5,)}, steps=9)
GRADS = [{k: x for k, x in grads.items() if k != "b" or i % 3 == 1} for i, grads in enumerate(FULL)]
EMA = tw.Recipe(RULES["adamw"], average=tw.Average(0.8))
FREE = tw.Recipe(tw.ScheduleFree(RULES["adamw"]))
both_kinds = pytest.mark.parametrize("recipe", [EMA, FREE], ids=["average", "schedule-free"])

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@functools.cache
def by_torch(recipe):
    """`AveragedModel`, on the weights of a run that keeps no average."""
    decay, first = recipe.average.decay, recipe.average.start
    model = torch.nn.ParameterDict({key: torch.tensor(x) for key, x in PARAMS.items()})
    averaged = AveragedModel(model, multi_avg_fn=decay and get_ema_multi_avg_fn(decay))
    with start("numpy", replace(recipe, average=None), PARAMS, "float64") as training:
        for step, grads in enumerate(GRADS):
            training.step(grads)
            model.load_state_dict({key: torch.tensor(x) for key, x in training.params().items()})
            if step >= first:
                averaged.update_parameters(model)
        return training.params(), {k: x.detach().numpy() for k, x in averaged.module.items()}


@pytest.mark.parametrize("path", ["numpy", *COMPILED, "torch-eager"])
@pytest.mark.parametrize(
    ("name", "average"),
    [
        ("adamw", tw.Average(0.8)),
        ("muon", tw.Average(start=3)),
        ("adafactor", tw.Average(0.5, start=2)),
    ],
)
@pytest.mark.sampled
def test_it_follows_averaged_model_skips_a_nan_and_resumes(name, average, path):
    recipe = tw.Recipe(RULES[name], skip_nonfinite=True, average=average)
    weights, expected = by_torch(recipe)
    with start(path, recipe, PARAMS) as training:
        np.testing.assert_equal(training.averaged(), PARAMS)
        for grads in [*GRADS[:4], GRADS[0] | {"w": GRADS[0]["w"] * np.nan}, GRADS[4]]:
            training.step(grads)
            training.averaged()  # which must leave no trace
        if path != "numpy":
            halfway, saved = training.params(), training.save()
            training.restart(halfway)
            training.load(saved)
        list(map(training.step, GRADS[5:]))
        assert error(training.averaged(), expected, PARAMS) < 1e-4
        assert error(training.params(), weights, PARAMS) < 1e-4


@both_kinds
@pytest.mark.parametrize("path", COMPILED)
def test_the_average_has_the_zeros_of_the_pruned_weights(recipe, path):
    recipe = replace(recipe, prune=tw.Prune(tw.schedules.SparsityRamp(final=0.6, end=6), every=2))
    with start(path, recipe, PARAMS) as training, start("numpy", recipe, PARAMS) as reference:
        for grads in FULL:
            training.step(grads), reference.step(grads)
            averaged = training.averaged()
            np.testing.assert_equal(averaged["w"] == 0, training.params()["w"] == 0)
        assert (averaged["w"] == 0).sum() == round(0.6 * 54)
        assert error(averaged, reference.averaged(), PARAMS) < 1e-5


@pytest.mark.parametrize("path", COMPILED)
def test_half_precision_weights_are_averaged_in_float32(path):
    """In bfloat16, an average that moves a hundredth of the way would stand still."""
    recipe = tw.Recipe(tw.SGD(1.0), average=tw.Average(0.99))
    grads = [{"b": np.full(3, x)} for x in [0.0, -0.125, *[0.0] * 68]]
    with start(path, recipe, {"b": np.ones(3)}, "bfloat16") as training:
        list(map(training.step, grads))
        assert training.averaged()["b"].tolist() == [1.0625] * 3


@both_kinds
def test_the_weights_always_come_back_and_nothing_else_happens_meanwhile(recipe):
    optimizer = tw.torch.Optimizer(model := Tied(), recipe)
    train(model, optimizer, range(3))
    before, saved = snapshot(optimizer), through_a_file(optimizer.state_dict())
    refused = [optimizer.step, optimizer.state_dict, lambda: copy.deepcopy(optimizer)]
    with pytest.raises(KeyboardInterrupt), optimizer.averaged():
        inside = model.branch.weight.detach().clone()
        with optimizer.averaged():
            assert torch.equal(model.branch.weight, inside)
        for call in [*refused, lambda: optimizer.load_state_dict(saved)]:
            with pytest.raises(RuntimeError, match="while the averaged weights are swapped in"):
                call()
        raise KeyboardInterrupt
    assert not torch.equal(model.branch.weight, inside)
    assert_identical(snapshot(optimizer), before)
    optimizer.step()


def test_autocast_keeps_no_copy_of_the_other_weights():
    optimizer = tw.torch.Optimizer(model := Tied(), EMA)
    train(model, optimizer, range(5))
    with torch.autocast("cpu"):
        before = model.branch(torch.eye(6))
        with optimizer.averaged():
            assert not torch.equal(model.branch(torch.eye(6)), before)
        assert torch.equal(model.branch(torch.eye(6)), before)


@both_kinds
def test_in_backward_averages_alike_and_refuses_a_backward_pass_while_swapped(recipe):
    runs = [
        (model := Tied(), tw.torch.Optimizer(model, recipe, in_backward=x)) for x in (False, True)
    ]
    for each in runs:
        train(*each, range(5), branch=lambda step: step % 2)
    with pytest.raises(RuntimeError, match="swapped in"), runs[1][1].averaged():
        loss_of(model, tokens(0)).backward()
    assert_identical(*(snapshot(optimizer) for _, optimizer in runs))


@pytest.mark.parametrize("path", COMPILED)
def test_without_an_average_there_is_nothing_to_swap_in(path):
    with start(path, tw.SGD(), PARAMS) as training, pytest.raises(ValueError, match="no averaged"):
        training.averaged()


@pytest.mark.parametrize("path", ["torch-fused", "jax-jit"])
def test_state_without_an_average_is_refused(path):
    with start(path, RULES["adamw"], PARAMS) as theirs, start(path, EMA, PARAMS) as ours:
        theirs.step(FULL[0])
        with pytest.raises(ValueError, match="lacks 'weight_average'"):
            ours.load(theirs.save()) if path != "jax-jit" else setattr(ours, "state", theirs.state)
            ours.step(FULL[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.Average(1.0), r"decay must be in \[0, 1\)"),
        (lambda: replace(EMA, average=0.99), "average must be a Average"),
        (lambda: replace(EMA, lazy=True), "lazy=True cannot serve an average"),
        (lambda: replace(FREE, average=tw.Average()), "has an average of its own"),
        (lambda: tw.keras.Optimizer(EMA, use_ema=True), "drop use_ema"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@both_kinds
def test_jax_finds_it_in_a_chain_under_jit_and_optax_finds_it_among_the_mirrored_trees(recipe):
    params = jax.tree.map(jax.numpy.float32, PARAMS)
    tx = optax.chain(optax.scale(1.0), tw.jax.optimizer(recipe))
    state = tx.init(params)
    for grads in FULL:
        updates, state = tx.update(jax.tree.map(np.float32, grads), state, params)
        params = optax.apply_updates(params, updates)
    with start("numpy", recipe, PARAMS) as reference:
        list(map(reference.step, FULL))
        assert error(jax.jit(tw.jax.averaged)(state, params), reference.averaged(), PARAMS) < 1e-4
    seen = []
    optax.tree.map_params(tx, seen.append, state)
    assert len(seen) == 3 * len(PARAMS)


def test_the_preset_keeps_the_average_that_keras_does():
    theirs, weight = keras.optimizers.SGD(use_ema=True), keras.Variable(np.float32(PARAMS["b"]))
    for grads in FULL:
        theirs.apply([keras.ops.convert_to_tensor(grads["b"], "float32")], [weight])
    theirs.finalize_variable_values([weight])
    with start("numpy", tw.preset("keras.sgd", use_ema=True), PARAMS) as ours:
        list(map(ours.step, FULL))
        np.testing.assert_allclose(ours.averaged()["b"], weight.numpy(), atol=1e-6)
