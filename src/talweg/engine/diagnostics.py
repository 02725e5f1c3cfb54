"""The rms of each parameter's gradient, update and weights, in the last step."""

import math
import warnings
from collections.abc import Mapping, Sequence

from talweg.engine.counters import readable, storable
from talweg.engine.parameters import listed
from talweg.ops import Array, Ops

FIGURES = ("grad_rms", "update_rms", "weight_rms")
"""Of the gradient before any clipping, of what the step added, and of the weights after it."""

UNMEASURED = -3.0
"""What is stored for each figure until the first step."""

Diagnostics = dict[str, dict[str, float]]


def measure(xp: Ops, grad: Array, delta: Array, param: Array) -> Array:
    """One parameter's figures, as a vector to store. `param` is from before the step."""
    delta, size = xp.widen(delta), max(math.prod(param.shape), 1)
    arrays = (delta * 0 if grad is None else grad, delta, xp.widen(param) + delta)
    squares = [xp.reshape(xp.sum(xp.widen(x) ** 2), (1,)) for x in arrays]
    return storable(xp, xp.sqrt(xp.concat([xp.astype(x, "float32") for x in squares]) / size))


def read(stored: Mapping[str, Sequence[float]]) -> Diagnostics:
    """The stored figures of each parameter, by their names. It is empty before the first step."""
    return {
        name: dict(zip(FIGURES, map(readable, figures), strict=True))
        for name, figures in stored.items()
        if figures[0] != UNMEASURED
    }


def not_asked_for(call: str) -> ValueError:
    return ValueError(f"diagnostics are off: make the optimiser with {call}(..., diagnostics=True)")


def warn_of_skip(found: Diagnostics, step: int) -> None:
    """Name the gradient that made the guard skip this step."""
    sizes = {name: figures["grad_rms"] for name, figures in found.items()}
    first, *others = [name for name, x in sizes.items() if not math.isfinite(x)] or [None]
    if first is None:
        largest = max(sizes, key=sizes.__getitem__)
        cause = f"the gradients' norm overflows, and {largest} has an rms of {sizes[largest]:.3g}"
    else:
        cause = f"the gradient of {first} is not finite (its rms is {sizes[first]})"
        cause += f", nor is that of {listed(others)}" if others else ""
    warnings.warn(f"talweg has skipped step {step}: {cause}", RuntimeWarning, stacklevel=2)
