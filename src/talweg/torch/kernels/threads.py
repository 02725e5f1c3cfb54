"""Runs a native function on as many threads as torch uses."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

_ELEMENTS_PER_THREAD = 32_768  # fewer are done before another thread has woken up
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_process = os.getpid()


def run(address: int, block: np.ndarray, elements: int) -> None:
    """Call `function(block)` once on each thread, and wait for them all."""
    count = min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD)
    data = block.ctypes.data
    if count < 2 or os.getpid() != _process:  # a forked child has lost its parent's threads
        _Function(address)(data)
    elif parallel := _openmp():
        parallel(address, data, torch.get_num_threads(), 0)
    else:
        list(_pool().map(_Function(address), [data] * count))


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """torch's own team of threads, which spins after each operation and would slow any other."""
    with suppress(OSError, AttributeError):
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        return parallel
    return None


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "talweg")
