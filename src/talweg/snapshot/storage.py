"""Between a snapshot's plain arrays and the way that a driver stores them: in blocks, or in codes.

Codes are read and written a piece at a time, since their arithmetic has many temporaries.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from talweg.engine import merging, narrow
from talweg.engine.plan import Entry
from talweg.ops import host, work_dtype
from talweg.ops.strips import STRIP

_PIECE = 2**18


def joined(entry: Entry, key: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """One of a record's arrays, given how to `read` the entry's own, which may be in blocks."""
    if not (keys := merging.block_keys(entry.state).get(key)) or entry.view is None:
        return read(key)
    return entry.view.merge(host, list(map(read, keys)))


def in_blocks(entry: Entry, key: str, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `joined`: the entry's own arrays, each with its key."""
    if not (keys := merging.block_keys(entry.state).get(key)) or entry.view is None:
        yield key, x
    else:
        yield from zip(keys, entry.view.split(host, x), strict=True)


def decoded(arrays: Mapping[str, Any], fetch: Callable[[Any], np.ndarray], key: str) -> np.ndarray:
    """The values of one of a parameter's arrays, given how to `fetch` an array as NumPy's.

    An 8-bit carry stays in its codes, which mean nothing without the weights.
    """
    found = {name: fetch(arrays[name]) for name in (key, *narrow.scales_of(key, arrays))}
    x, work = found[key], work_dtype(narrow.dtype_of(found[key]))
    if not (code := narrow.code_in(found, key, weight_dtype="")):
        return x if key == "mask" else x.astype(work, copy=False)
    if isinstance(code, narrow.Remainder):
        return x
    values = np.empty(x.shape, work)
    for piece in _pieces(found | {"values": values}):
        piece["values"][...] = code.read(host, piece, key, work)
    return values


def encoded(
    key: str, x: np.ndarray, like: Mapping[str, Any], weight: Callable[[], np.ndarray]
) -> dict[str, np.ndarray]:
    """The inverse of `decoded`, for the arrays or specs in `like`. A carry needs the `weight`."""
    if not (narrow.has_8_bits(x) or narrow.has_8_bits(like[key])):
        return {key: x.astype(narrow.dtype_of(like[key]), copy=False)}
    names = (key, *narrow.scales_of(key, like))
    new = {name: np.zeros(like[name].shape, narrow.dtype_of(like[name])) for name in names}
    given = {"values": x} | ({"param": weight()} if key == "carry" else {})
    for piece in _pieces(new | given):
        for name, codes in narrow.recode({key: piece["values"]}, piece, piece.get("param")).items():
            piece[name][...] = codes
    return new


def _pieces(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """The same few strips of each array. They are views of those that are in C order."""
    values = arrays["values"]
    if any(narrow.is_scales(key) and x.ndim > 1 for key, x in arrays.items()):
        rows = {key: x.reshape(-1, x.shape[-1]) for key, x in arrays.items()}
        count = max(_PIECE // values.shape[-1], 1)
        for start in range(0, len(rows["values"]), count):
            yield {key: x[start : start + count] for key, x in rows.items()}
        return
    flat = {
        key: (x.reshape(-1), STRIP if narrow.is_scales(key) else 1) for key, x in arrays.items()
    }
    for start in range(0, values.size, _PIECE):
        yield {key: x[start // n : (start + _PIECE) // n] for key, (x, n) in flat.items()}
