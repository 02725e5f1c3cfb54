"""Keras on each backend. Those that need a process of their own get one, for all their checks."""

import fcntl
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import keras_checks
import keras_models as km
import numpy as np
import pytest
from jax_helpers import QUICK_FLAGS

import talweg as tw


def checks(*modules):
    found = ((module, name) for module in modules for name in vars(import_module(module)))
    return [f"{module}.{name}" for module, name in found if name.startswith("check_")]


# TensorFlow runs all of these. The other backends sample them, but always open the released files.
SHARED = [
    pytest.param(check, marks=() if "check_format" in check else pytest.mark.sampled)
    for check in checks("keras_checks")
]


@pytest.fixture
def assert_passes(request, tmp_path_factory):
    """A test's first case runs all that are selected in one process. Each reports its result."""
    base, test = tmp_path_factory.getbasetemp(), request.function
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / test.__name__
    cases = [item for item in request.session.items if getattr(item, "function", None) is test]
    folder.mkdir(exist_ok=True)

    def run(backend, prepare):
        prepare(folder)
        settings = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        settings["XLA_FLAGS"] = QUICK_FLAGS if backend == "jax" else ""
        worker = Path(__file__).with_name("keras_worker.py")
        command = [sys.executable, worker, folder, *(x.callspec.params["check"] for x in cases)]
        with (folder / "log").open("w") as log:
            subprocess.run(command, env=os.environ | settings, stdout=log, stderr=log, timeout=800)

    def assert_passes(check, backend, prepare=lambda folder: None):
        with (folder / "lock").open("w") as lock:  # pytest's own workers share the one process
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "log").exists():
                run(backend, prepare)
        result = folder / f"{check}.txt"
        if not result.exists():
            pytest.fail(f"the process ended early:\n{(folder / 'log').read_text()}", pytrace=False)
        if failure := result.read_text():
            pytest.fail(failure, pytrace=False)

    return assert_passes


@pytest.mark.parametrize("check", checks("keras_checks"))
def test_on_tensorflow(check, tmp_path):
    getattr(keras_checks, check.partition(".")[2])(tmp_path)


@pytest.mark.parametrize("check", [*SHARED, *checks("keras_jax_checks")])
def test_on_jax_with_the_other_frameworks_absent(check, assert_passes):
    assert_passes(check, "jax")


@pytest.mark.parametrize("check", [*SHARED, *checks("keras_torch_checks")])
def test_on_torch_with_the_other_frameworks_absent(check, assert_passes):
    assert_passes(check, "torch")


@pytest.mark.parametrize("check", checks("keras_mirrored_checks"))
def test_in_a_new_process_and_under_mirrored_strategy(check, assert_passes):
    assert_passes(check, "tensorflow", save_in_mid_run)


def save_in_mid_run(folder):
    model = km.model(optimizer=tw.keras.Optimizer(km.recipe(), jit_compile=False))
    data = km.batches(5)
    for batch in data[:2]:
        km.tape_step(model, batch)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    for batch in data[2:]:
        km.tape_step(model, batch)
    np.savez(folder / "later.npz", *km.snapshot([*model.weights, *model.optimizer.variables]))
