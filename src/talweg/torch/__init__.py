"""Recipes as torch optimisers, and a data-parallel train step."""

from talweg._extras import needs as _needs

with _needs("torch"):
    from talweg.torch._optimizer import Optimizer
    from talweg.torch._pruner import Pruner, to_sparse
    from talweg.torch._scheduler import Scheduler
    from talweg.torch._train import train_step

__all__ = ["Optimizer", "Pruner", "Scheduler", "to_sparse", "train_step"]
