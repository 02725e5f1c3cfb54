"""A recipe in Lightning, whose ranks all call `state_dict()` when it saves."""

import warnings
from contextlib import ExitStack
from importlib import import_module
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

    Return it from `configure_optimizers`. If the recipe averages the weights, `fit` validates the
    average.

    Args:
        module: The module that is being fitted.
        recipe: A recipe or a bare rule.
        **options: Keywords of `Optimizer`, such as `groups`, `roles` and `layouts`.

    Examples:
        >>> import lightning
        >>> class Task(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(4, 2)
        ...
        ...     def training_step(self, batch):
        ...         return self.layer(batch).square().mean()
        ...
        ...     def configure_optimizers(self):
        ...         return tw.torch.lightning_optimizer(self, tw.AdamW(lr=0.01))
        >>> trainer = lightning.Trainer(accelerator="cpu", max_steps=2, barebones=True)
        >>> trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
        >>> trainer.optimizers[0].stats()["step"]
        2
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
    optimizer = Optimizer(trainer.model, recipe, **options)
    others = [x for x in trainer.callbacks if not isinstance(x, _Averaging)]
    trainer.callbacks[:] = [_averaging(module, optimizer), *others] if recipe.averages else others
    return optimizer


class _Averaging:
    """Swaps the averaged weights in for validation. It comes first, to end before a checkpoint."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._swap = optimizer, ExitStack()

    def on_validation_start(self, trainer: Any, _: object) -> None:
        if trainer.state.fn == "fit":  # `validate` may have loaded other weights
            self._swap.enter_context(self._optimizer.averaged())

    def on_validation_end(self, *_: object) -> None:
        self._swap.close()

    on_exception = on_validation_end


def _averaging(module: nn.Module, optimizer: Optimizer) -> _Averaging:
    """An `_Averaging` that is a `Callback` of whichever Lightning package the module is from."""
    base = next(x for x in type(module).__mro__ if x.__name__ == "LightningModule")
    package = import_module(base.__module__.partition(".core")[0])
    return type("Averaging", (_Averaging, package.Callback), {})(optimizer)


def _class_names(x: object) -> set[str]:
    """The names of an object's classes, since Lightning's two packages each have their own."""
    return {base.__name__ for base in type(x).__mro__}
