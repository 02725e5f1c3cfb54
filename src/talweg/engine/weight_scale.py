"""σ, the size of a model's weights before its first step, from which `AutoRate` sets the rate."""

import math
from collections.abc import Sequence

from talweg.engine.parameters import Parameter
from talweg.engine.routing import Route
from talweg.ops import Array, Ops, work_dtype
from talweg.recipe import Recipe
from talweg.rules.base import State

KEY = "weight_scale"
"""Among the slots of the run. It is 0 until the first step measures it."""


def measure(xp: Ops, parameters: Sequence[Parameter], values: Sequence[Array], real: str) -> Array:
    """Of whole parameters, in the type `real`."""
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

    A layer that starts at zero says nothing of the model's scale, and is left out.
    """
    sizes = [float(p.layout.size) for p in parameters if p.role == "hidden"]
    if not sizes:
        return _usual(parameters)
    count = sum(xp.sign(x) * size for x, size in zip(squares, sizes, strict=True))
    measured = xp.sqrt(sum(squares) / xp.maximum(count, 1.0))
    return xp.where(count == 0, _usual(parameters), measured)


def factor(recipe: Recipe, route: Route, run: State) -> Array:
    """What the recipe's `auto_rate` multiplies a route's rate by, or None if nothing does."""
    if recipe.auto_rate is None or route.has_own_rate(recipe):
        return None
    return recipe.auto_rate.at(run[KEY])


def _usual(parameters: Sequence[Parameter]) -> float:
    """For a model with no hidden weight to measure: the rms that torch's Linear starts with.

    That is 1/√(3·inputs), and a vector counts as having one input.
    """
    matrices = [p.layout for p in parameters if p.role != "vector" and p.layout.size]
    if not matrices:
        return math.sqrt(1 / 3)
    squares = sum(layout.size / (3 * layout.dims[-1]) for layout in matrices)
    return math.sqrt(squares / sum(layout.size for layout in matrices))
