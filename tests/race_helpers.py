"""A tiny workload for the tests of the race."""

import itertools

import torch
from torch import nn

from talweg.race import Workload


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        x = torch.randn(16, 4, generator=generator)
        yield x, 3 * x[:, :1] - x[:, 1:2]


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


TASK = Workload(model, batches, loss, itertools.islice(batches(99), 2))
