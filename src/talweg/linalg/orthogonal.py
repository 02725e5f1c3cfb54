"""Approximate orthogonalisation by Newton–Schulz iteration."""

from collections.abc import Sequence

from talweg.ops import Array, Ops

Round = tuple[float, float, float]
"""(a, b, c): a round maps each singular value x to ax + bx³ + cx⁵."""

_OBLONG = 1.5  # from this ratio of sides on, iterating on the small side takes fewer products
_LEG = 3  # rounds on the small side before float32's errors in it, which compound, start to show


def orthogonalise(xp: Ops, x: Array, rounds: Sequence[Round]) -> Array:
    """Push the singular values of each matrix in a stack from (0, 1] towards 1."""
    rows, columns = x.shape[-2:]
    leg = _LEG if max(rows, columns) > _OBLONG * min(rows, columns) else 1
    # The short leg goes first, while the matrix is at its worst conditioned.
    for end in reversed(range(len(rounds), 0, -leg)):
        xt = xp.transpose(x)
        gram = xp.matmul(x, xt) if rows <= columns else xp.matmul(xt, x)
        factor = _factor(xp, gram, rounds[max(end - leg, 0) : end])
        x = xp.matmul(factor, x) if rows <= columns else xp.matmul(x, factor)
    return x


def _factor(xp: Ops, gram: Array, rounds: Sequence[Round]) -> Array:
    """The symmetric Q for which QX is X after these rounds, from S = XXᵀ alone."""
    identity = xp.eye(gram.shape[-1], gram)
    product = None
    for done, (a, b, c) in enumerate(rounds, 1):
        factor = xp.matmul_add(gram, gram, gram, b, c) + a * identity
        product = factor if product is None else xp.matmul(product, factor)
        if done < len(rounds):
            gram = xp.matmul(xp.matmul(factor, gram), factor)
    return product
