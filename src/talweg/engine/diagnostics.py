"""The rms of each parameter's gradient, update and weights, in the last step."""

import math
import warnings
from collections.abc import Mapping, Sequence

from talweg.engine.counters import Counters, readable, storable
from talweg.engine.parameters import listed
from talweg.ops import Array, Ops

FIGURES = ("grad_rms", "update_rms", "weight_rms")
"""The rms of the gradient before any clipping, of the step, and of the weights after it."""

UNMEASURED = -3.0
"""What is stored for each figure until the first step."""

Diagnostics = dict[str, dict[str, float]]


def measure(xp: Ops, grad: Array, delta: Array, weights: Array) -> Array:
    """One parameter's figures, as a vector to store. `grad` may be None, or only some rows."""
    arrays = (delta * 0 if grad is None else grad, delta, weights)
    sums = (xp.astype(xp.sum(xp.widen(x) ** 2), xp.widest_float(x)) for x in arrays)
    squares = xp.concat([xp.reshape(x, (1,)) for x in sums], 0)
    rms = xp.sqrt(squares / max(math.prod(weights.shape), 1))
    return storable(xp, xp.astype(rms, "float32"))


def read(stored: Mapping[str, Sequence[float]]) -> Diagnostics:
    """The stored figures of each parameter, by their names. It is empty before the first step."""
    return {
        name: dict(zip(FIGURES, map(readable, figures), strict=True))
        for name, figures in stored.items()
        if figures[0] != UNMEASURED
    }


def not_asked_for(call: str) -> ValueError:
    return ValueError(f"diagnostics are off: make the optimiser with {call}(..., diagnostics=True)")


def warn_of_skip(found: Diagnostics, counters: Counters) -> None:
    """Name the gradient that began the last streak of skipped steps, given that step's figures."""
    sizes = {name: figures["grad_rms"] for name, figures in found.items()}
    if culprits := [name for name, x in sizes.items() if not math.isfinite(x)]:
        first, *others = culprits
        cause = f"the gradient of {first} is not finite (its rms is {sizes[first]})"
        cause += f", nor is that of {listed(others)}" if others else ""
    else:
        largest = max(sizes, key=sizes.__getitem__)
        cause = f"the gradients' norm overflows, and {largest} has an rms of {sizes[largest]:.3g}"
    which = "step" if counters.skip_streak else "a step before step"
    warnings.warn(
        f"talweg has skipped {which} {int(counters.step)}: {cause}", RuntimeWarning, stacklevel=2
    )
