"""Recipes as optax transformations, and a data-parallel train step."""

from talweg._extras import needs as _needs

with _needs("jax"):
    from talweg.jax._averages import averaged
    from talweg.jax._optimizer import optimizer, pruner, schedule
    from talweg.jax._reports import diagnostics, explain, stats, to_sparse
    from talweg.jax._snapshots import export_state, import_state
    from talweg.jax._train import train_step
    from talweg.jax._upgrade import upgrade

__all__ = [
    "averaged",
    "diagnostics",
    "explain",
    "export_state",
    "import_state",
    "optimizer",
    "pruner",
    "schedule",
    "stats",
    "to_sparse",
    "train_step",
    "upgrade",
]
