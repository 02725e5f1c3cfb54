"""One training recipe, run natively in PyTorch, JAX and Keras."""

__version__ = "0.1.0"
