"""Runs checks on the backend in KERAS_BACKEND, with the other frameworks absent.

Usage: keras_worker.py FOLDER MODULE.CHECK... As each check ends, it writes FOLDER/MODULE.CHECK.txt,
which holds the failure or is empty.
"""

import gc
import os
import sys
import time
import traceback
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

FRAMEWORKS = {"tensorflow", "jax", "optax", "torch"}


def hide(packages):
    """Make it seem that these packages are not installed."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in packages else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def prepare(backend):
    hide(FRAMEWORKS - {backend})
    import talweg  # noqa: F401  before Keras, and without talweg.keras

    if backend == "jax":
        import_module("jax").config.update("jax_num_cpu_devices", 3)
    if backend == "tensorflow":
        config = import_module("tensorflow").config
        devices = [config.LogicalDeviceConfiguration()] * 3
        config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], devices)


def main(folder, *names):
    prepare(os.environ["KERAS_BACKEND"])
    for name in names:
        module, _, check = name.partition(".")
        function = getattr(import_module(module), check)
        gc.freeze()  # so that the search for a model has fewer objects to go through
        failure = attempt(function, Path(folder, check))
        Path(folder, f"{name}.txt").write_text(failure)


def attempt(check, folder):
    folder.mkdir()
    start, failure = time.process_time(), ""
    try:
        check(folder)
    except BaseException:  # pytest's own failures are not Exceptions
        failure = traceback.format_exc()
    print(f"{time.process_time() - start:.1f} s {folder.name}", failure, flush=True)
    return failure


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # JAX would take seconds to empty its caches
