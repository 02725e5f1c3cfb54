"""Approximate orthogonalisation by Newton–Schulz iteration."""

import functools
from collections.abc import Sequence

import numpy as np

from talweg.ops import Array, Ops

Round = tuple[float, float, float]
"""(a, b, c): a round maps each singular value x to ax + bx³ + cx⁵."""

_OBLONG = 1.5  # from this ratio of sides on, iterating on the small side takes fewer products
_LEG = 3  # rounds on the small side before the errors in it, which compound, start to show
_MARGIN = 1.01  # for rounding, above the largest singular value
_CUSHION = 0.024  # no value is folded below this share of the largest
_FLOOR = 1e-4  # a matrix is stretched as if its largest value's square were at least this

# A stretch measures (XXᵀ)², which float16 would lose to underflow. So X is first enlarged as far as
# the range allows (15⁴ < 65,504), and the floor is above what underflow can still hide.
_HALF_HEADROOM, _HALF_FLOOR = 15, 5e-4


def orthogonalise(
    xp: Ops, x: Array, rounds: Sequence[Round], *, stretch: bool = False, half: bool = False
) -> Array:
    """Push the singular values of each matrix in a stack from (0, 1] towards 1.

    With `stretch`, each matrix is first scaled so that its largest is near 1, which saves a round.

    With `half`, the products are in float16. That is as fast as bfloat16, and has three more bits,
    without which the rounds on the small side of an oblong matrix diverge.
    """
    dtype, leg, floor = xp.dtype(x), _LEG, _FLOOR
    if half and stretch:
        x, floor = x * _HALF_HEADROOM, _HALF_FLOOR * _HALF_HEADROOM**2
        leg = 2  # the fitted rounds that go with a stretch are steeper, and magnify errors more
    x = xp.astype(x, "float16") if half else x
    with xp.full_precision() as exact:
        return xp.astype(_iterate(exact, x, rounds, leg, floor if stretch else None), dtype)


def _iterate(xp: Ops, x: Array, rounds: Sequence[Round], leg: int, floor: float | None) -> Array:
    """Run the rounds in the type of `x`, up to `leg` of them on each Gram matrix.

    With a `floor`, the matrix is first stretched so that its largest singular value is near 1.
    """
    (rows, columns), dtype = x.shape[-2:], xp.dtype(x)
    leg = leg if max(rows, columns) > _OBLONG * min(rows, columns) else 1
    # The short leg goes first, while the matrix is at its worst conditioned.
    for end in reversed(range(len(rounds), 0, -leg)):
        xt = xp.transpose(x)
        gram = xp.matmul(x, xt) if rows <= columns else xp.matmul(xt, x)
        if floor and end <= leg:
            scale = 1 / xp.maximum(xp.sqrt(xp.norm(xp.widen(xp.matmul(gram, gram)))), floor)
            factor = _factor(xp, xp.astype(xp.widen(gram) * scale, dtype), rounds[:end])
            factor = xp.astype(xp.widen(factor) * xp.sqrt(scale), dtype)
        else:
            factor = _factor(xp, gram, rounds[max(end - leg, 0) : end])
        x = xp.matmul(factor, x) if rows <= columns else xp.matmul(x, factor)
    return x


@functools.cache
def fitted_rounds(count: int) -> tuple[Round, ...]:
    """Rounds that each leave the narrowest interval around 1 (Amsel et al., arXiv 2505.16932).

    A round lifts the smallest values about fourfold, so more rounds aim at a lower start.
    """
    low, high, rounds = max(1.28 / 4**count, 1e-3), 1.0, []
    for _ in range(count):
        top = _MARGIN * high
        a, b, c = _flattest(max(low, _CUSHION * top), top)
        low, high = (x * (a + b * x**2 + c * x**4) for x in (low, top))
        centre = (low + high) / 2
        low, high = low / centre, high / centre
        rounds.append((a / centre, b / centre, c / centre))
    return tuple(rounds)


def _flattest(low: float, high: float) -> Round:
    """The odd quintic nearest to 1 on an interval, by Remez's exchange."""
    points = np.linspace(low, high, 4)
    for _ in range(20):
        system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], 1)
        a, b, c, _ = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a])))
    return a, b, c


def _factor(xp: Ops, gram: Array, rounds: Sequence[Round]) -> Array:
    """The symmetric Q for which QX is X after these rounds, from S = XXᵀ alone."""
    product = None
    for done, (a, b, c) in enumerate(rounds, 1):
        factor = xp.quadratic(gram, a, b, c)
        product = factor if product is None else xp.matmul(product, factor)
        if done < len(rounds):
            gram = xp.matmul(xp.matmul(factor, gram), factor)
    return product
