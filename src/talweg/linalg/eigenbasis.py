"""Eigenvectors of slowly changing symmetric matrices, largest eigenvalue first.

Both functions take stacks (n, k, k) and report for each matrix (n, 1, 1) whether they succeeded.
"""

from talweg.ops import Array, Ops


def find_basis(xp: Ops, a: Array) -> tuple[Array, Array]:
    """The eigenvectors, or the identity where the solver fails."""
    a, finite = _normalised(xp, a)
    basis = xp.eigh(-a)[1]
    solved = finite & _finite(xp, basis)
    return xp.where(solved, basis, xp.eye(a.shape[-1], a)), solved


def improve_basis(xp: Ops, a: Array, basis: Array) -> tuple[Array, Array, Array]:
    """One round of orthogonal iteration from `basis`, which is kept where the solver fails.

    Returns the new basis, the old position (n, 1, k) of each of its columns, and the success.
    """
    a, finite = _normalised(xp, a)
    image = xp.matmul(a, basis)
    order = xp.argsort(-xp.sum(basis * image, -2))
    improved = xp.qr(xp.take_columns(image, order))
    solved = finite & _finite(xp, improved)
    return xp.where(solved, improved, xp.take_columns(basis, order)), order, solved


def _normalised(xp: Ops, a: Array) -> tuple[Array, Array]:
    """`a` with entries of at most 1, or zeros if it is not finite: solvers may hang on NaN."""
    finite = _finite(xp, a)
    largest = xp.max(abs(a), (-2, -1))
    return xp.where(finite & (largest > 0), a / largest, 0.0), finite


def _finite(xp: Ops, a: Array) -> Array:
    return xp.isfinite(xp.sum(a * 0, (-2, -1)))
