"""talweg for Keras 3, on the TensorFlow, JAX and torch backends."""

from talweg._extras import needs

with needs("keras"):
    from talweg.keras._averaged import Averaged
    from talweg.keras._monitor import Monitor
    from talweg.keras._optimizer import Optimizer
    from talweg.keras._pruner import Pruner
    from talweg.keras._reports import stats, to_sparse
    from talweg.keras._schedule import schedule
    from talweg.keras._snapshots import export_state, import_state
    from talweg.keras._train import train_step

__all__ = [
    "Averaged",
    "Monitor",
    "Optimizer",
    "Pruner",
    "export_state",
    "import_state",
    "schedule",
    "stats",
    "to_sparse",
    "train_step",
]
