"""The namespace on NumPy arrays and Python numbers."""

import math

import numpy as np

from talweg.ops.base import Array, Ops

_FLAGS, _NUMBERS = (bool, np.bool_), (int, float, np.generic)


class NumPyOps(Ops):
    lib = np

    def real(self, x: Array) -> Array:
        return float(x) if isinstance(x, int | float) else super().real(x)

    # A step's scalars are Python floats, for which `math` is many times quicker.

    def sqrt(self, x: Array) -> Array:
        return math.sqrt(x) if type(x) is float and x >= 0 else np.sqrt(x)

    def expm1(self, x: Array) -> Array:
        return math.expm1(x) if type(x) is float and x <= 0 else np.expm1(x)

    def isfinite(self, x: Array) -> Array:
        return math.isfinite(x) if type(x) is float else np.isfinite(x)

    def in_host_memory(self, x: Array) -> bool:
        return True

    def count(self, x: Array) -> Array:
        return np.count_nonzero(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if type(condition) in _FLAGS and isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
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
