"""Named arrays that wait in a file, and the safetensors format in which they are saved.

The safetensors library writes only what is all in memory at once, so the format is spelled out
here: the length of a JSON header in 8 bytes, that header, and then the arrays' bytes.
"""

import json
import math
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from talweg.layout import Shape
from talweg.recipe.files import replacing

_DTYPES = {"F64": "<f8", "F32": "<f4", "I8": "i1", "BOOL": "?"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
_METADATA, _CHECKSUMS = "__metadata__", "crc32"
_IN_MEMORY, _CHUNK, _LONGEST_HEADER = 2**24, 2**22, 10**8
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and Keras write them",
    b"\x89HDF": "an HDF5 file",
}


class Stored(NamedTuple):
    """One array: where its bytes start in the file, and their CRC-32."""

    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    checksum: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class TensorFile:
    """Holds its file open, so it outlasts the removal or the replacement of that file."""

    def __init__(self, file: IO[bytes], index: dict[str, Stored], origin: str) -> None:
        self._file, self.index, self._origin = file, index, origin
        weakref.finalize(self, file.close)

    @classmethod
    def temporary(cls) -> Self:
        """An empty one, which moves from memory to a temporary file once it is large."""
        return cls(tempfile.SpooledTemporaryFile(_IN_MEMORY), {}, "the snapshot")

    @classmethod
    def open(cls, path: Path) -> tuple[Self, dict[str, Any]]:
        """With the file's metadata. `find_arrays` then fills the index."""
        self = cls(path.open("rb"), {}, os.fspath(path))
        return self, self._header()[0].get(_METADATA) or {}

    def find_arrays(self) -> None:
        """Fill the index from the header of a file that `save` wrote."""
        header, start = self._header()
        checksums = json.loads(header.pop(_METADATA)[_CHECKSUMS])
        for name, x in header.items():
            offset = start + x["data_offsets"][0]
            self.index[name] = Stored(
                np.dtype(_DTYPES[x["dtype"]]), tuple(x["shape"]), offset, checksums[name]
            )
        needed = start + sum(x.nbytes for x in self.index.values())
        if (size := self._size()) < needed:
            raise Truncated(f"it is truncated: it has {size:,} of its {needed:,} bytes")

    def append(self, name: str, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self.index[name] = Stored(array.dtype, array.shape, self._size(), zlib.crc32(data))
        if data.nbytes > _IN_MEMORY:
            self._file.fileno()  # which moves it to the disk before the write, and not after
        self._file.write(data)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A new flat array with these elements."""
        stored = self.index[name]
        out = np.empty((math.prod(stored.shape) if stop is None else stop) - start, stored.dtype)
        self._file.seek(stored.offset + start * out.itemsize)
        if self._file.readinto(out.view(np.uint8).data) != out.nbytes:  # type: ignore[attr-defined]
            raise self._damaged(name)
        return out

    def verify(self) -> None:
        """Raise ValueError if any array's bytes are not those that were written."""
        for name in self.index:
            for _ in self._chunks(name):
                pass

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        """Replace the file in one move. The widest types come first, so every array is aligned."""
        names, end = sorted(self.index, key=lambda name: -self.index[name].dtype.itemsize), 0
        checksums = json.dumps({name: x.checksum for name, x in self.index.items()})
        header: dict[str, Any] = {_METADATA: metadata | {_CHECKSUMS: checksums}}
        for name in names:
            x = self.index[name]
            offsets = [end, end := end + x.nbytes]
            header[name] = {"dtype": _NAMES[x.dtype], "shape": x.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with replacing(path) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.writelines(self._chunks(name))

    def _chunks(self, name: str) -> Iterator[bytes]:
        stored, checksum = self.index[name], 0
        for start in range(0, stored.nbytes, _CHUNK):
            self._file.seek(stored.offset + start)
            yield (chunk := self._file.read(min(_CHUNK, stored.nbytes - start)))
            checksum = zlib.crc32(chunk, checksum)
        if checksum != stored.checksum:
            raise self._damaged(name)

    def _header(self) -> tuple[dict[str, Any], int]:
        """The header, and where the arrays start."""
        size = self._size()
        self._file.seek(0)
        head = self._file.read(9)
        length = int.from_bytes(head[:8], "little")
        if size < 9:
            raise Truncated(f"it is truncated: it has only {size} bytes")
        if head[8:] != b"{" or length > _LONGEST_HEADER:
            kind = _OTHER_FORMATS.get(head[:4])
            raise ValueError("it is not a safetensors file" + (f", but {kind}" if kind else ""))
        if size < 8 + length:
            raise Truncated(f"it is truncated: it ends within its header, after {size:,} bytes")
        try:
            return json.loads(head[8:] + self._file.read(length - 1)), 8 + length
        except (ValueError, RecursionError):
            raise ValueError("it is damaged: its header is not JSON") from None

    def _size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def _damaged(self, name: str) -> ValueError:
        return ValueError(f"{self._origin} is damaged: {name!r} is not as it was written")


class Truncated(ValueError):
    """The file is shorter than it says."""
