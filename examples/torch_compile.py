"""A model under torch.compile. Leave the optimiser out of it: its step is fused already."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import talweg as tw

RECIPE = tw.Recipe(
    tw.Muon(lr=5e-2),
    schedule=tw.schedules.Cosine(steps=30, warmup=3),
    clip=tw.Clip(norm=1.0),
    overrides={"0.bias": tw.SGD(lr=0.1)},  # names are those of the model as it was written
)


def loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def train(compile=torch.compile):
    """Return the loss at each step."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    model = compile(nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10)))
    step = tw.torch.train_step(loss, model, tw.torch.Optimizer(model, RECIPE))
    return [step((images.float() / 16, labels))[0].item() for _ in range(30)]


if __name__ == "__main__":
    losses = train()
    print(f"loss {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
