"""Text as bytes, and the workload of predicting its next byte, which several models share."""

import codecs
import io
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from talweg._warnings import warn
from talweg.race.transformer import next_byte_loss
from talweg.race.workload import DATA_LIMIT, Workload, files_in, warn_of_sampling

_PAGE_BYTES = 2048
_PIECE_BYTES = 2**18
_SNIFF_BYTES = 8192
_HOLD_OUT_EVERY = 10
_CONTROL = bytes(byte for byte in range(32) if byte not in b"\t\n\f\x1b")
# The marks of UTF-32 come first, since one of them starts with a mark of UTF-16.
_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}


def language_modelling(
    name: str,
    model: Callable[[], torch.nn.Module],
    data: str | Path | None,
    *,
    context: int,
    batch_size: int,
    validation_batches: int,
) -> Workload:
    """Predict the next byte of a file, of a folder's files, or of Python's standard library.

    The text is cut into pages, and every tenth page is held out. `model` builds one that maps
    bytes [batch, time] to logits [batch, time, 256].
    """
    files, source = _text_files(data), data or "the standard library"
    content = _read(files, source)
    needed = _HOLD_OUT_EVERY * 2 * context
    if len(content) < needed:
        raise ValueError(
            f"{source} has {len(content)} bytes of text; a race needs {needed} or more"
        )
    if data and not Path(data).is_dir() and not _is_text(content):
        warn(f"{data} does not look like text; racing on its bytes")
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
        model, batches, next_byte_loss, spread.split(size), name=name, files=tuple(files)
    )


def _text_files(data: str | Path | None) -> list[Path]:
    """Files that are not text are left out of a folder."""
    if data is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not Path(data).is_dir():
        return [Path(data)]
    return [x for x in files_in(Path(data)) if _is_text(next(_pieces(x, lambda _: True), b""))]


def _read(files: Sequence[Path], source: object) -> bytearray:
    """All of the text, or pieces from all over it if there is too much."""
    total = sum(file.stat().st_size for file in files)
    share, credit = min(DATA_LIMIT / max(total, 1), 1), 0.0
    if share < 1:
        warn_of_sampling(source, total, DATA_LIMIT)

    def wanted(size: int) -> bool:
        nonlocal credit
        taken = credit >= 0
        credit += size * (share - taken)
        return taken

    content = bytearray()
    for file in files:
        for piece in _pieces(file, wanted):
            content += piece
    return content


def _pieces(file: Path, wanted: Callable[[int], bool]) -> Iterator[bytes]:
    """Read a file in pieces, as UTF-8 with LF and no byte-order mark, however it was saved.

    Without a mark the encoding is unknown, and Latin-1 carries the bytes through as they are.
    `wanted` is given each piece's size in turn, and says whether to read or to skip it.
    """
    with file.open("rb") as stream:
        start, left = stream.peek(4), file.stat().st_size
        encoding = next((name for name in _MARKS if start.startswith(_MARKS[name])), None)
        mark = _MARKS[encoding] if encoding else codecs.BOM_UTF8
        stream.read(len(mark) if start.startswith(mark) else 0)
        characters = codecs.getincrementaldecoder(encoding or "latin-1")("replace")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        while stream.peek(1):
            if wanted(max(min(left, _PIECE_BYTES), 0)):
                text = decoder.decode(stream.read(_PIECE_BYTES), final=not stream.peek(1))
                yield text.encode("utf-8" if encoding else "latin-1")
            else:
                stream.seek(_PIECE_BYTES, io.SEEK_CUR)
            left -= _PIECE_BYTES


def _is_text(content: bytes | bytearray) -> bool:
    """Whether the content starts like text, with at most 2% of control characters.

    Compressed data has about 10%.
    """
    start = content[:_SNIFF_BYTES]
    return len(start.translate(None, delete=_CONTROL)) >= 0.98 * len(start)
