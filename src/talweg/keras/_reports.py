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
    """The `stats()` of talweg's optimiser, wherever Keras has put it.

    Args:
        source: A compiled model, the optimiser itself, or a `LossScaleOptimizer` around it.

    Examples:
        >>> optimizer = keras.optimizers.LossScaleOptimizer(tw.keras.Optimizer(tw.SGD(lr=0.5)))
        >>> tw.keras.stats(optimizer)
        {'step': 0, 'lr': 0.5, 'grad_norm': None, 'skipped': 0, 'root_failures': 0}
    """
    return find_optimizer(source).stats()


def to_sparse(source: Any, *, format: Format = "scipy") -> dict[str, Any]:
    """The pruned weights as they are now, by name, in a sparse format.

    Args:
        source: A compiled model, talweg's optimiser, or a `Pruner`.
        format: "scipy" gives CSR arrays in float32 or wider, with all but a kernel's last axis as
            the rows. "tensorflow" gives a `tf.SparseTensor` in the weight's own shape and type.

    Examples:
        >>> weight = keras.Variable([[1.0, 2.0], [3.0, 4.0]], name="w")
        >>> recipe = tw.Recipe(tw.SGD(lr=0.5), prune=tw.Prune(0.5, include="w"))
        >>> optimizer = tw.keras.Optimizer(recipe)
        >>> optimizer.apply([keras.ops.ones((2, 2))], [weight])
        >>> tw.keras.to_sparse(optimizer)["w"].data.tolist()
        [2.5, 3.5]
    """
    export = {"scipy": _csr, "tensorflow": _sparse_tensor}[convert(format, Format, "format")]
    pruned = (source if isinstance(source, Pruner) else find_optimizer(source))._pruned()
    if not pruned:
        raise ValueError("nothing is pruned: there is no Prune in the recipe, or no step was taken")
    return {name: export(keras.ops.convert_to_numpy(x)) for name, x in pruned.items()}


def _csr(weight: np.ndarray) -> Any:
    with needs("keras"):
        from scipy import sparse

    matrix = weight.reshape(-1, weight.shape[-1] if weight.ndim else 1)
    return sparse.csr_array(matrix.astype(work_dtype(str(weight.dtype))))


def _sparse_tensor(weight: np.ndarray) -> Any:
    with needs("keras"):
        import tensorflow as tf

    kept = weight != 0
    return tf.SparseTensor(np.argwhere(kept), weight[kept], weight.shape)
