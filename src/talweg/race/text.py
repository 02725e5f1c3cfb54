"""The default workload: a byte-level transformer on text."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from talweg.race.transformer import Transformer, next_byte_loss
from talweg.race.workload import Workload

_PAGE_BYTES = 2048
_HOLD_OUT_EVERY = 10


def text(
    data: str | Path | None = None,
    *,
    width: int = 128,
    layers: int = 2,
    heads: int = 4,
    context: int = 64,
    batch_size: int = 32,
    validation_batches: int = 12,
) -> Workload:
    """Predict the next byte of a file, of a folder's files, or of Python's standard library.

    The text is cut into pages, and every tenth page is held out.
    """
    content = _read(data)
    needed = _HOLD_OUT_EVERY * 2 * context
    if len(content) < needed:
        raise ValueError(f"{data} has {len(content)} bytes of text; a race needs {needed} or more")
    page = min(max(_PAGE_BYTES, 2 * context), len(content) // _HOLD_OUT_EVERY)
    pages = torch.frombuffer(content, dtype=torch.uint8).unfold(0, page, page)
    held_out = torch.arange(1, len(pages) + 1) % _HOLD_OUT_EVERY == 0
    windows = pages[~held_out].unfold(1, context + 1, 1)

    def batches(seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        while True:
            rows = torch.randint(windows.shape[0], (batch_size,), generator=generator)
            offsets = torch.randint(windows.shape[1], (batch_size,), generator=generator)
            yield windows[rows, offsets].long()

    unseen = pages[held_out].unfold(1, context + 1, context).flatten(0, 1)
    count = min(len(unseen), validation_batches * batch_size)
    spread = unseen[torch.arange(count) * len(unseen) // count].long()
    return Workload(
        model=functools.partial(Transformer, width, layers, heads, context),
        batches=batches,
        loss=next_byte_loss,
        validation=spread.split(batch_size) if count % batch_size == 0 else [spread],
        name="text",
    )


def _read(data: str | Path | None) -> bytearray:
    if data is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    else:
        files = files_in(Path(data))
    return bytearray().join(file.read_bytes() for file in files)


def files_in(path: Path) -> list[Path]:
    """The file itself, or all the files under a folder that are not hidden, in order."""
    if not path.is_dir():
        return [path]
    found = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [f for f in found if not any(part[0] == "." for part in f.relative_to(path).parts)]
