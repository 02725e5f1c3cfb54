"""Runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

NAMES = (
    "elementwise",
    "originals",
    "startup",
    "scaling",
    "counts",
    "diagnostics",
    "matrix",
    "memory",
    "narrow",
    "in_backward",
    "snapshot",
    "roots",
    "pruning",
    "distributed",
    "jax_step",
    "keras_step",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is called {unknown.pop()}; choose from: {', '.join(NAMES)}")
runs = [subprocess.run([sys.executable, "-m", f"benchmarks.{x}"]) for x in sys.argv[1:] or NAMES]
sys.exit(max(run.returncode != 0 for run in runs))
