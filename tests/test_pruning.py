"""Pruning as a phase of the step, and torch's pruner for other people's optimisers."""

import copy
import io

import numpy as np
import pytest
import torch
from harness import COMPILED, RULES, error, problem, run, start
from torch import nn

import talweg as tw
from talweg.schedules import SparsityRamp

RAMP = SparsityRamp(final=0.7, begin=1, end=8)
PRUNE = tw.Prune(RAMP, every=3)  # masks are chosen at steps 1, 4, 7 and 8
PARAMS, GRADS = problem({"matrix": (7, 9), "kernel": (4, 3, 2, 2), "bias": (7,)}, 11)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_counts(path, rule):
    with start(path, tw.Recipe(rule, prune=PRUNE), PARAMS) as training:
        zeros = {name: np.zeros(x.shape, bool) for name, x in PARAMS.items()}
        for grad, chosen_at in zip(GRADS, [0, 1, 1, 1, 4, 4, 4, 7, 8, 8, 8], strict=True):
            training.step(grad)
            for name, x in training.params().items():
                sparsity = 0 if name == "bias" else RAMP(chosen_at)
                assert np.count_nonzero(x) == round(x.size * (1 - sparsity))
                assert not x[zeros[name]].any()
                zeros[name] = x == 0
        assert training.stats()["sparsity"] == pytest.approx(1 - (19 + 14) / (63 + 48))
        return training.params()


@pytest.mark.parametrize("name", RULES)
def test_counts_and_zeros_are_exact_after_every_step_of_every_rule(name):
    assert (
        error(check_counts("torch-eager", RULES[name]), check_counts("numpy", RULES[name]), PARAMS)
        < 1e-2
    )


@pytest.mark.parametrize("path", COMPILED)
def test_every_framework_prunes_alike(path):
    result, expected = (check_counts(x, RULES["adamw"]) for x in (path, "numpy"))
    assert error(result, expected, PARAMS) < 1e-5


@pytest.mark.parametrize("name", RULES)
def test_a_run_resumes_in_mid_ramp(name):
    recipe = tw.Recipe(RULES[name], prune=PRUNE)
    with start("torch-eager", recipe, PARAMS) as first:
        for grad in GRADS[:6]:
            first.step(grad)
        with start("torch-eager", recipe, first.params()) as second:
            second.load(first.save())
            for grad in GRADS[6:]:
                first.step(grad)
                second.step(grad)
                np.testing.assert_equal(second.params(), first.params())


def test_the_moments_of_pruned_weights_go_on():
    sparsity = tw.schedules.PiecewiseConstant([2], [1.0, 0.0])
    recipe = tw.Recipe(tw.SGD(lr=1, momentum=0.5), prune=tw.Prune(sparsity, every=1))
    ones = {"w": np.ones((2, 2))}
    assert (run("numpy", recipe, ones, [ones] * 4)["w"] == -(1 + 0.5 + 0.25 + 0.125)).all()


# torch's pruner


def network():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(9, 8), "conv": nn.Conv1d(8, 4, 3), "mix": nn.Linear(8, 6)}
    return nn.ModuleDict(layers | {"out": nn.Linear(6, 2)}).double()


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for x in model.parameters():
            x.grad = torch.randn(x.shape, generator=generator, dtype=x.dtype)
        optimizer.step()


def pruned_names(model):
    return [name for name, x in model.named_parameters() if (x == 0).any()]


