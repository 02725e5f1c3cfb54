"""Gives each framework a process, so that a crash or a hang in one cannot hide the others."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

REPORTED_FAILURE = 3
"""A worker's exit status once it has printed what is wrong. Any other but 0 means a crash."""

_GRACE = 5  # seconds for a worker to start, before its own time limit begins to run
# JAX and TensorFlow would each take most of a card's memory, and leave the others none.
_SHARE_THE_CARDS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


class Outcome(NamedTuple):
    framework: str
    text: str
    failed: bool


def check_all(frameworks: Sequence[str], seconds: float) -> Iterator[Outcome]:
    """Check the frameworks side by side, and give their outcomes in order."""
    with ThreadPoolExecutor(len(frameworks)) as pool:
        yield from pool.map(lambda framework: _check(framework, seconds), frameworks)


def _check(framework: str, seconds: float) -> Outcome:
    # With -P and this PYTHONPATH, the worker finds the very packages that this process would.
    command = [sys.executable, "-P", "-u", "-m", "talweg.doctor.worker", framework, str(seconds)]
    python = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
    environment = os.environ | _SHARE_THE_CARDS | python
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, timeout=seconds + _GRACE
        )
        status, output, log = done.returncode, done.stdout, done.stderr
        hung = b"Timeout (" in log  # how the worker's own watchdog begins its traceback
    except subprocess.TimeoutExpired as expired:
        status, output, log, hung = 1, expired.stdout or b"", expired.stderr or b"", True
    lines = output.decode(errors="replace").splitlines()
    if status not in (0, REPORTED_FAILURE):
        late = f"no end after {seconds:g} s. If the machine is only slow, raise --time-limit"
        lines.append(f"FAILED: {late if hung else _crash(status)}")
    if status and (messages := _last_messages(log)):
        lines += ["Its last messages:", *(f"  {line}" for line in messages)]
    return Outcome(framework, "\n".join(lines), failed=status != 0)


def _crash(status: int) -> str:
    if status < 0:
        return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended with status {status}"


def _last_messages(log: bytes) -> list[str]:
    """The end of a worker's standard error, without the parts of a traceback that say nothing."""
    noise = ('File "<frozen ', "Extension modules:")
    lines = log.decode(errors="replace").splitlines()
    return [line for line in lines if line and not line.lstrip().startswith(noise)][-50:]
