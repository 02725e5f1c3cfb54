"""The time and the extra memory that a snapshot of 100M weights takes, in each framework."""

import ctypes
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import talweg as tw
from benchmarks.memory import MIB, resident
from benchmarks.shapes import matrices
from benchmarks.timing import show

SHAPES = {"embedding": (8192, 768), **matrices(768, 13)}
LARGEST = 4 * max(map(math.prod, SHAPES.values()))
RECIPES = {"AdamW": tw.Recipe(tw.AdamW()), "AdamW, int8": tw.Recipe(tw.AdamW(), state_dtype="int8")}

Mover = tuple[Callable[[], tw.Snapshot], Callable[[tw.Snapshot], object]]
"""How to export from an optimiser, and how to import into it."""


def in_torch(recipe: tw.Recipe) -> Mover:
    import torch

    params = [(name, torch.ones(shape, requires_grad=True)) for name, shape in SHAPES.items()]
    optimizer = tw.torch.Optimizer(params, recipe)
    return lambda: tw.torch.export_state(optimizer), lambda x: tw.torch.import_state(optimizer, x)


def in_jax(recipe: tw.Recipe) -> Mover:
    import jax

    params = {name: jax.numpy.ones(shape) for name, shape in SHAPES.items()}
    states = [jax.block_until_ready(tw.jax.optimizer(recipe).init(params))]

    def take(snapshot: tw.Snapshot) -> None:
        states.append(tw.jax.import_state(states.pop(), snapshot, params))

    return lambda: tw.jax.export_state(states[0], params), take


def in_keras(recipe: tw.Recipe) -> Mover:
    import keras

    optimizer = tw.keras.Optimizer(recipe)
    optimizer.build([keras.Variable("ones", shape, name=name) for name, shape in SHAPES.items()])
    return lambda: tw.keras.export_state(optimizer), lambda x: tw.keras.import_state(optimizer, x)


def cost(action: Callable[[], object]) -> list[float]:
    """Seconds, and how far it raises the peak of the process, in sizes of the largest tensor."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, start = resident("VmRSS"), time.perf_counter()
    action()
    return [time.perf_counter() - start, (resident("VmHWM") - before) / LARGEST]


def measure(build: Callable[[tw.Recipe], Mover], recipe: tw.Recipe) -> list[float]:
    ctypes.CDLL(None).mallopt(-3, 65536)  # glibc then gives freed memory back at once
    export, take = build(recipe)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.safetensors")
        return [*cost(lambda: export().save(file)), *cost(lambda: take(tw.Snapshot.load(file)))]


if __name__ == "__main__":
    rows = []
    for framework, build in {"torch": in_torch, "JAX": in_jax, "Keras": in_keras}.items():
        for name, recipe in RECIPES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows.append([framework, name, *pool.submit(measure, build, recipe).result()])
    weights = sum(map(math.prod, SHAPES.values()))
    show(
        f"{weights / 1e6:.0f}M weights. Memory is in sizes of the largest, {LARGEST / MIB:.0f} MiB",
        ["framework", "recipe", "export and save, s", "memory", "load and import, s", "memory"],
        rows,
    )
