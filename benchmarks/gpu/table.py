"""Runs one framework's cases against the clock, and prints each row as soon as it is measured."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec

from benchmarks.gpu.cases import Case, Result, cases
from benchmarks.gpu.worker import Worker
from benchmarks.timing import at_most

PACKAGES = {"torch": ("torch",), "jax": ("jax", "optax")}
TARGETS = {
    "torch": {"AdamW": 1.0, "AdamW, clipped": 0.85, "AdamW, 8 bits": 0.75, "Muon": 0.67},
    "jax": {"AdamW, 8 bits": 1.5},
}
CASE_SECONDS = 75
_WIDTHS = {
    "parameters": 29,
    "rule": 28,
    "ms": 6,
    "peer": 20,
    "peer, ms": 8,
    "ratio": 28,
    "peak MiB": 8,
    "peer's": 6,
    "path": 22,
}


def benchmark(framework: str, seconds: float) -> bool:
    """Whether nothing went wrong. A lack of time or of memory is reported, and is no failure."""
    deadline = time.monotonic() + seconds
    if missing := [name for name in PACKAGES[framework] if not find_spec(name)]:
        print(f"Not run: {missing[0]} is not installed.")
        return True
    with closing(Worker(f"benchmarks.gpu.{framework}_steps")) as worker:
        try:
            setup = worker.call(min(seconds, CASE_SECONDS), "describe")
        except (ChildProcessError, MemoryError, TimeoutError) as error:
            print(f"FAILED to start, with {type(error).__name__}: {error}")
            return False
        print(setup.description)
        if not setup.on_gpu:
            print("It finds no GPU. This small run only tries the code: its times mean nothing.")
            os.environ["TRITON_INTERPRET"] = "1"
            worker.close()  # Triton reads that as it is imported, so it takes a new process
        print("A peak is state and temporaries, without the weights and their gradients.\n")
        print(_line(*_WIDTHS), _line(*("-" * width for width in _WIDTHS.values())), sep="\n")
        targets = TARGETS[framework] if setup.on_gpu else {}
        passed = [run_case(worker, x, deadline, targets.get(x.rule)) for x in cases(setup.on_gpu)]
    return all(passed)


def run_case(worker: Worker, case: Case, deadline: float, target: float | None) -> bool:
    start = _parameters(case), case.rule
    if (left := deadline - time.monotonic()) < 1:
        print(_line(*start, "not run: out of time"))
        return True
    try:
        result = worker.call(min(left, CASE_SECONDS), "measure", case)
    except TimeoutError as error:
        print(_line(*start, f"out of time: {error}"))
    except MemoryError:
        print(_line(*start, "out of memory"))
        return case.layers == 1 or run_case(worker, case.halved(), deadline, target)
    except ChildProcessError as error:
        print(_line(*start, "FAILED"), error, sep="\n")
        return False
    else:
        print(*rows(case, result, target), sep="\n")
    return True


def rows(case: Case, result: Result, target: float | None) -> Iterator[str]:
    peer_ms = result.ms.get("peer")
    peaks = [f"{x / 2**20:.0f}" if x else "" for x in (result.peak, result.peer_peak)]
    notes = (note for row in result.explanation for note in (row.path, row.precision) if note)
    path = ", ".join(dict.fromkeys(notes))
    if result.root_failures:  # they are tried again, so the time is not an ordinary refresh's
        path += f"; {result.root_failures} roots failed"
    for phase in case.phases:
        ms, versus = result.ms[phase], ["", ""]
        if peer_ms:
            ratio = ms / peer_ms
            versus = [_figure(peer_ms), at_most(ratio, target) if target else f"{ratio:.2f}"]
        rule = f"{case.rule}: {phase}" if case.refreshes else case.rule
        yield _line(_parameters(case), rule, _figure(ms), result.peer, *versus, *peaks, path)


def _parameters(case: Case) -> str:
    model, weights = case.model, sum(map(math.prod, case.shapes))
    layers = f", {case.layers}/{model.layers} layers" if case.layers < model.layers else ""
    size = f"{weights / 1e6:.0f}M" if weights > 1e6 else f"{weights} weights"
    return f"{model.name}{layers}, {size}"


def _figure(ms: float) -> str:
    return f"{float(f'{ms:.3g}'):g}"


def _line(*cells: str) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, _WIDTHS.values(), strict=False))
    return f"| {' | '.join(padded)} |"
