"""A convolutional classifier with batch norm, which reads distorted letters and digits."""

import functools
import itertools
import string
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional

from talweg.race.workload import VALIDATION_SEED, Workload

_CHARACTERS = string.digits + string.ascii_letters
_FONTS = ("DejaVuS*", "STIXGeneral*", "cm[bst][1st]*", "cmr10*", "cmmi10*")
_DRAWN, _SIDE = 32, 16
_DISTORTION, _NOISE = 0.15, 0.2


def conv(*, width: int = 16, batch_size: int = 64, validation_batches: int = 48) -> Workload:
    """Name a character in one of matplotlib's fonts. Every image has a distortion of its own."""
    images = functools.partial(_distorted, _glyphs(), batch_size)
    return Workload(
        model=functools.partial(_classifier, width),
        batches=images,
        loss=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        validation=itertools.islice(images(VALIDATION_SEED), validation_batches),
        name="conv",
    )


def _classifier(width: int) -> nn.Module:
    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        stage(1, width, 1),
        stage(width, 2 * width, 2),
        stage(2 * width, 2 * width, 1),
        stage(2 * width, 4 * width, 2),
        stage(4 * width, 4 * width, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, len(_CHARACTERS)),
    )


def _glyphs() -> torch.Tensor:
    """Each character in each font, as [characters, fonts, 1, side, side] from 0 to 1."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = sorted(x for pattern in _FONTS for x in folder.glob(pattern) if "Display" not in x.name)
    if not files:
        raise ValueError(f"the conv workload draws with matplotlib's fonts, and {folder} has none")
    fonts = [ImageFont.truetype(file, 0.75 * _DRAWN) for file in files]

    def draw(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
        image = Image.new("L", (_DRAWN, _DRAWN))
        ImageDraw.Draw(image).text((_DRAWN / 2, _DRAWN / 2), character, 255, font, anchor="mm")
        return np.asarray(image)

    drawn = np.array([[draw(character, font) for font in fonts] for character in _CHARACTERS])
    return torch.from_numpy(drawn)[:, :, None] / 255


def _distorted(
    glyphs: torch.Tensor, count: int, seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Batches of glyphs under a random affine map and noise, with their labels."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        labels, fonts = (torch.randint(n, (count,), generator=generator) for n in glyphs.shape[:2])
        maps = torch.eye(2, 3) + _DISTORTION * torch.randn(count, 2, 3, generator=generator)
        grid = functional.affine_grid(maps, [count, 1, _SIDE, _SIDE], align_corners=False)
        images = functional.grid_sample(glyphs[labels, fonts], grid, align_corners=False)
        yield images + _NOISE * torch.randn(images.shape, generator=generator), labels
