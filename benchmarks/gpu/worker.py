"""Calls functions in another process, which can be stopped in the middle of a GPU's work."""

import gc
import multiprocessing
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

# What torch, XLA, cuBLAS, cuSOLVER and Python say.
_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "alloc_failed", "memoryerror")


class Worker:
    """Serves one module's functions. A failure ends the process, and the next call starts another.

    So no case inherits the memory, or the CUDA error, of one that failed.
    """

    def __init__(self, module: str) -> None:
        self._module, self._process = module, None

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        """The function's result, or a TimeoutError, a MemoryError or a ChildProcessError."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._module, theirs))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            in_time = self._pipe.poll(seconds)
            answer = self._pipe.recv() if in_time else TimeoutError(f"no end after {seconds:.0f} s")
        except (EOFError, ConnectionError):
            self._process.join(1)
            answer = ChildProcessError(f"the process ended with status {self._process.exitcode}")
        if isinstance(answer, Exception):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(module: str, pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        gc.collect()  # the last call's tensors
        try:
            pipe.send(getattr(import_module(module), function)(*arguments))
        except Exception as error:
            full = any(words in repr(error).lower() for words in _OUT_OF_MEMORY)
            pipe.send(MemoryError() if full else ChildProcessError(traceback.format_exc(limit=-5)))
