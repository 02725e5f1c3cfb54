"""Takes `GradScaler`'s scale and its verdict as tensors, so that no step waits to read them.

An optimiser whose `_step_supports_amp_scaling` is true is called at every step, with its gradients
still scaled, and finds `grad_scale` and `found_inf` among its attributes. Where that is false or
ignored, the scaler unscales and decides by itself, which gives the same numbers after a wait.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from talweg.ops.torch import xp
from talweg.torch import _internals, _modes
from talweg.torch._distributed import shards

# Lightning refuses to clip for an optimiser that takes the scale, and Accelerate would no longer
# see that a step was skipped, and would advance its scheduler.
_RELY_ON_THE_SCALER = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def can_take_the_scale(optimizer: torch.optim.Optimizer) -> bool:
    """Whether nobody but the step would notice that the scaler has left its work to it.

    A hook would see scaled gradients, and would run for a skipped step. A wrapper that forwards
    the question would be left with the scale. float16 cannot hold an unscaled gradient.
    """
    if _internals.has_hooks(optimizer) or any(x.dtype == torch.float16 for x in _grads(optimizer)):
        return False
    # This function, the property, whoever reads it, and their caller.
    for package, function in _modes.callers(4):
        if package in _RELY_ON_THE_SCALER or function.startswith("__getattr"):
            return False
    return True


@contextmanager
def unscaled(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    """Unscale the gradients for a step that a scaler has called, and give whether they overflowed.

    If the step raises, all is put back as the scaler expects it for another try.
    """
    found, scale = vars(optimizer)["found_inf"], vars(optimizer).get("grad_scale")
    if scale is not None:
        _multiply(optimizer, xp.real(scale).reciprocal().float())
    try:
        yield xp.astype(found, "bool").reshape(())
    except BaseException:
        if scale is not None:
            _multiply(optimizer, scale)
        for name in ("found_inf", "grad_scale"):
            vars(optimizer).pop(name, None)
        raise


def _multiply(optimizer: torch.optim.Optimizer, factor: Tensor) -> None:
    alike = defaultdict(list)
    for grad in _grads(optimizer):
        part = shards.local(grad, grad)
        alike[part.device, part.dtype, part.layout].append(part)
    for (device, _, _), grads in alike.items():
        _internals.multiply_in_place(grads, factor.reshape(()).to(device))


def _grads(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return (param.grad for param in params if param.grad is not None)
