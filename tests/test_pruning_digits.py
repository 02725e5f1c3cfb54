"""One recipe file prunes a network on scikit-learn's digits in each framework."""

import dataclasses
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import talweg as tw

RECIPE = tw.load(Path(__file__).parent / "fixtures/digits.yaml")
WIDTHS, BATCH = (64, 128, 128, 10), 60

rng = np.random.default_rng(0)
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = IMAGES.astype("float32") / 16
TRAIN, TEST = np.split(rng.permutation(len(IMAGES)), [1200])
BATCHES = rng.choice(TRAIN, (RECIPE.schedule.steps, BATCH))
FIRST = [
    (rng.normal(0, inputs**-0.5, (inputs, outputs)).astype("float32"), np.zeros(outputs, "float32"))
    for inputs, outputs in itertools.pairwise(WIDTHS)
]


def forward(layers, x):
    for kernel, bias in layers[:-1]:
        x = (x @ kernel + bias).clip(min=0)
    return x @ layers[-1][0] + layers[-1][1]


def accuracy(layers):
    return 100 * np.mean(forward(layers, IMAGES[TEST]).argmax(1) == LABELS[TEST])


def in_keras(recipe):
    import keras

    dense = [keras.layers.Dense(n, None if n == 10 else "relu") for n in WIDTHS[1:]]
    model = keras.Sequential([keras.Input((64,)), *dense])
    model.set_weights([x for layer in FIRST for x in layer])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tw.keras.Optimizer(recipe), loss, steps_per_execution=100)
    order = BATCHES.ravel()
    model.fit(IMAGES[order], LABELS[order], BATCH, shuffle=False, verbose=0)
    return [layer.get_weights() for layer in dense]


def in_torch(recipe):
    import torch

    linear = [torch.nn.Linear(*kernel.shape) for kernel, _ in FIRST]
    for layer, (kernel, bias) in zip(linear, FIRST, strict=True):
        layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    model = torch.nn.Sequential(linear[0], torch.nn.ReLU(), linear[1], torch.nn.ReLU(), linear[2])
    optimizer = tw.torch.Optimizer(model, recipe)
    for x, y in zip(torch.tensor(IMAGES[BATCHES]), torch.tensor(LABELS[BATCHES]), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return [(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in linear]


def in_jax(recipe):
    import jax
    import optax

    def layers(params):
        return [(layer["kernel"], layer["bias"]) for layer in params.values()]

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(forward(layers(params), x), y).mean()

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = {f"Dense_{i}": {"kernel": k, "bias": b} for i, (k, b) in enumerate(FIRST)}
    optimizer, batches = tw.jax.optimizer(recipe), (IMAGES[BATCHES], LABELS[BATCHES])
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return layers(jax.tree.map(np.asarray, params))


@pytest.mark.parametrize("train", [in_keras, in_torch, in_jax])
def test_gradual_pruning_keeps_the_accuracy_that_one_shot_loses(train):
    dense, gradual = train(dataclasses.replace(RECIPE, prune=None)), train(RECIPE)
    one_shot = [(k * (abs(k) > np.quantile(abs(k), 0.875)), b) for k, b in dense[:-1]] + dense[-1:]
    assert [np.mean(kernel == 0) for kernel, _ in gradual] == [0.875, 0.875, 0]
    assert accuracy(dense) > 96
    assert accuracy(gradual) >= accuracy(dense) - 1.5
    assert accuracy(gradual) > accuracy(one_shot)


def test_the_example(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/prune_digits.py"))
    example["main"](steps=50, sparsities=[0.875], plot=tmp_path / "plot.png")
    _, dense, pruned, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(pruned[3]) < float(dense[3]) / 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
