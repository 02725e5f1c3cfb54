"""Runs a job on several gloo ranks. A test calls `launch`, and the script it names calls `serve`.

Importing and compiling would be most of a rank's time. So the ranks are forked after the imports,
and the first that needs a kernel compiles it while the others wait to find it in the cache.
"""

import datetime
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from talweg.torch._kernels import native


def launch(script, job, size, folder, forked=True):
    """Ranks that are not `forked` differ in their hashes and addresses, as real ones do."""
    command = [sys.executable, Path(__file__).with_name(script), job, folder, str(size)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [str(rank) for rank in range(size)]
    processes = [
        subprocess.Popen([*command, *own], env=environment, start_new_session=True)
        for own in ([ranks] if forked else [[rank] for rank in ranks])
    ]
    try:
        codes = [process.wait(400) for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not any(codes), "a rank failed, and its traceback is in the captured output"


def serve(*jobs):
    """Call the job that `launch` asked for with its folder, on each of this process's ranks."""
    name, folder, size, *ranks = sys.argv[1:]
    (job,) = (job for job in jobs if job.__name__ == name)
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=_run, args=(job, Path(folder), int(size), int(rank))) for rank in ranks
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    sys.exit(any(child.exitcode for child in children))


def _run(job, folder, size, rank):
    _compile_in_turn(folder)
    store, limit = f"file://{folder / job.__name__}.store", datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", store, limit, size, rank)
    job(folder)
    dist.barrier()


def _compile_in_turn(folder):
    load = native.load

    def load_in_turn(source):
        with (folder / f"{zlib.crc32(source.encode())}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return load(source)

    native.load = load_in_turn
