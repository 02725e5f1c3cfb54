"""The rules and wrappers beside the libraries that they come from, in all three frameworks."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from harness import COMPILED, error, problem, start

import talweg as tw

PARAMS, NOISE = problem({"vector": (7,), "matrix": (12, 8), "convolution": (6, 5, 3, 2)}, 50)
# A steady part lets Prodigy's rate grow.
GRADS = [{key: x + PARAMS[key] for key, x in noise.items()} for noise in NOISE]
DECAY = {"weight_decay": 0.1}
PRODIGY = {"d0": 1e-3, "d_coef": 0.1, **DECAY}
VARIANT = {"decouple": False, "use_bias_correction": True, "safeguard_warmup": True, "beta3": 0.9}
VARIANT |= {"growth_rate": 1.05, "lr": 0.5, **PRODIGY}
RMSPROP = {"lr": 3e-3, "momentum": 0.8, "centered": True, **DECAY}
ADAGRAD = {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5, **DECAY}
ADEMAMIX = {"lr": 0.01, "t_alpha_beta3": 30, **DECAY}
AMSGRAD = {"lr": 0.01, "betas": (0.9, 0.8), "amsgrad": True}

CASES = {
    "lion": (tw.Lion(0.01, **DECAY), partial(pytorch_optimizer.Lion, lr=0.01, **DECAY)),
    "lamb": (tw.LAMB(0.01, (0.9, 0.99), **DECAY), optax.lamb(0.01, b2=0.99, **DECAY)),
    "rmsprop": (tw.RMSprop(**RMSPROP), partial(torch.optim.RMSprop, **RMSPROP)),
    "adagrad": (tw.Adagrad(**ADAGRAD), partial(torch.optim.Adagrad, **ADAGRAD)),
    "ademamix": (
        tw.AdEMAMix(**ADEMAMIX),
        partial(pytorch_optimizer.AdEMAMix, weight_decouple=True, **ADEMAMIX),
    ),
    "prodigy": (tw.Prodigy(**PRODIGY), partial(prodigyopt.Prodigy, **PRODIGY)),
    "prodigy's options": (tw.Prodigy(**VARIANT), partial(prodigyopt.Prodigy, **VARIANT)),
    "amsgrad": (tw.AdamW(**AMSGRAD), partial(torch.optim.AdamW, **AMSGRAD)),
    "cautious": (
        tw.Cautious(tw.Lion(0.01, **DECAY)),
        partial(pytorch_optimizer.Lion, lr=0.01, cautious=True, **DECAY),
    ),
    "schedule-free adamw": (
        tw.Recipe(
            tw.ScheduleFree(tw.AdamW(0.02, (0, 0.999), **DECAY), r=0.5),
            tw.schedules.Polynomial(steps=9, final=10.0) * 0.1,
        ),
        partial(schedulefree.AdamWScheduleFree, lr=0.02, warmup_steps=10, r=0.5, **DECAY),
    ),
    "schedule-free sgd": (
        tw.ScheduleFree(tw.SGD(0.02, **DECAY), interpolation=0.8),
        partial(schedulefree.SGDScheduleFree, lr=0.02, momentum=0.8, **DECAY),
    ),
}


@functools.cache
def original(name):
    """The final weights, and those to evaluate if they are others."""
    make = CASES[name][1]
    if isinstance(make, optax.GradientTransformation):
        values = jax.tree.map(jnp.float32, PARAMS)
        state, update = make.init(values), jax.jit(make.update)
        for grads in GRADS:
            updates, state = update(jax.tree.map(jnp.float32, grads), state, values)
            values = optax.apply_updates(values, updates)
        return jax.tree.map(np.float64, values), None
    values = {key: torch.tensor(x, dtype=torch.float32) for key, x in PARAMS.items()}
    optimizer = make(list(values.values()))
    getattr(optimizer, "train", list)()
    for grads in GRADS:
        for key, x in values.items():
            x.grad = torch.tensor(grads[key], dtype=torch.float32)
        optimizer.step()
    trained = {key: x.double().numpy() for key, x in values.items()}
    if not hasattr(optimizer, "eval"):
        return trained, None
    optimizer.eval()
    return trained, {key: x.double().numpy() for key, x in values.items()}


@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_fifty_steps_in_float32_follow_the_original(name, path):
    trained, evaluated = original(name)
    with start(path, CASES[name][0], PARAMS) as training:
        list(map(training.step, GRADS))
        assert error(training.params(), trained, PARAMS) < 1e-5
        if evaluated:
            assert error(training.averaged(), evaluated, PARAMS) < 1e-5


def test_prodigy_finds_the_originals_rate_from_its_default_start():
    """In float64, since float32 rounds away a tenth of its first steps."""
    weights = [torch.tensor(PARAMS["matrix"], requires_grad=True) for _ in range(2)]
    theirs, ours = prodigyopt.Prodigy(weights[:1]), tw.torch.Optimizer(weights[1:], tw.Prodigy())
    for _ in range(50):
        for weight, optimizer in zip(weights, (theirs, ours), strict=True):
            weight.grad = weight.detach() ** 3
            optimizer.step()
    assert theirs.param_groups[0]["d"] > 0.01
    assert ours.stats()["run"]["prodigy d"] == pytest.approx(theirs.param_groups[0]["d"])
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("safeguard", [False, True])
def test_prodigy_follows_the_original_through_a_warm_up_from_zero(safeguard):
    weights = [torch.tensor(PARAMS["matrix"], requires_grad=True) for _ in range(2)]
    warmup, options = tw.schedules.Warmup(10), {"safeguard_warmup": safeguard}
    theirs = prodigyopt.Prodigy(weights[:1], **options)
    ours = tw.torch.Optimizer(weights[1:], tw.Recipe(tw.Prodigy(**options), warmup))
    for step in range(50):
        theirs.param_groups[0]["lr"] = warmup(step)
        for weight, optimizer in zip(weights, (theirs, ours), strict=True):
            weight.grad = weight.detach() ** 3
            optimizer.step()
    assert theirs.param_groups[0]["d"] > 1e-3
    torch.testing.assert_close(*weights)


def test_schedule_free_muon_follows_the_original_wrapper_around_ours():
    weights = [torch.tensor(PARAMS["matrix"], requires_grad=True) for _ in range(2)]
    inner = tw.torch.Optimizer([("w", weights[0])], muon := tw.Muon(0.05))
    theirs = schedulefree.ScheduleFreeWrapperReference(inner)
    ours = tw.torch.Optimizer([("w", weights[1])], tw.ScheduleFree(muon))
    theirs.train()
    for grads in GRADS:
        for weight, optimizer in zip(weights, (theirs, ours), strict=True):
            weight.grad = torch.tensor(grads["matrix"])
            optimizer.step()
    torch.testing.assert_close(*weights)
    theirs.eval()
    with ours.averaged():
        torch.testing.assert_close(*weights)


def test_a_gradient_through_adams_steps_is_finite_with_eps_root():
    """One input is dead, so its second moment is 0, where the root has no derivative."""
    inputs = np.random.default_rng(0).standard_normal((8, 4)) * [1, 1, 1, 0]

    def after_three_steps(scale, eps_root=1e-12):
        loss = lambda w: jnp.square(inputs @ w - 1).mean()  # noqa: E731
        tx, w = tw.jax.optimizer(tw.Adam(0.01, eps_root=eps_root)), scale * jnp.arange(1.0, 5)
        state = tx.init(w)
        for _ in range(3):
            updates, state = tx.update(jax.grad(loss)(w), state, w)
            w += updates
        return loss(w)

    with jax.enable_x64(True):
        central = (after_three_steps(1 + 1e-6) - after_three_steps(1 - 1e-6)) / 2e-6
        assert float(jax.grad(after_three_steps)(1.0)) == pytest.approx(float(central), rel=1e-6)
        assert np.isnan(jax.grad(after_three_steps)(1.0, 0.0))
