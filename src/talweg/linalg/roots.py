"""(A + δI)^(−1/p) of symmetric semi-definite matrices, with δ = damping + relative_damping·λmax."""

from typing import Literal, NamedTuple

import numpy as np

from talweg.linalg import iterations
from talweg.linalg.products import MATRIX, epsilon, flush, largest_eigenvalue
from talweg.ops import Array, Ops

Method = Literal["eigh", "svd", "newton", "minimax"]

SYNC_FREE: frozenset[Method] = frozenset({"minimax"})
"""The methods that never wait for the device."""


class Solution(NamedTuple):
    """A root, whether it is finite and its method reached its goal, and the δ that was used."""

    root: Array
    ok: Array
    delta: Array


def solve(
    xp: Ops, a: Array, p: int, method: Method, damping: Array, relative_damping: float
) -> tuple[Array, Array]:
    """The roots of float32 or float64 matrices (..., n, n), and `ok` of shape (..., 1, 1).

    No matrix makes it raise or hang, or affects another. Where `ok` is false, the root is not to be
    used and may be NaN. `damping` is a number, or an array of shape (..., 1, 1).
    """
    return solution(xp, a, p, method, damping, relative_damping)[:2]


def solution(
    xp: Ops, a: Array, p: int, method: Method, damping: Array, relative_damping: float
) -> Solution:
    """Run `method` on matrices made finite and scaled to size 1, and scale its answer back."""
    with np.errstate(all="ignore"):
        if not isinstance(damping, int | float):
            damping = xp.astype(damping, xp.dtype(a))
        scale = xp.maximum(xp.max(abs(a), MATRIX), damping)
        unit, shift = a / scale, damping / scale
        # Zero, infinity and NaN all leave NaN here, even the NaN that XLA's maximum overlooks.
        usable = xp.isfinite(xp.sum(unit, MATRIX) + shift)
        shift = xp.where(usable, shift, 1.0)
        root, ok, delta = _METHODS[method](xp, flush(xp, unit), p, shift, relative_damping)
        root = root * xp.where(usable, scale ** (-1 / p), np.nan)
        return Solution(root, ok & xp.isfinite(xp.sum(root, MATRIX)), delta * scale)


def _eigh(xp: Ops, a: Array, p: int, damping: Array, relative_damping: float) -> Solution:
    """Q·(max(Λ, 0) + δ)^(−1/p)·Qᵀ."""
    values, vectors = xp.eigh(a)
    values = xp.maximum(values[..., None, :], 0.0)
    delta = damping + relative_damping * values[..., -1:]
    half = vectors * (values + delta) ** (-0.5 / p)
    return Solution(xp.matmul(half, xp.transpose(half)), values[..., :1] + delta > 0, delta)


def _svd(xp: Ops, a: Array, p: int, damping: Array, relative_damping: float) -> Solution:
    """V·max(Σ, δ)^(−1/p)·Vᵀ of A + δI, in the widest type.

    V stands on both sides: U differs from it only where rounding has left an eigenvalue negative,
    and would carry that sign into the root.
    """
    delta = _delta(xp, a, damping, relative_damping)
    wide, shift = xp.real(a), xp.real(delta)
    _, values, rows = xp.svd(wide + shift * xp.eye(a.shape[-1], wide))
    values = xp.maximum(values[..., None, :], shift)
    root = xp.matmul(xp.transpose(rows) * values ** (-1 / p), rows)
    return Solution(xp.astype(root, xp.dtype(a)), values[..., -1:] > 0, delta)


def _newton(xp: Ops, a: Array, p: int, damping: Array, relative_damping: float) -> Solution:
    delta = _delta(xp, a, damping, relative_damping)
    return Solution(*iterations.newton(xp, a + delta * xp.eye(a.shape[-1], a), p), delta)


def _minimax(xp: Ops, a: Array, p: int, damping: Array, relative_damping: float) -> Solution:
    largest, slack = largest_eigenvalue(xp, a)
    delta = damping + relative_damping * largest
    bound = slack * largest + delta
    # Rounding leaves eigenvalues of A below 0, so plan for a good deal less than δ.
    floor = max(relative_damping / (slack + relative_damping), epsilon(xp, a)) / 8
    root, ok = iterations.minimax(xp, (a + delta * xp.eye(a.shape[-1], a)) / bound, p, floor)
    return Solution(root * bound ** (-1 / p), ok, delta)


def _delta(xp: Ops, a: Array, damping: Array, relative_damping: float) -> Array:
    if relative_damping == 0:
        return damping
    return damping + relative_damping * largest_eigenvalue(xp, a)[0]


_METHODS = {"eigh": _eigh, "svd": _svd, "newton": _newton, "minimax": _minimax}
