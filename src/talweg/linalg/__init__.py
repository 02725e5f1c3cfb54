"""Matrix functions on arrays of NumPy, torch, JAX and TensorFlow."""

from talweg.linalg.checked import InverseRoot, inverse_root

__all__ = ["InverseRoot", "inverse_root"]
