"""The namespace on NumPy arrays and Python numbers."""

import numpy as np

from talweg.ops.base import Array, Ops


class NumPyOps(Ops):
    lib = np

    def real(self, x: Array) -> Array:
        return float(x) if isinstance(x, int | float) else super().real(x)

    def in_host_memory(self, x: Array) -> bool:
        return True

    def count(self, x: Array) -> Array:
        return np.count_nonzero(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if isinstance(condition, bool | np.bool_) and np.isscalar(a) and np.isscalar(b):
            return a if condition else b
        return super().where(condition, a, b)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        try:
            return super().eigh(a)
        except np.linalg.LinAlgError:
            return a[..., 0] * np.nan, a * np.nan

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        try:
            return super().svd(a)
        except np.linalg.LinAlgError:
            return a * np.nan, a[..., 0] * np.nan, a * np.nan


xp = NumPyOps()
