"""Turns a failed import of a library into one sentence that gives the true cause."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

FLOORS = {
    "numpy": "2.0",
    "yaml": "6.0",
    "tomli_w": "1.0",
    "torch": "2.6",
    "numba": "0.60",
    "jax": "0.8",
    "optax": "0.2.6",
    "keras": "3.12",
    "scipy": "1.13",
    "tensorflow": "2.18.1",
    "matplotlib": "3.9",
    "optuna": "4.0",
    "PIL": "10.3",
    "psutil": "5.9.4",
    "rich": "13.8",
    "typer": "0.16",
}
"""The oldest release of each library, by the name that it is imported under.

They repeat pyproject.toml, because a checkout that was never installed has no metadata to read.
"""

_DISTRIBUTIONS = {"yaml": "PyYAML", "tomli_w": "tomli-w", "PIL": "pillow"}
_EXTRAS = {
    "torch": ("torch",),
    "jax": ("jax", "optax"),
    "keras": ("keras",),
    "race": ("torch", "matplotlib", "optuna", "PIL", "psutil", "rich", "scipy", "typer"),
}


class BrokenImport(ImportError):
    """A library is installed, and cannot be used."""


def needs(extra: str) -> AbstractContextManager[None]:
    """Wrap the imports that the named extra provides.

    If one of them is not installed, the error is a ModuleNotFoundError. Any other failure is an
    ImportError that gives the cause and the version found.
    """
    advice = f'install talweg[{extra}] (in a checkout: pip install ".[{extra}]")'
    return _explaining(_EXTRAS.get(extra, ()), advice)


def needs_library(module: str, purpose: str) -> AbstractContextManager[None]:
    """Like `needs`, for a library that belongs to no extra and that only `purpose` needs."""
    return _explaining((module,), f"{purpose} needs it (pip install {distribution(module)})")


def distribution(module: str) -> str:
    """The name that pip knows a library by."""
    return _DISTRIBUTIONS.get(module, module)


@contextmanager
def _explaining(modules: Sequence[str], advice: str) -> Iterator[None]:
    try:
        yield
    except BrokenImport:  # an inner `needs` has explained it
        raise
    except Exception as error:  # importing runs a library's code, which may raise anything
        missing, importer = _missing(error), _importer(error)
        if missing and not importer:
            message = f"{distribution(missing)} is not installed; {advice}."
            raise ModuleNotFoundError(message, name=missing) from None
        culprit = importer or _named_in(error)
        involved = dict.fromkeys(filter(None, [culprit, *modules, "numpy"]))
        clauses = [_cause(error, culprit, missing, modules), *filter(None, map(_too_old, involved))]
        raise BrokenImport("; ".join(clauses) + ".", name=culprit) from error


def _cause(
    error: Exception, culprit: str | None, missing: str | None, modules: Sequence[str]
) -> str:
    said = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
    if culprit is None:
        found = ", ".join(_described(module) for module in modules if _is_installed(module))
        return f"an import failed with {found or 'this Python'}: {said}"
    installed = f"{_described(culprit)} is installed, but"
    if culprit == "keras" and missing in ("tensorflow", "jax", "torch"):
        return (
            f"{installed} its backend, {missing}, is not; install that, or set KERAS_BACKEND to a "
            "backend that you have"
        )
    if missing:
        return f"{installed} it needs {distribution(missing)}, which is not"
    return f"{installed} talweg cannot import it: {said}"


def _missing(error: Exception) -> str | None:
    """The package that the error is about, if no part of it is installed."""
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return None
    package = error.name.partition(".")[0]
    return None if _is_installed(package) else package


def _importer(error: Exception) -> str | None:
    """The library that was being imported, if its own code had begun to run."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The first frames are this module's and that of the `with` statement.
    caller = next(i for i, frame in enumerate(frames) if frame.f_globals is not globals())
    for frame in frames[caller + 1 :]:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "<module>" and package != "talweg":
            return package or None
    return None


def _named_in(error: Exception) -> str | None:
    """The library that lacks a submodule or a name that talweg asked for."""
    name = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        name = error.obj.__name__
    package = (name or "talweg").partition(".")[0]
    return package if package != "talweg" and _is_installed(package) else None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ValueError:  # it is in sys.modules, without a spec
        return True


def _place(module: str) -> Path | None:
    """The package's folder, or the module's file."""
    try:
        spec = find_spec(module)
    except ValueError:
        return None
    places = [*(spec.submodule_search_locations or []), spec.origin] if spec else []
    return next((Path(place) for place in places if place), None)


def _version(module: str) -> str | None:
    """The version of the copy that Python finds, which may hide another that pip installed."""
    from importlib import metadata  # slow to load, and needed only after a failure

    if (place := _place(module)) is None:
        return None
    for found in metadata.distributions(path=[str(place.parent)]):
        # Names alone would not do: tensorflow may come from tensorflow-cpu or from tf-nightly.
        record = found.read_text("RECORD") or ""
        owns = re.search(rf"^{re.escape(place.name)}(/__init__\.py)?,", record, re.MULTILINE)
        if owns or (found.metadata["Name"] or "").lower() == distribution(module).lower():
            return found.version
    return None


def _described(module: str) -> str:
    return f"{distribution(module)} {_version(module) or f'(at {_place(module)})'}"


def _too_old(module: str) -> str | None:
    floor, version = FLOORS.get(module), _version(module)
    if floor and version and _release(version) < _release(floor):
        return f"talweg needs {distribution(module)} {floor} or later, and found {version}"
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
