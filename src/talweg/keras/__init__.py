"""talweg for Keras 3, on the TensorFlow, JAX and torch backends."""

from talweg._extras import needs

with needs("keras"):
    from talweg.keras._optimizer import Optimizer

__all__ = ["Optimizer"]
