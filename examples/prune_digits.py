"""Prunes a small network on scikit-learn's digits: gradually, and in one shot after training.

    python examples/prune_digits.py

It prints each model's accuracy and compressed size, and plots accuracy against sparsity.
"""

import copy
import io
import zlib

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import talweg as tw

STEPS, BATCH = 1200, 64
SPARSITIES = [0.5, 0.75, 0.875, 0.95, 0.975]

images, labels = load_digits(return_X_y=True)
parts = train_test_split(images.astype("float32") / 16, labels, test_size=0.3, random_state=0)
train_x, test_x, train_y, test_y = map(torch.tensor, parts)


def train(prune, steps):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    recipe = tw.Recipe(tw.AdamW(lr=1e-2), tw.schedules.Cosine(steps), prune=prune)
    optimizer = tw.torch.Optimizer(model, recipe)
    for batch in torch.randint(len(train_x), (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train_x[batch]), train_y[batch]).backward()
        optimizer.step()
    return model


def pruned_gradually(sparsity, steps):
    ramp = tw.schedules.SparsityRamp(final=sparsity, begin=steps // 10, end=steps * 6 // 10)
    return train(tw.Prune(ramp, every=20), steps)


def pruned_in_one_shot(dense, sparsity):
    model = copy.deepcopy(dense)
    tw.torch.Pruner(model, tw.Prune(sparsity)).step()
    return model


def accuracy(model):
    return 100 * (model(test_x).argmax(1) == test_y).float().mean().item()


def compressed_kib(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return len(zlib.compress(file.getvalue())) / 1024


def main(steps=STEPS, sparsities=SPARSITIES, plot="prune_digits.png"):
    dense = train(None, steps)
    models = {0.0: dense} | {share: pruned_gradually(share, steps) for share in sparsities}
    gradual = [accuracy(model) for model in models.values()]
    one_shot = [accuracy(pruned_in_one_shot(dense, share)) for share in models]

    print("sparsity  gradual  one shot  compressed size")
    for (share, model), ours, other in zip(models.items(), gradual, one_shot, strict=True):
        print(f"{share:8.1%} {ours:7.1f}% {other:8.1f}% {compressed_kib(model):12.1f} KiB")

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    ticks = [f"{share:.1%}" for share in models]
    axes.plot(ticks, gradual, "o-", label="pruned gradually")
    axes.plot(ticks, one_shot, "s--", label="pruned in one shot")
    axes.set(xlabel="sparsity of the hidden layers", ylabel="test accuracy (%)")
    axes.legend()
    figure.savefig(plot, dpi=150)
    print(f"wrote {plot}")


if __name__ == "__main__":
    main()
