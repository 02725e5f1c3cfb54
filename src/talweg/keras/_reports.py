"""What can be read from a run, wherever Keras has put the optimiser."""

from typing import Any, Literal

import keras
import numpy as np

from talweg._config import convert
from talweg._extras import needs
from talweg.keras._optimizer import find_optimizer
from talweg.keras._pruner import Pruner
from talweg.ops import work_dtype

Format = Literal["scipy", "tensorflow"]


def stats(source: Any) -> dict[str, Any]:
    """The `stats()` of a model's optimiser, or of the one inside a `LossScaleOptimizer`."""
    return find_optimizer(source).stats()


def to_sparse(source: Any, *, format: Format = "scipy") -> dict[str, Any]:
    """The pruned weights of a model, an optimiser or a `Pruner`, by name.

    "scipy" gives CSR arrays in float32 or wider, with all but a kernel's last axis as the rows.
    "tensorflow" gives a `tf.SparseTensor` in the weight's own shape and type.
    """
    export = {"scipy": _csr, "tensorflow": _sparse_tensor}[convert(format, Format, "format")]
    pruned = (source if isinstance(source, Pruner) else find_optimizer(source))._pruned()
    if not pruned:
        raise ValueError("nothing is pruned: there is no Prune in the recipe, or no step was taken")
    as_numpy = keras.ops.convert_to_numpy
    return {name: export(as_numpy(variable), mask) for name, (variable, mask) in pruned.items()}


def _csr(weight: np.ndarray, mask: np.ndarray) -> Any:
    with needs("keras"):
        from scipy import sparse

    matrix = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1)
    values = weight[mask].astype(work_dtype(str(weight.dtype)))
    return sparse.csr_array((values, np.nonzero(matrix)), shape=matrix.shape)


def _sparse_tensor(weight: np.ndarray, mask: np.ndarray) -> Any:
    with needs("keras"):
        import tensorflow as tf

    return tf.SparseTensor(np.argwhere(mask), weight[mask], mask.shape)
