"""The second workload: an autoregressive model of small patches of colour photographs."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import nn
from torch.nn import functional

import talweg.nn
from talweg.race.transformer import Block
from talweg.race.workload import DATA_LIMIT, Workload, files_in, warn_of_sampling

_TILE = 32
_HOLD_OUT_EVERY = 10
_CHANNELS = 3
_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


class PixelModel(nn.Module):
    """Predicts each intensity of a patch, row by row with the channels in columns.

    A position sees the last row and a bit of intensities directly, and the rest by attention. Its
    256 logits are a Laplace density around a correction to the same channel one pixel back.
    """

    def __init__(self, size: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.size = size
        self.neighbours = nn.Linear((size + 2) * _CHANNELS, width)
        self.position_embedding = nn.Embedding(size * size * _CHANNELS, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2)

    def forward(self, intensities: torch.Tensor) -> torch.Tensor:
        """Logits [batch, n + 1, 256], for each of n intensities and for the one after them."""
        window = self.neighbours.in_features
        seen = functional.pad(intensities - 127.5, (window, 0)).unfold(1, window, 1)
        last = seen[..., -_CHANNELS, None]
        features = torch.cat([(seen[..., 1:] - seen[..., -1:]) / 16, last / 64], -1)
        x = self.neighbours(features) + self.position_embedding.weight[: seen.shape[1]]
        shift, log_sharpness = self.head(self.norm(self.blocks(x))).chunk(2, -1)
        levels = torch.arange(256, device=x.device) - 127.5
        return -(levels - last - 16 * shift).abs() * log_sharpness.exp() / 16


def pixels(
    data: str | Path | None = None,
    *,
    size: int = 8,
    width: int = 64,
    layers: int = 2,
    heads: int = 2,
    batch_size: int = 12,
    validation_batches: int = 12,
) -> Workload:
    """Model patches of an image, of a folder's images, or of the photograph in matplotlib.

    The images are cut into tiles, and every tenth tile is held out.
    """
    source = Path(data or Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))
    files = files_in(source)
    if source.is_dir():
        files = [file for file in files if file.suffix.lower() in _SUFFIXES]
    tiles = _sampled_tiles(files, source)
    if len(tiles) < _HOLD_OUT_EVERY:
        raise ValueError(
            f"{source} has {len(tiles)} tiles of {_TILE}×{_TILE} pixels; "
            f"a race needs {_HOLD_OUT_EVERY} or more"
        )
    held_out = tiles[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY]
    del tiles[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY]
    unseen = _patches(held_out, size, batch_size, seed=0)
    return Workload(
        model=functools.partial(PixelModel, size, width, layers, heads),
        batches=functools.partial(_patches, tiles, size, batch_size),
        loss=_loss,
        validation=[next(unseen) for _ in range(validation_batches)],
        name="pixels",
        metrics=_metrics,
        samples=_samples,
        files=tuple(files),
    )


def _sampled_tiles(files: list[Path], source: Path) -> list[np.ndarray]:
    """All the tiles, or every second, fourth and so on, if there are too many to hold."""
    kept: list[np.ndarray] = []
    seen, every = 0, 1
    for tile in (tile for file in files for tile in _tiles(file)):
        if seen % every == 0:
            kept.append(tile.copy())  # a view would keep its whole image
        if len(kept) * tile.nbytes > DATA_LIMIT:
            kept, every = kept[::2], 2 * every
        seen += 1
    if every > 1:
        warn_of_sampling(source, seen * kept[0].nbytes, len(kept) * kept[0].nbytes)
    return kept


def _tiles(file: Path) -> list[np.ndarray]:
    with file.open("rb") as stream:
        try:
            rgb = _rgb(Image.open(stream))
        except UnidentifiedImageError:
            raise ValueError(f"{file} is not an image") from None
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{file}: {error}") from None
    rows, columns = (range(0, length - _TILE + 1, _TILE) for length in rgb.shape[:2])
    return [rgb[y : y + _TILE, x : x + _TILE] for y in rows for x in columns]


def _rgb(image: Image.Image) -> np.ndarray:
    """Eight bits a channel. Pillow's own conversion would cut deeper greys off at 255."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its values have no known range; save it with 8 or 16 bits a channel")
    return np.asarray(image.convert("RGB"))


def _patches(tiles: list[np.ndarray], size: int, count: int, seed: int) -> Iterator[torch.Tensor]:
    """Batches of random patches, each a sequence of intensities."""
    generator = np.random.default_rng(seed)
    limits = len(tiles), _TILE - size + 1, _TILE - size + 1
    while True:
        corners = generator.integers(limits, size=(count, 3))
        patches = np.stack([tiles[i][y : y + size, x : x + size] for i, y, x in corners])
        yield talweg.nn.channels_to_columns(torch.from_numpy(patches)[..., None]).flatten(1).long()


def _loss(model: nn.Module, intensities: torch.Tensor) -> torch.Tensor:
    logits = model(intensities[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), intensities.flatten())


def _metrics(model: nn.Module, loss: float) -> dict[str, float]:
    rms = talweg.nn.rms(model.parameters())
    return {"bits_per_dim": loss / math.log(2), "parameter_rms": float(rms)}


def _samples(model: nn.Module, count: int = 8) -> np.ndarray:
    assert isinstance(model, PixelModel)
    device = model.head.weight.device
    generator = torch.Generator(device).manual_seed(0)
    drawn = torch.zeros(count, 0, dtype=torch.long, device=device)
    for _ in range(model.position_embedding.num_embeddings):
        drawn = torch.cat([drawn, talweg.nn.sample(model(drawn)[:, -1:], generator)], 1)
    patches = talweg.nn.columns_to_channels(drawn.view(count, model.size, -1, 1), _CHANNELS)
    return patches[..., 0].to("cpu", torch.uint8).numpy()
