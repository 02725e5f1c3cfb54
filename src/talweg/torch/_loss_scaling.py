"""Takes `GradScaler`'s scale and its verdict as tensors, so that no step waits to read them.

An optimiser whose `_step_supports_amp_scaling` is true is called at every step, with its gradients
still scaled, and finds `grad_scale` and `found_inf` among its attributes. Where that is false or
ignored, the scaler unscales and decides by itself, which gives the same numbers after a wait.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from talweg.ops.torch import xp
from talweg.torch import _internals, _kernels
from talweg.torch._distributed import shards

# Lightning refuses to clip for an optimiser that takes the scale, and Accelerate would no longer
# see that a step was skipped, and would advance its scheduler.
_RELY_ON_THE_SCALER = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


class Scaling(NamedTuple):
    """The `inverse` of the gradients' scale, if they have one, and whether they `overflowed`."""

    inverse: Any = None
    overflowed: Any = False

    def on(self, device: torch.device) -> "Scaling":
        """As Python values if the device is the host, and otherwise as tensors on it."""
        move = Tensor.item if _kernels.on_host(device) else lambda x: x.to(device)
        return Scaling(*(move(x) if isinstance(x, Tensor) else x for x in self))


def caller_allows_it() -> bool:
    """Whether the code that is reading `_step_supports_amp_scaling` works as well if it is true.

    A wrapper that forwards the question would not: the scale would be left on the wrapper.
    """
    frame = inspect.currentframe()
    for _ in range(4):  # this function, the property, whoever reads it, and their caller
        if frame is None:
            break
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _RELY_ON_THE_SCALER or frame.f_code.co_name.startswith("__getattr"):
            return False
        frame = frame.f_back
    return True


def read(optimizer: torch.optim.Optimizer) -> Scaling | None:
    """What a scaler has left on the optimiser for this step, if anything."""
    found, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found is None and scale is None:
        return None
    inverse = None if scale is None else xp.real(scale).reciprocal().float().reshape(())
    return Scaling(inverse, found.reshape(()) != 0 if isinstance(found, Tensor) else bool(found))


def discard(optimizer: torch.optim.Optimizer) -> None:
    """After an error the scaler does not clear up, and would multiply the next scale by this."""
    for name in ("found_inf", "grad_scale"):
        vars(optimizer).pop(name, None)


def unscale(params: Iterable[Tensor], inverse: Tensor) -> None:
    """Leave the gradients unscaled, as they are after `scaler.step` with any torch optimiser."""
    alike = defaultdict(list)
    for param in params:
        if param.grad is not None:
            grad = shards.local(param.grad, param.grad)
            alike[grad.device, grad.dtype, grad.layout].append(grad)
    for (device, _, _), grads in alike.items():
        _internals.multiply_in_place(grads, inverse.to(device))
