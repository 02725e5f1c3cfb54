"""Recipes as torch optimisers, in other libraries' trainers, and in a data-parallel train step."""

from talweg._extras import needs as _needs

with _needs("torch"):
    from talweg.torch import _pickling
    from talweg.torch._optimizer import Optimizer
    from talweg.torch._pruner import Pruner, to_sparse
    from talweg.torch._scheduler import Scheduler
    from talweg.torch._snapshots import export_state, import_state
    from talweg.torch._train import train_step
    from talweg.torch._trainers.hugging_face import with_recipe
    from talweg.torch._trainers.lightning import lightning_optimizer

__all__ = [
    "Optimizer",
    "Pruner",
    "Scheduler",
    "export_state",
    "import_state",
    "lightning_optimizer",
    "to_sparse",
    "train_step",
    "with_recipe",
]

# A pickle names these classes by this module, so that the private ones are free to move.
Optimizer.__module__ = Pruner.__module__ = Scheduler.__module__ = __name__
_pickling.offer_modules_of_format_1(Optimizer=Optimizer, Pruner=Pruner, Scheduler=Scheduler)
