"""One MLP and one convolutional net, built in each framework, train to the same weights."""

import functools
from dataclasses import replace

import flax.linen as linen
import jax
import keras
import numpy as np
import optax
import pytest
import torch
from harness import RULES, error, from_channels_last, problem, to_channels_last
from torch import nn

import talweg as tw

SHAPES = {
    "mlp": {"w0": (8, 5), "b0": (8,), "w1": (7, 8), "b1": (7,), "w2": (3, 7), "b2": (3,)},
    "conv": {
        "w0": (8, 2, 3, 3),
        "b0": (8,),
        "w1": (7, 8, 2, 2),
        "b1": (7,),
        "w2": (3, 7),
        "b2": (3,),
    },
}
STEPS, BATCH = 6, 16


def task(kind):
    """Starting weights, and inputs with their channels last."""
    start = {name: x / 3 for name, x in problem(SHAPES[kind], 0)[0].items()}
    rng = np.random.default_rng(1)
    inputs = rng.standard_normal((STEPS * BATCH, *((5,) if kind == "mlp" else (4, 4, 2))))
    return start, inputs, rng.standard_normal((STEPS * BATCH, 3))


def batches(inputs, targets):
    return zip(np.split(inputs, STEPS), np.split(targets, STEPS), strict=True)


def recipe(name):
    rule = replace(RULES[name], block_size=32) if name in ("shampoo", "soap") else RULES[name]
    return tw.Recipe(rule, tw.schedules.Cosine(steps=8), tw.Clip(0.5))


@functools.cache
def in_torch(kind, name):
    start, inputs, targets = task(kind)
    first, second = (
        (nn.Linear(5, 8), nn.Linear(8, 7))
        if kind == "mlp"
        else (nn.Conv2d(2, 8, 3), nn.Conv2d(8, 7, 2))
    )
    model = nn.Sequential(
        first, nn.Tanh(), second, nn.Tanh(), nn.Flatten(), nn.Linear(7, 3)
    ).double()
    for param, x in zip(model.parameters(), start.values(), strict=True):
        param.data = torch.tensor(x)
    optimizer = tw.torch.Optimizer(model, recipe(name))
    for x, y in batches(inputs, targets):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.tensor(x).movedim(-1, 1)), torch.tensor(y)).backward()
        optimizer.step()
    return dict(zip(start, (x.detach().numpy() for x in model.parameters()), strict=True))


def in_flax(kind, name):
    start, inputs, targets = task(kind)
    first, second = (
        (linen.Dense(8), linen.Dense(7))
        if kind == "mlp"
        else (linen.Conv(8, (3, 3), padding="VALID"), linen.Conv(7, (2, 2), padding="VALID"))
    )
    flatten = lambda x: jax.numpy.tanh(x).reshape(len(x), -1)  # noqa: E731
    model = linen.Sequential([first, jax.numpy.tanh, second, flatten, linen.Dense(3)])
    places = {
        key: (f"layers_{2 * int(key[1])}", "kernel" if key[0] == "w" else "bias") for key in start
    }
    transformation = tw.jax.optimizer(recipe(name))

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(lambda p: ((model.apply({"params": p}, x) - y) ** 2).mean())(params)
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64():
        params = {}
        for key, (layer, part) in places.items():
            params.setdefault(layer, {})[part] = jax.numpy.asarray(
                to_channels_last(key, start[key])
            )
        state = transformation.init(params)
        for x, y in batches(inputs, targets):
            params, state = step(params, state, x, y)
    return {key: from_channels_last(key, params[a][b]) for key, (a, b) in places.items()}


def in_keras(kind, name):
    start, inputs, targets = task(kind)
    layers, tanh = keras.layers, {"activation": "tanh", "dtype": "float64"}
    hidden = (
        [layers.Dense(8, **tanh), layers.Dense(7, **tanh)]
        if kind == "mlp"
        else [layers.Conv2D(8, 3, **tanh), layers.Conv2D(7, 2, **tanh)]
    )
    head = [layers.Flatten(dtype="float64"), layers.Dense(3, dtype="float64")]
    model = keras.Sequential([keras.Input(inputs.shape[1:], dtype="float64"), *hidden, *head])
    model.set_weights([to_channels_last(key, x) for key, x in start.items()])
    model.compile(tw.keras.Optimizer(recipe(name)), keras.losses.MeanSquaredError(dtype="float64"))
    model.fit(inputs, targets, BATCH, shuffle=False, verbose=0)
    pairs = zip(start, model.get_weights(), strict=True)
    return {key: from_channels_last(key, x) for key, x in pairs}


@pytest.mark.parametrize("train", [in_flax, in_keras])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mlp", "adamw"),
        ("mlp", "soap"),
        ("conv", "adafactor"),
        ("conv", "shampoo"),
        ("conv", "muon"),
    ],
)
@pytest.mark.sampled
def test_the_same_model_trains_to_the_same_weights(kind, name, train):
    assert error(train(kind, name), in_torch(kind, name), task(kind)[0]) < 1e-6
