"""Runs modules of checks on the backend in KERAS_BACKEND, with the other frameworks absent.

Usage: keras_worker.py FOLDER MODULE[:PART_OF_A_NAME]... It writes each check's failure, or null, to
FOLDER/results.json.
"""

import json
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


def main(folder, *modules):
    prepare(os.environ["KERAS_BACKEND"])
    results = {}
    for module, _, pattern in (module.partition(":") for module in modules):
        for name, check in vars(import_module(module)).items():
            if name.startswith("check_") and pattern in name:
                results[name] = attempt(check, Path(folder, name))
    Path(folder, "results.json").write_text(json.dumps(results))


def attempt(check, folder):
    folder.mkdir()
    start, failure = time.process_time(), None
    try:
        check(folder)
    except BaseException:  # pytest's own failures are not Exceptions
        failure = traceback.format_exc()
    print(f"{time.process_time() - start:.1f} s {folder.name}", failure or "", flush=True)
    return failure


if __name__ == "__main__":
    main(*sys.argv[1:])
