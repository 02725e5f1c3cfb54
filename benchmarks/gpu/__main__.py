"""Runs the named parts of `make gpu`, or all of them, and ends within eight minutes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from benchmarks.gpu.table import benchmark

SECONDS = 465
# The share of the time still left that each part may take. JAX gets more than torch, to compile.
SHARES = {"tests": 0.35, "doctor": 0.2, "torch": 0.5, "jax": 1.0}
COMMANDS = {
    "tests": ["pytest", "-q", "--tb=short", "tests/test_cuda.py"],
    "doctor": ["talweg", "doctor"],
}


def run(arguments: list[str], seconds: float) -> bool:
    """Whether `python -m` with these arguments succeeds in time."""
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0) as process:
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
        if not (run(COMMANDS[part], seconds) if part in COMMANDS else benchmark(part, seconds)):
            failed.append(part)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Nothing failed"
    print(f"\n{verdict}. It took {time.monotonic() - start:.0f} s.")
    return 1 if failed else 0


if unknown := set(sys.argv[1:]) - set(SHARES):
    sys.exit(f"no part is called {unknown.pop()}; choose from: {', '.join(SHARES)}")
sys.stdout.reconfigure(line_buffering=True, errors="replace")
sys.exit(main([part for part in SHARES if part in (sys.argv[1:] or SHARES)]))
