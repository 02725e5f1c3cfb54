"""A recipe in Lightning, whose ranks all call `state_dict()` when it saves."""

import warnings
from typing import Any

from torch import nn

from talweg.recipe import Recipe
from talweg.recipe.recipe import as_recipe
from talweg.rules import Rule
from talweg.torch._optimizer import Optimizer
from talweg.torch._trainers import checks

_FLATTENING = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1",
    "XLAFSDPStrategy": "XLA's FSDP",
}


def lightning_optimizer(module: nn.Module, recipe: Recipe | Rule, **options: Any) -> Optimizer:
    """The optimiser for a `LightningModule`, alone or under DDP or FSDP2.

        def configure_optimizers(self):
            return tw.torch.lightning_optimizer(self, recipe)

    Args:
        module: The module that is being fitted.
        recipe: A recipe or a bare rule.
        options: Keywords of `Optimizer`, such as `groups`, `roles` and `layouts`.
    """
    if "LightningModule" not in _class_names(module):
        raise TypeError(f"lightning_optimizer takes a LightningModule, got {type(module).__name__}")
    checks.check_options("lightning_optimizer", options)
    recipe = as_recipe(recipe)
    trainer: Any = module.trainer
    for name in _class_names(trainer.strategy) & _FLATTENING.keys():
        raise checks.flattening_refusal(
            "lightning_optimizer", _FLATTENING[name], "ModelParallelStrategy"
        )
    if recipe.clip and trainer.gradient_clip_val:
        raise ValueError(
            f"the recipe clips at {recipe.clip.norm}, and the Trainer would clip before it with "
            f"gradient_clip_val={trainer.gradient_clip_val}; keep only one of them"
        )
    if options.get("in_backward"):
        checks.check_in_backward(
            clip=("gradient_clip_val", trainer.gradient_clip_val),
            accumulation=("accumulate_grad_batches", trainer.accumulate_grad_batches),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
    monitored = any("LearningRateMonitor" in _class_names(x) for x in trainer.callbacks)
    if monitored and checks.is_scheduled(recipe):
        warnings.warn(
            "LearningRateMonitor logs the rate before the recipe's schedule. The rate that was "
            'applied is self.optimizers().stats()["lr"]',
            stacklevel=2,
        )
    # The trainer's model is the module inside DDP's wrapper, which brings the process group.
    return Optimizer(trainer.model, recipe, **options)


def _class_names(x: object) -> set[str]:
    """Lightning comes as two packages, each with its own copy of every class."""
    return {base.__name__ for base in type(x).__mro__}
