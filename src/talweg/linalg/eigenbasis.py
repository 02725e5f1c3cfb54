"""Eigenvectors of slowly changing semi-definite matrices, largest eigenvalue first.

Both functions take stacks (n, k, k) and report for each matrix (n, 1, 1) whether they succeeded.

Any basis of a null space is as good as another, and a solver's choice there follows its rounding
errors. So the choice is made here, and every library and every number of replicas gets the same.
"""

from talweg.ops import Array, Ops

_NULL = {"float32": 2e-6, "float64": 1e-9}  # shares of the largest eigenvalue that count as zero


def find_basis(xp: Ops, a: Array) -> tuple[Array, Array]:
    """The eigenvectors, or the identity where the solver fails."""
    finite = _finite(xp, a)
    negated, basis = xp.eigh(xp.where(finite, -_normalised(xp, a), 0.0))  # it may hang on NaN
    solved = finite & _finite(xp, basis)
    basis = xp.where(solved, basis, xp.eye(a.shape[-1], a))
    basis = _along_axes(xp, basis, _is_null(xp, -negated[:, None, :]))
    return basis, solved


def improve_basis(xp: Ops, a: Array, basis: Array) -> tuple[Array, Array, Array]:
    """One round of orthogonal iteration from `basis`, which is kept where the solver fails.

    Returns the new basis, the old position (n, 1, k) of each of its columns, and the success.
    """
    image = xp.matmul(_normalised(xp, a), basis)
    order = xp.argsort(-xp.sum(basis * image, -2))
    image = xp.take_columns(image, order)
    improved = xp.qr(image)
    lengths = abs(xp.sum(improved * image, -2))  # of what each column adds to those before it
    solved, null = _finite(xp, lengths), _is_null(xp, lengths)

    def mend() -> Array:
        # A column that adds nothing has come out as noise, and starts from its old self instead.
        old = xp.take_columns(basis, order)
        again = xp.qr(xp.where(null, old, image))
        return xp.where(solved & _finite(xp, again), again, old)

    sound = xp.all(solved) & xp.all(~null[..., :-1])  # the last column has no freedom
    return xp.cond(sound, lambda: improved, mend), order, solved


def _along_axes(xp: Ops, basis: Array, null: Array) -> Array:
    """Turn the `null` columns into eigenvectors of diag(1, ..., k) within the space they span."""
    k = basis.shape[-1]
    ramp = xp.astype(xp.arange(k, basis) + 1, xp.dtype(basis))
    part = xp.where(null, basis, 0.0)
    within = xp.matmul(xp.transpose(part) * ramp, part)
    others = xp.where(null, 0.0, ramp - (k + 1)) * xp.eye(k, basis)  # first, and in their order
    turned = xp.matmul(basis, xp.eigh(within + others)[1])
    return xp.where(null & _finite(xp, turned), turned, basis)


def _is_null(xp: Ops, values: Array) -> Array:
    return values <= _NULL[xp.dtype(values)] * xp.max(values, -1)


def _normalised(xp: Ops, a: Array) -> Array:
    largest = xp.max(a, (-2, -1))
    return a / xp.where(largest > 0, largest, 1.0)


def _finite(xp: Ops, a: Array) -> Array:
    return xp.isfinite(xp.sum(a, (-2, -1)))
