"""Paths to write to, checked before the work so that its result cannot be lost after it."""

import itertools
import os
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

PICTURE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


class Outputs:
    """Hands out paths that can be written, and that are neither an input nor handed out before."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._taken = {_identity(path): "an input" for path in inputs}

    def claim(self, path: Path, what: str, suffixes: Collection[str] = ()) -> Path:
        """`path` itself, or a ValueError that says why `what` cannot go there."""
        path = path.expanduser()
        if problem := self._problem(path, suffixes):
            raise ValueError(f"cannot write {what} to {path}: {problem}")
        self._taken[_identity(path)] = f"the file for {what}"
        return path

    def spare(self, default: Path, *, keep_old: bool = False) -> Path:
        """`default`, numbered if it is taken, or with `keep_old` if it exists at all."""
        numbered = (default.with_stem(f"{default.stem}-{n}") for n in itertools.count(2))
        return next(
            path
            for path in itertools.chain([default], numbered)
            if _identity(path) not in self._taken and not (keep_old and path.exists())
        )

    def _problem(self, path: Path, suffixes: Collection[str]) -> str | None:
        if owner := self._taken.get(_identity(path)):
            return f"it is {owner}"
        if path.is_dir():
            return "it is a folder"
        if suffixes and path.suffix.lower() not in suffixes:
            return f"its name must end in one of {', '.join(suffixes)}"
        if path.exists():
            return None if os.access(path, os.W_OK) else "it is read-only"
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        try:
            with tempfile.TemporaryFile(dir=path.resolve().parent):
                return None
        except OSError as error:
            return f"its folder takes no new file ({error.strerror})"


def _identity(path: Path) -> object:
    """A key that is the same for all the names of one file, links included."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return path.resolve()
    return status.st_dev, status.st_ino
