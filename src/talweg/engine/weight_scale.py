"""σ, the size of a model's weights before its first step, from which `AutoRate` sets the rate."""

import math
from collections.abc import Sequence

from talweg.engine.parameters import Parameter
from talweg.engine.routing import Route
from talweg.layout import Layout
from talweg.ops import Array, Ops, work_dtype
from talweg.recipe import Recipe
from talweg.rules.base import State

KEY = "weight_scale"
"""The key of σ among the slots of the run. Its value is 0 until the first step measures it."""

_NEXT_TO_ZERO = 0.01  # of a matrix's usual size


def measure(xp: Ops, parameters: Sequence[Parameter], values: Sequence[Array], real: str) -> Array:
    """Measure σ from whole, unsharded parameters, and return it in the type `real`."""
    squares = [xp.astype(x, real) for x in hidden_squares(xp, parameters, values)]
    return xp.astype(from_squares(xp, parameters, squares), real)


def hidden_squares(
    xp: Ops, parameters: Sequence[Parameter], values: Sequence[Array]
) -> list[Array]:
    """The sum of squares of each hidden weight, or of the shard of it that is among `values`."""
    pairs = zip(parameters, values, strict=True)
    wide = (xp.astype(x, work_dtype(p.dtype)) for p, x in pairs if p.role == "hidden")
    return [xp.sum(x * x) for x in wide]


def from_squares(xp: Ops, parameters: Sequence[Parameter], squares: Sequence[Array]) -> Array:
    """The rms of the hidden weights, given their `hidden_squares` over all shards, in one type.

    A layer that starts at zero, or next to it, says nothing of the model's scale and is left out.
    """
    layouts = [p.layout for p in parameters if p.role == "hidden"]
    if not layouts:
        return _usual(parameters)
    total = count = xp.full((), 0.0, xp.dtype(squares[0]))
    for x, layout in zip(squares, layouts, strict=True):
        telling = xp.isfinite(x) & (x > _NEXT_TO_ZERO**2 * _usual_squares(layout))
        total = xp.where(telling, total + x, total)
        count = xp.where(telling, count + float(layout.size), count)
    return xp.where(count == 0, _usual(parameters), xp.sqrt(total / xp.maximum(count, 1.0)))


def factor(recipe: Recipe, route: Route, run: State) -> Array:
    """What the recipe's `auto_rate` multiplies a route's rate by, which without one is 1."""
    if recipe.auto_rate is None or route.has_own_rate(recipe):
        return 1.0
    return recipe.auto_rate.at(run[KEY])


def _usual(parameters: Sequence[Parameter]) -> float:
    """The rms for a model with no hidden weight to measure. A vector has one input."""
    matrices = [p.layout for p in parameters if p.role != "vector" and p.layout.size]
    if not matrices:
        return math.sqrt(1 / 3)
    return math.sqrt(sum(map(_usual_squares, matrices)) / sum(x.size for x in matrices))


def _usual_squares(layout: Layout) -> float:
    """The sum of squares that torch's Linear would start this matrix with: rms = 1/√(3·inputs)."""
    return layout.size / (3 * max(layout.dims[-1], 1))
