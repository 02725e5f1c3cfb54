"""Turns off, for a while, torch's global permission to round the factors of float32 products.

That permission has two sets of switches: `set_float32_matmul_precision`, and from torch 2.9 on an
`fp32_precision` for each backend. torch raises when it reads two that disagree, so both are set,
and both are put back.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_BACKENDS = [
    backend.matmul
    for backend in (torch.backends.cuda, torch.backends.mkldnn)
    if hasattr(getattr(backend, "matmul", None), "fp32_precision")
]

# The switches belong to the process, so the first thread in sets them and the last out restores.
_lock = threading.Lock()
_users = 0
_restore: Callable[[], None]


@contextmanager
def full_precision() -> Iterator[None]:
    """Within this, float32 products use neither TF32 nor bfloat16."""
    global _users, _restore
    with _lock:
        if not _users:
            _restore = _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _switch_off() -> Callable[[], None]:
    """Ask for full precision, and return the function that undoes it."""
    by_backend = [backend.fp32_precision for backend in _BACKENDS]
    if set(by_backend or [torch.get_float32_matmul_precision()]) <= {"none", "ieee", "highest"}:
        return lambda: None
    for backend in _BACKENDS:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()  # only now is it sure not to raise
    torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for backend, value in zip(_BACKENDS, by_backend, strict=True):
            backend.fp32_precision = "none"  # a value that was inherited goes on being inherited
            if backend.fp32_precision != value:
                backend.fp32_precision = value

    return restore