@pytest.mark.parametrize(
    "prune",
    [PRUNE, tw.Prune(RAMP, 3, "global", block=(2, 2)), tw.Prune(pattern=(2, 4), every=4)],
    ids=["tensor", "global blocks", "2:4"],
)
def test_the_pruner_does_what_the_recipe_does(prune):
    ours, theirs = network(), network()
    optimizer = tw.torch.Optimizer(ours, tw.Recipe(tw.AdamW(0.1), prune=prune), fused=False)
    foreign = torch.optim.AdamW(theirs.parameters(), 0.1)
    pruner = tw.torch.Pruner(theirs, prune, foreign)
    for step in range(10):
        train(ours, optimizer, [step])
        train(theirs, foreign, [step])
        torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=1e-9, atol=0)
    assert pruned_names(theirs) == ["conv.weight", "mix.weight"]
    assert pruner.stats().items() <= optimizer.stats().items()

    for source in (optimizer, pruner, theirs):
        sparse = tw.torch.to_sparse(source)
        assert list(sparse) == pruned_names(theirs)
        for name, x in sparse.items():
            assert len(x.values()) == theirs.get_parameter(name).count_nonzero()
            torch.testing.assert_close(x.to_dense(), theirs.get_parameter(name))


def test_the_pruner_resumes_in_mid_ramp():
    models = [network(), network()]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in models]
    pruners = [tw.torch.Pruner(m, PRUNE, o) for m, o in zip(models, optimizers, strict=True)]
    train(models[0], optimizers[0], range(6))
    for first, second in (models, optimizers, pruners):
        second.load_state_dict(through_a_file(first.state_dict()))
    for step in range(6, 10):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, [step])
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_state_that_does_not_fit_is_refused_whole():
    pruner = tw.torch.Pruner(network(), tw.Prune(0.5))
    pruner.step()
    before, good = pruner.stats(), tw.torch.Pruner(network(), PRUNE).state_dict()
    for change, message in [
        ({"version": 3}, "format version 3"),
        ({"masks": {"conv.weight": good["masks"]["conv.weight"]}}, "mix.weight"),
        ({"masks": good["masks"] | {"mix.weight": torch.ones(8, 6) > 0}}, r"mix.weight.*\(8, 6\)"),
        ({"masks": good["masks"] | {"out.weight": torch.ones(2, 6) > 0}}, "out.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            pruner.load_state_dict(good | change)
        assert pruner.stats() == before


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_does_not_count(fused):
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    pruner = tw.torch.Pruner(model, tw.Prune(0.5), optimizer)
    for value, steps, kept in [(torch.inf, 0, 16), (1.0, 1, 8)]:
        optimizer.zero_grad()
        scaler.scale(model(torch.full((4,), value)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (pruner.stats()["step"], model.weight.count_nonzero()) == (steps, kept)


def test_a_removed_pruner_lets_the_weights_grow_back():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = tw.torch.Pruner(model, tw.Prune(0.5, include="out.*weight"), optimizer)
    with pytest.raises(RuntimeError, match="steps with its optimiser"):
        pruner.step()
    train(model, optimizer, [0, 1])
    assert pruned_names(model) == ["out.weight"]
    pruner.remove()
    train(model, optimizer, [2])
    assert pruned_names(model) == []


def test_a_tied_weight_has_one_mask():
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)})
    model.head.weight = model.embed.weight
    pruner = tw.torch.Pruner(model, tw.Prune(0.5, include="head.weight"))
    pruner.step()
    assert pruner.stats()["sparsity_by_tensor"] == {"embed.weight": 0.5}


def test_layouts_say_which_axis_holds_the_inputs():
    model = nn.ParameterDict({"w": torch.randn(8, 3).bfloat16()})
    tw.torch.Pruner(model, tw.Prune(pattern=(1, 4)), layouts={"w": "io"}).step()
    assert (model["w"].reshape(2, 4, 3).count_nonzero(1) == 1).all()


@pytest.mark.parametrize(
    "build", [tw.torch.Pruner, lambda m, p: tw.torch.Optimizer(m, tw.Recipe(tw.SGD(), prune=p))]
)
@pytest.mark.parametrize(
    ("prune", "message"),
    [
        (tw.Prune(0.5, include="mix.wieght"), "matches no parameter; did you mean 'mix.weight'"),
        (tw.Prune(0.5, exclude="*"), "no parameter is left to prune"),
        (tw.Prune(pattern=(2, 4), include="*weight"), "multiple of 4 inputs, but 'out.weight'"),
        (0.5, "must be a Prune"),
    ],
)
def test_a_fault_is_found_before_any_weight_is_touched(build, prune, message):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        build(model, prune)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_nothing_to_export():
    for source in (network(), tw.torch.Optimizer(network(), tw.SGD())):
        with pytest.raises(ValueError, match="nothing is pruned"):
            tw.torch.to_sparse(source)


def half_zero(x, seed):
    """Zeros that magnitude would not have chosen."""
    return x * (np.random.default_rng(seed).permutation(x.size).reshape(x.shape) % 2)


SPARSE, PUSHES = problem({"first": (8, 8), "second": (8, 8), "blank": (8, 8)}, 4, scale=5)
SPARSE = {"first": half_zero(SPARSE["first"], 0), "second": half_zero(SPARSE["second"], 1)} | {
    "blank": np.zeros((8, 8))
}


@pytest.mark.parametrize("path", ["numpy", *COMPILED])
@pytest.mark.parametrize(
    ("prune", "held"),
    [
        (tw.Prune(0.5), 64),
        (tw.Prune(0.25), 32),
        (tw.Prune(1 / 3, scope="global"), 64),
        (tw.Prune(SparsityRamp(initial=0.5, final=0.75, begin=9, end=12)), 64),
        (tw.Prune(SparsityRamp(final=0.75, begin=9, end=12)), 0),
    ],
)
def test_a_sparse_model_keeps_as_many_zeros_as_are_asked_and_a_blank_layer_learns(
    path, prune, held
):
    result = run(path, tw.Recipe(tw.SGD(1.0), prune=prune), SPARSE, PUSHES)
    zeros = {name: result[name] == 0 for name in ("first", "second")}
    assert sum(x.sum() for x in zeros.values()) == held
    assert not any(SPARSE[name][x].any() for name, x in zeros.items())
    assert np.count_nonzero(result["blank"]) >= 32


@pytest.mark.parametrize("attached", [True, False])
def test_a_pruner_keeps_the_zeros_that_came_in(attached):
    weight = torch.tensor(SPARSE["first"], requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    pruner = tw.torch.Pruner([("w", weight)], tw.Prune(0.5), optimizer if attached else None)
    for grads in PUSHES:
        weight.grad = torch.tensor(grads["first"])
        optimizer.step()
        attached or pruner.step()
    np.testing.assert_array_equal(weight == 0, SPARSE["first"] == 0)


@pytest.mark.parametrize("by_recipe", [True, False])
def test_stats_and_the_export_follow_weights_that_were_loaded(by_recipe):
    weight, prune = torch.tensor(PARAMS["matrix"], requires_grad=True), tw.Prune(0.9)
    named, weight.grad = [("w", weight)], torch.ones_like(weight)
    if by_recipe:
        source = tw.torch.Optimizer(named, tw.Recipe(tw.SGD(), prune=prune))
    else:
        source = tw.torch.Pruner(named, prune)
    source.step()
    weight.data.copy_(torch.tensor(half_zero(PARAMS["matrix"], 0)))
    assert source.stats()["sparsity"] == pytest.approx(32 / 63)
    assert torch.equal(tw.torch.to_sparse(source)["w"].to_dense(), weight)


def test_in_jax_they_follow_the_weights_that_are_given():
    with start("jax-jit", tw.Recipe(tw.SGD(), prune=tw.Prune(0.9)), PARAMS) as training:
        training.step(GRADS[0])
    earlier = training.values | {"matrix": np.float32(half_zero(PARAMS["matrix"], 0).T)}
    by_tensor = tw.jax.stats(training.state, earlier)["sparsity_by_tensor"]
    assert by_tensor["matrix"] == pytest.approx(32 / 63)
    exported = tw.jax.to_sparse(earlier, training.state)["matrix"]
    np.testing.assert_array_equal(exported.todense(), earlier["matrix"])
