"""What differs between the backends of Keras. Only the one in use is imported."""

from importlib import import_module
from typing import Any

import keras

_NAME = keras.backend.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(f"talweg needs Keras on tensorflow, jax or torch, and its backend is {_NAME}")

backend: Any = import_module(f"{__name__}.{_NAME}")
