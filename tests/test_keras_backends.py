"""Keras on each backend. Those that need a process of their own get one, for all their checks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras_checks
import keras_models as km
import numpy as np
import pytest

import talweg as tw

CHECKS = [check for name, check in vars(keras_checks).items() if name.startswith("check_")]


def run_worker(backend, folder, *modules):
    settings = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, Path(__file__).with_name("keras_worker.py"), folder, *modules]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=280)
    results = json.loads((folder / "results.json").read_text())
    assert len(results) > len(modules)
    assert not any(results.values()), "\n".join(filter(None, results.values()))


@pytest.mark.parametrize("check", CHECKS)
def test_on_tensorflow(check, tmp_path):
    check(tmp_path)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_on_another_backend_with_the_other_frameworks_absent(backend, tmp_path):
    run_worker(backend, tmp_path, "keras_checks", f"keras_{backend}_checks")


def test_in_a_new_process_and_under_mirrored_strategy(tmp_path):
    model, data = (
        km.model(optimizer=tw.keras.Optimizer(km.recipe(), jit_compile=False)),
        km.batches(5),
    )
    for batch in data[:2]:
        km.tape_step(model, batch)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    for batch in data[2:]:
        km.tape_step(model, batch)
    np.savez(tmp_path / "later.npz", *km.snapshot([*model.weights, *model.optimizer.variables]))
    run_worker("tensorflow", tmp_path, "keras_mirrored_checks")
