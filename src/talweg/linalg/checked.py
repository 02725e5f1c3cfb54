"""The inverse root as users call it: arguments checked before, and the result after."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from talweg._config import Config, NonNegative, Size
from talweg.linalg.products import epsilon, power
from talweg.linalg.roots import Method, solution
from talweg.ops import Array, Ops, framework_of, namespace

_TOLERANCE = {"float32": 0.05, "float64": 1e-4}


class InverseRoot(NamedTuple):
    """What `inverse_root` returns. Each field is an array of the matrices' own framework.

    Args:
        root: The inverse root H of each matrix.
        residual: The error ‖Hᵖ(A + δI) − I‖ of each root, as a Frobenius norm.
        converged: Whether each root can be trusted.

    Examples:
        >>> root, residual, converged = tw.linalg.inverse_root(np.stack([np.eye(2), -np.eye(2)]), 2)
        >>> converged.tolist()
        [True, False]
    """

    root: Array
    residual: Array
    converged: Array


@dataclass(frozen=True)
class _Arguments(Config):
    p: Size
    method: Method
    damping: NonNegative
    relative_damping: NonNegative


_Arguments.__name__ = "inverse_root"  # the name that error messages start with


def inverse_root(
    a: Array,
    p: int,
    *,
    method: Method = "eigh",
    damping: float = 0.0,
    relative_damping: float = 0.0,
) -> InverseRoot:
    """The inverse p-th root of symmetric positive semi-definite matrices.

        H = (A + δI)^(−1/p),   δ = damping + relative_damping·λmax

    Half precision gives a float32 root, and no product is rounded to TF32. A matrix with no root
    raises nothing: it comes back unconverged, and the others in its batch are unaffected.

    The residual is measured on the returned root. `converged` means that it is below 0.05 in
    float32 or 1e-4 in float64, which bounds the root's relative error by about as much over p.

    Args:
        a: The matrices A, of shape (..., n, n), as an array of NumPy, torch, JAX or TensorFlow. It
            may be traced.
        p: Which root to take: 2 gives the inverse square root.
        method: "eigh" or "svd" decompose the matrices. "newton" and "minimax" iterate with matrix
            products, and "minimax" does so without ever waiting for the device.
        damping: The fixed part of δ. It may be traced.
        relative_damping: The part of δ that is a share of λmax, each matrix's largest eigenvalue.

    Examples:
        >>> tw.linalg.inverse_root(np.diag([4.0, 16.0]), p=2).root.round(6).tolist()
        [[0.5, 0.0], [0.0, 0.25]]
    """
    given = _Arguments(p, method, damping, relative_damping)
    try:
        relative_damping = float(given.relative_damping)
    except TypeError:
        raise TypeError("inverse_root: relative_damping cannot be traced") from None
    xp = namespace(a)
    a = _matrices(xp, np.asarray(a) if framework_of(a) == "numpy" else a)
    with xp.full_precision() as xp, np.errstate(all="ignore"):
        root, ok, delta = solution(xp, a, given.p, given.method, given.damping, relative_damping)
        residual, doubt = _residual(xp, root, a, delta, given.p)
        converged = ok & (residual + doubt < _TOLERANCE[xp.dtype(a)])
    return InverseRoot(root, residual[..., 0, 0], converged[..., 0, 0])


def _matrices(xp: Ops, a: Array) -> Array:
    """`a` in the type that its root will have."""
    shape, dtype = tuple(a.shape), xp.dtype(a)
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1]:
        raise ValueError(
            f"inverse_root needs square matrices (..., n, n), n ≥ 1, got shape {shape}"
        )
    if dtype.startswith(("int", "uint")):
        return xp.real(a)
    if dtype not in ("float16", "bfloat16", "float32", "float64"):
        raise TypeError(f"inverse_root needs real matrices of at most 64 bits, got {dtype}")
    return xp.astype(a, "float64" if dtype == "float64" else "float32")


def _residual(xp: Ops, root: Array, a: Array, delta: Array, p: int) -> tuple[Array, Array]:
    """The residual, and how much of it the rounding of A + δI could be hiding."""
    eye = xp.eye(a.shape[-1], a)
    inverse, damped = power(xp, root, p), a + delta * eye
    return xp.norm(xp.matmul(inverse, damped) - eye), epsilon(xp, a) * xp.norm(inverse * damped)
