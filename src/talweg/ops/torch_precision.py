"""Turns off, for a while, torch's global permission to round inside matrix products.

For float32 it has two sets of switches: `set_float32_matmul_precision`, and from torch 2.9 on an
`fp32_precision` for each backend. torch raises when it reads two that disagree, so both are set,
and both are put back.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_BACKENDS = [
    backend.matmul
    for backend in (torch.backends.cuda, torch.backends.mkldnn)
    if hasattr(getattr(backend, "matmul", None), "fp32_precision")
]

# The switches belong to the process, so the first thread in sets them and the last out restores.
_lock = threading.Lock()
_users = 0
_undo = ExitStack()


@contextmanager
def full_precision() -> Iterator[None]:
    """Within this, float32 products use neither TF32 nor bfloat16, and float16 sums in float32."""
    global _users
    with _lock:
        if not _users:
            _widen_float16_sums()
            _switch_tf32_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _widen_float16_sums() -> None:
    switches = torch.backends.cuda.matmul
    for name in ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"):
        if getattr(switches, name, False):
            setattr(switches, name, False)
            _undo.callback(setattr, switches, name, True)


def _switch_tf32_off() -> None:
    by_backend = [backend.fp32_precision for backend in _BACKENDS]
    if set(by_backend or [torch.get_float32_matmul_precision()]) <= {"none", "ieee", "highest"}:
        return
    for backend in _BACKENDS:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()  # only now is it sure not to raise
    torch.set_float32_matmul_precision("highest")

    @_undo.callback
    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for backend, value in zip(_BACKENDS, by_backend, strict=True):
            backend.fp32_precision = "none"  # a value that was inherited goes on being inherited
            if backend.fp32_precision != value:
                backend.fp32_precision = value
