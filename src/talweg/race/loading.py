"""Finds the code that a command line names, as `file.py:name`, `module:name` or `module.name`."""

import functools
import importlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from talweg._config import suggest
from talweg.race.baselines import BASELINES
from talweg.race.workload import NotTorch, Workload


def load_workload(reference: str, data: str | Path | None = None) -> Workload:
    """Call a built-in or a user's function that makes a workload, with `data` if there is any."""
    if reference not in BASELINES and ":" not in reference:
        choices = suggest(reference, BASELINES)
        raise ValueError(f"workload {reference!r} is not built in or FILE.py:FUNCTION; {choices}")
    make = load_object(reference if ":" in reference else f"talweg.race.{reference}:{reference}")
    arguments = () if data is None else (Path(data),)
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError as error:
        if reference in BASELINES:
            raise ValueError(
                f"the {reference} workload makes its own data, and takes none"
            ) from None
        call = "with the path of the data" if arguments else "without data"
        raise ValueError(f"{reference} cannot be called {call}: {error}") from None
    if reference in BASELINES:
        return replace(make(*arguments), baseline=None if data else BASELINES[reference].adamw)
    try:
        workload = make(*arguments)
    except NotTorch:
        raise
    except Exception as error:
        raise ValueError(f"{reference} failed: {describe(error)}") from error
    if not isinstance(workload, Workload):
        raise ValueError(f"{reference} must return a Workload, got {type(workload).__name__}")
    return workload


def load_object(reference: str) -> Any:
    """Import it. Modules are also looked for in the current folder."""
    source, _, name = reference.rpartition(":" if ":" in reference else ".")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"{source}: no such file")
    try:
        module = _run(Path(source).resolve()) if source.endswith(".py") else _import(source)
    except (Exception, SystemExit) as error:  # a script may exit while it is imported
        raise ValueError(f"cannot import {source}: {describe(error)}") from error
    if not hasattr(module, name):
        public = (key for key in vars(module) if not key.startswith("_"))
        raise ValueError(f"{source} has no {name!r}; {suggest(name, public)}")
    return getattr(module, name)


def describe(error: BaseException) -> str:
    """An error in one line, with the last place that it passed outside the libraries."""
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    libraries = *(x + os.sep for x in (*folders, str(Path(__file__).parents[1]))), "<"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


@functools.cache
def _run(file: Path) -> ModuleType:
    _search(file.parent)
    # Under its own name the file can be imported again by a DataLoader's worker processes.
    name = f"_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
