"""Runs the named parts of `make gpu`, or all of them, and ends within eight minutes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

from benchmarks.gpu.table import benchmark

SECONDS = 465
# The share of the time still left that each part may take. JAX gets more than torch, to compile.
SHARES = {"tests": 0.35, "doctor": 0.2, "torch": 0.5, "jax": 1.0}


def run_part(part: str, seconds: float) -> bool:
    if part == "tests":
        return run_tests(seconds)
    if part == "doctor":
        return run(["-m", "talweg", "doctor"], seconds)
    return benchmark(part, seconds)


def run_tests(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pytest, variables = ["-m", "pytest", "-q", "--tb=short", "tests/test_cuda.py"], {}
    if not run(["-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"], seconds):
        print("torch finds no GPU, so the kernels run in Triton's interpreter.")
        variables["TRITON_INTERPRET"] = "1"
    elif find_spec("xdist"):  # on a card, the time goes into compiling kernels on one core
        pytest += ["--numprocesses=auto", "--maxprocesses=4"]
    return run(pytest, deadline - time.monotonic(), **variables)


def run(arguments: list[str], seconds: float, **variables: str) -> bool:
    """Whether Python, with these arguments and environment variables, succeeds in time."""
    command, env = [sys.executable, *arguments], os.environ | variables
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, process_group=0) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:.0f} s.")
            return False
        finally:  # a process that it left behind would disturb the timings
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main(parts: list[str]) -> int:
    start, failed = time.monotonic(), []
    for part in parts:
        print(f"\n## {part}\n")
        seconds = SHARES[part] * (start + SECONDS - time.monotonic())
        if not run_part(part, seconds):
            failed.append(part)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Nothing failed"
    print(f"\n{verdict}. It took {time.monotonic() - start:.0f} s.")
    return 1 if failed else 0


if unknown := set(sys.argv[1:]) - set(SHARES):
    sys.exit(f"no part is called {unknown.pop()}; choose from: {', '.join(SHARES)}")
sys.stdout.reconfigure(line_buffering=True, errors="replace")
sys.exit(main([part for part in SHARES if part in (sys.argv[1:] or SHARES)]))
