"""A perceptron that learns a smooth function from large batches: where a robot arm ends."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

from talweg.race.workload import VALIDATION_SEED, Workload

_JOINTS = 8
_NOISE = 0.01


def regression(
    *, width: int = 128, layers: int = 3, batch_size: int = 1024, validation_batches: int = 8
) -> Workload:
    """Predict the tip of an arm from the angles of its eight joints. Every batch is new."""
    held_out = _poses(batch_size, VALIDATION_SEED)
    return Workload(
        model=functools.partial(_perceptron, width, layers),
        batches=functools.partial(_poses, batch_size),
        loss=lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
        validation=itertools.islice(held_out, validation_batches),
        name="regression",
    )


def _perceptron(width: int, layers: int) -> nn.Module:
    sizes = itertools.pairwise([_JOINTS] + layers * [width])
    hidden = [part for pair in sizes for part in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(width, 3))


def _poses(count: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Angles within a quarter turn either way, and the tip's place with a little noise."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        angles = (torch.rand(count, _JOINTS, generator=generator) - 0.5) * math.pi
        yield angles, _tip(angles) + _NOISE * torch.randn(count, 3, generator=generator)


def _tip(angles: torch.Tensor) -> torch.Tensor:
    """From the tip inwards, each joint turns the rest of the arm, about z and y in turn."""
    x = y = z = torch.zeros(len(angles))
    for cos, sin in zip(angles.cos().T, angles.sin().T, strict=True):
        x = x + 0.5  # the length of a link
        x, y, z = x * cos - y * sin, z, x * sin + y * cos
    return torch.stack([x, y, z], 1)
