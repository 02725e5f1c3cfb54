"""B^(−1/p) by coupled iterations, which need matrix products only.

Both keep M = HᵖB while they drive M to I: with a polynomial T(M), H becomes HT and M becomes TᵖM.
"""

import functools

from talweg.linalg.products import MATRIX, epsilon, power
from talweg.ops import Array, Ops

_NEWTON_ROUNDS = 100


def newton(xp: Ops, b: Array, p: int) -> tuple[Array, Array]:
    """The Schur–Newton iteration of Guo and Higham (2006): the best H, and whether M reached I.

    The error in M is not monotone, so a matrix stops only when it has arrived, or has left the
    region of convergence. It then rests at M = I while the others in its batch go on.
    """
    eye = xp.eye(b.shape[-1], b)
    tolerance = 4 * p * epsilon(xp, b)

    def unfinished(carry: tuple[Array, ...]) -> Array:
        rounds, _, _, error, _, _ = carry
        return (rounds < _NEWTON_ROUNDS) & ~xp.all(stopped(error))

    def stopped(error: Array) -> Array:
        return ~((error > tolerance) & (error < p + 1))

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rounds, m, h, error, best, least = carry
        m = xp.where(stopped(error), eye, m)
        t = eye + (eye - m) / p
        m, h = xp.matmul(power(xp, t, p), m), xp.matmul(h, t)
        error = xp.where(stopped(error), error, xp.max(abs(m - eye), MATRIX))
        better = error < least
        return rounds + 1, m, h, error, xp.where(better, h, best), xp.where(better, error, least)

    z = (1 + p) / (2 * xp.norm(b))
    m, h = z * b, z ** (1 / p) * eye
    error = xp.max(abs(m - eye), MATRIX)
    start = (xp.full((), 0, "int32", b), m, h, error, h, error)
    *_, best, least = xp.while_loop(unfinished, advance, start)
    return _symmetric(xp, best), least <= tolerance


def minimax(xp: Ops, b: Array, p: int, floor: float) -> tuple[Array, Array]:
    """H for eigenvalues in [floor, 1], in rounds fixed beforehand, and whether M reached I."""
    eye = xp.eye(b.shape[-1], b)
    tolerance = max(epsilon(xp, b), 1e-14)
    m, h = b, None
    for constant, slope in _minimax_rounds(p, floor, tolerance):
        t = constant * eye - slope * m
        m, h = xp.matmul(power(xp, t, p), m), t if h is None else xp.matmul(h, t)
    return _symmetric(xp, h), xp.all(abs(m - eye) <= 16 * p * tolerance, MATRIX)


def _symmetric(xp: Ops, h: Array) -> Array:
    return (h + xp.transpose(h)) / 2


@functools.cache
def _minimax_rounds(p: int, floor: float, tolerance: float) -> tuple[tuple[float, float], ...]:
    """(a, b) of each round's T = aI − bM.

    A round maps each eigenvalue x of M^(1/p) to x(a − bxᵖ), and a, b make the image of the interval
    [low, high] as narrow as it can be around 1. Two margins keep float32 stable: the interval is
    stretched by 1%, and its top is never folded below 0.3 of itself. What they protect is M, so
    beyond p = 4 they shrink to keep their effect on xᵖ.
    """
    stretch, fold, near = (margin ** min(1, 4 / p) for margin in (1.01, 0.3, 0.9))
    low, high = floor ** (1 / p), 1.0
    rounds = []
    while 1 - low >= tolerance:
        top = high if low >= near * high else stretch * high
        knee = max(low, fold * top)
        sigma = sum(top**i * knee ** (p - i) for i in range(p + 1))
        summit = (sigma / (p + 1)) ** (1 / p)
        low, high = (x * (sigma - x**p) for x in (low, summit))
        slope = 2 / (low + high)
        low, high = slope * low, slope * high
        rounds.append((slope * sigma, slope))
    return tuple(rounds)
