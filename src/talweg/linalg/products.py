"""Powers and the largest eigenvalue of symmetric matrices, from matrix products alone."""

import numpy as np

from talweg.ops import Array, Ops

MATRIX = (-2, -1)

# After k squarings the largest eigenvalue is at worst ln(n)/2ᵏ too low, and usually exact.
_SQUARINGS = {"float32": 9, "float64": 25}


def epsilon(xp: Ops, a: Array) -> float:
    """The spacing of the numbers near 1 in the type of `a`."""
    return float(np.finfo(xp.dtype(a)).eps)


def flush(xp: Ops, a: Array) -> Array:
    """Set to zero any NaN, and any entry so small that products of it would be denormal.

    `a` must be scaled so that its largest entries are about 1.
    """
    return xp.where(abs(a) >= epsilon(xp, a) ** 2, a, 0.0)


def power(xp: Ops, a: Array, p: int) -> Array:
    """Aᵖ for p ≥ 1, by repeated squaring."""
    if p == 1:
        return a
    even = power(xp, xp.matmul(a, a), p // 2)
    return xp.matmul(even, a) if p % 2 else even


def largest_eigenvalue(xp: Ops, a: Array) -> tuple[Array, float]:
    """λmax of semi-definite matrices of size about 1, and a factor that makes it an upper bound.

    The estimate is tr(A^(m+1))/tr(A^m) with m = 2ᵏ, which lies between λmax/n^(1/m) and λmax.
    Unlike power iteration it has no starting vector that could miss the top eigenvector.
    """
    squarings = _SQUARINGS[xp.dtype(a)]
    size = xp.max(abs(a), MATRIX)
    weights = a
    for _ in range(squarings):
        weights = flush(xp, weights / xp.norm(weights))
        weights = xp.matmul(weights, weights)
    # The trace of the weights is 1. No entry exceeds λmax, which keeps indefinite input harmless.
    estimate = xp.maximum(xp.sum(weights * a, MATRIX), size)
    return estimate, a.shape[-1] ** (0.5**squarings)
