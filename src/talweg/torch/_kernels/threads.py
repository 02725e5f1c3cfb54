"""Runs work on as many threads as torch uses."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import torch

from talweg.torch._kernels.tables import Words

T = TypeVar("T")

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_process = os.getpid()


def run(address: int, block: Words, useful: int) -> None:
    """Call `function(block)` once on each thread and wait, unless only one thread is `useful`."""
    count = min(torch.get_num_threads(), useful)
    data = block.buffer_info()[0]
    if count < 2 or os.getpid() != _process:  # a forked child has lost its parent's threads
        _Function(address)(data)
    elif parallel := _openmp():
        parallel(address, data, torch.get_num_threads(), 0)
    else:
        list(_pool().map(_Function(address), [data] * count))


def spare() -> int:
    """How many threads `each` can use."""
    return torch.get_num_threads() if _openmp() and os.getpid() == _process else 1


def each(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of Python functions, run side by side. Needs `spare` threads.

    Inside OpenMP's team torch's own operations take one thread each, which suits those that
    gain little from more.
    """
    futures = [Future[T]() for _ in tasks]
    waiting = iter(list(zip(tasks, futures, strict=True)))

    def work(_: object) -> None:
        for task, future in waiting:
            try:
                future.set_result(task())
            except BaseException as error:  # nothing can be raised through C
                future.set_exception(error)

    parallel = _openmp()
    assert parallel is not None
    parallel(_Function(work), 0, torch.get_num_threads(), 0)
    return [future.result(timeout=0) for future in futures]


@functools.cache
def _openmp() -> Callable[[Any, int, int, int], None] | None:
    """The function that runs work on torch's own OpenMP threads, or None if there is none.

    Those threads spin after each operation, and would slow any others.
    """
    with suppress(OSError, AttributeError):
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        return parallel
    return None


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "talweg")
