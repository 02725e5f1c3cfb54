"""Fused kernels, generated from a trace of a rule. Internal.

`trace` records the arithmetic, `fusion` cuts the record into kernels and what lies between them,
`cpu` and `cuda` spell a kernel for Numba and for Triton, `tables` tells a launch where its tensors
are, and `program` runs it all. On small blocks, `small_blocks` replaces all but the last kernel by
one launch of the `interpreter`, with instructions from the `assembler` and products from `blas`.
"""

import os

import torch

from talweg.torch._kernels import cpu, cuda
from talweg.torch._kernels.kernel import Backend
from talweg.torch._kernels.trace import Unfusable


def backend_for(device: torch.device) -> Backend:
    if takes_triton(device):
        return cuda
    if device.type == "cpu":
        return cpu
    raise Unfusable(f"there is no kernel for {device.type}")


def takes_triton(device: torch.device) -> bool:
    """Under Triton's interpreter, CPU tensors take the whole path of CUDA tensors."""
    return not on_host(device) and device.type in ("cpu", "cuda")


def on_host(device: torch.device) -> bool:
    """Whether values on this device can be read without waiting."""
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"
