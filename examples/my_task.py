"""Race optimisers on a model of your own: talweg race --workload examples/my_task.py:make"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from talweg.race import Workload, race, report


def model():
    return nn.Sequential(
        nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )


def loss(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def make():
    """Fit a wavy function of 16 numbers. With `--data PATH`, this is called with the path."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(9216, 16, generator=generator)
    mix = torch.randn(16, 4, generator=generator) / 4
    targets = (inputs @ mix).sin().sum(1, keepdim=True)
    training = TensorDataset(inputs[1024:], targets[1024:])
    return Workload(
        model=model,
        batches=DataLoader(training, batch_size=64, shuffle=True),
        loss=loss,
        validation=[(inputs[:1024], targets[:1024])],
        name="waves",
    )


if __name__ == "__main__":
    report(race(["soap", "muon", torch.optim.RMSprop], make(), steps=300))
