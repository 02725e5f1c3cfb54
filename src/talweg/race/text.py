"""The default workload: a byte-level transformer on text."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from talweg.race.transformer import Transformer, next_byte_loss
from talweg.race.workload import Workload, files_in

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
    files = _read(data)
    content = bytearray().join(files.values())
    needed = _HOLD_OUT_EVERY * 2 * context
    if len(content) < needed:
        source = data or "the standard library"
        raise ValueError(f"{source} has {len(content)} bytes of text; a race needs {needed} or more")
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
    size = min(batch_size, len(unseen))
    count = size * min(len(unseen) // size, validation_batches)
    spread = unseen[torch.arange(count) * len(unseen) // count].long()
    return Workload(
        model=functools.partial(Transformer, width, layers, heads, context),
        batches=batches,
        loss=next_byte_loss,
        validation=spread.split(size),
        name="text",
        files=tuple(files),
    )


def _read(data: str | Path | None) -> dict[Path, bytes]:
    """The content of each file. Those that are not text are left out of a folder."""
    if data is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    elif Path(data).is_dir():
        files = [file for file in files_in(Path(data)) if _is_text(file)]
    else:
        files = [Path(data)]
    return {file: file.read_bytes() for file in files}


def _is_text(file: Path) -> bool:
    with file.open("rb") as stream:
        return b"\0" not in stream.read(8192)
