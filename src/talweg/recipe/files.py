"""Plain tables to and from YAML, JSON and TOML files, in bounded time and without running code.

Numerals stay text wherever the format allows it, so that one place reads them, and that place
knows which type each key wants. YAML 1.1's own readings (`010` is 8, `1:30` is 90, `1e-3` is a
string, the key `no` is false) therefore never apply.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from talweg._config import suggest
from talweg.recipe.formats.base import MAX_BYTES, MAX_DEPTH, TOO_DEEP

_FORMATS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}


def read(path: Path) -> Any:
    """The file's contents as dicts, lists and scalars. A fault in them is a ValueError."""
    parse = _format(path).parse
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("larger than 1 MB")
    text = _decode(data)
    if not text.strip():
        raise ValueError("the file is empty")
    try:
        table = parse(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    _check_depth(table)
    return table


def write(path: Path, table: dict[str, Any]) -> None:
    data = _format(path).dump(table).encode()
    with replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which replaces `path` in one move, so that it is never seen half written."""
    target = path.resolve()  # write through a symbolic link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not Unicode text; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")  # as web pages have


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _format(path: Path) -> ModuleType:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"unknown file type {path.suffix!r}; {suggest(path.suffix, _FORMATS)}")
    return import_module(f"talweg.recipe.formats.{_FORMATS[path.suffix.lower()]}")
