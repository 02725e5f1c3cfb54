"""The default workload: a byte-level transformer on text."""

import codecs
import functools
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from talweg.race.transformer import Transformer, next_byte_loss
from talweg.race.workload import Workload, files_in

_PAGE_BYTES = 2048
_SNIFF_BYTES = 8192
_HOLD_OUT_EVERY = 10
_CONTROL = bytes(byte for byte in range(32) if byte not in b"\t\n\f\x1b")
# The marks of UTF-32 come first, since one of them starts with a mark of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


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
        raise ValueError(
            f"{source} has {len(content)} bytes of text; a race needs {needed} or more"
        )
    if data and not Path(data).is_dir() and not _is_text(content):
        warnings.warn(f"{data} does not look like text; racing on its bytes", stacklevel=2)
    page = min(max(_PAGE_BYTES, 2 * context), len(content) // _HOLD_OUT_EVERY)
    pages = torch.frombuffer(content, dtype=torch.uint8).unfold(0, page, page)
    held_out = torch.arange(1, len(pages) + 1) % _HOLD_OUT_EVERY == 0
    windows, seen = pages.unfold(1, context + 1, 1), (~held_out).nonzero()[:, 0]

    def batches(seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        while True:
            rows = seen[torch.randint(len(seen), (batch_size,), generator=generator)]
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
        files = [file for file in files_in(Path(data)) if _is_text(_content(file, _SNIFF_BYTES))]
    else:
        files = [Path(data)]
    return {file: _content(file) for file in files}


def _content(file: Path, limit: int = -1) -> bytes:
    """The same bytes however the text was saved: UTF-8 with no byte-order mark, and LF.

    Without a mark the encoding is unknown, and is left as it is.
    """
    with file.open("rb") as stream:
        content = stream.read(limit)
    if encoding := next((name for name in _MARKS if content.startswith(_MARKS[name])), None):
        content = content.decode(encoding, errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _is_text(content: bytes | bytearray) -> bool:
    """Text may hold a stray control character, where a tenth of compressed data is such."""
    start = content[:_SNIFF_BYTES]
    return len(start.translate(None, delete=_CONTROL)) >= 0.98 * len(start)
