"""A recipe in Hugging Face's `Trainer`.

It takes a subclass, which is what the Trainer's manual asks for under FSDP. An optimiser factory
would not see the arguments, and a callback does not hear of every checkpoint before it is saved.
"""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from talweg.recipe import Recipe
from talweg.recipe.recipe import as_recipe
from talweg.rules import Rule
from talweg.torch._distributed.collectives import find_ddp
from talweg.torch._optimizer import Optimizer
from talweg.torch._trainers import checks
from talweg.torch._trainers.arguments import warn_of_ignored

T = TypeVar("T")
_Trainer: Any = object  # stands for the class that the mixin is put before


def with_recipe(trainer_class: type[T], recipe: Recipe | Rule, **options: Any) -> type[T]:
    """A subclass of Hugging Face's `Trainer` that trains by a recipe, alone or under DDP or FSDP2.

    The rule and its settings are the recipe's. So are the schedule and the clip if it has them, and
    otherwise those of the `TrainingArguments` apply. An argument that is ignored gives a warning.
    Once training has begun, `trainer.talweg_optimizer` is the optimiser.

    Args:
        trainer_class: `transformers.Trainer`, or any subclass of it.
        recipe: A recipe or a bare rule.
        **options: Keywords of `Optimizer`, such as `roles` and `layouts`.

    Examples:
        >>> from transformers import Trainer, TrainingArguments
        >>> MuonTrainer = tw.torch.with_recipe(Trainer, tw.Muon(lr=0.02))
        >>> trainer = MuonTrainer(nn.Linear(4, 2), TrainingArguments("run", use_cpu=True))
        >>> trainer.create_optimizer().recipe.rule.title
        'Muon'
    """
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "create_optimizer")):
        raise TypeError(
            "with_recipe takes the class transformers.Trainer or a subclass, as in "
            f"with_recipe(Trainer, recipe)(model, arguments); got {trainer_class!r}"
        )
    checks.check_options("with_recipe", options)
    mixins = () if issubclass(trainer_class, RecipeMixin) else (RecipeMixin,)
    settings = {"_recipe": as_recipe(recipe), "_optimizer_options": options}
    return cast(type[T], type(trainer_class.__name__, (*mixins, trainer_class), settings))


class RecipeMixin(_Trainer):
    """What `with_recipe` changes in a Trainer."""

    _recipe: Recipe
    _optimizer_options: Mapping[str, Any]
    talweg_optimizer: Optimizer | None = None
    """The optimiser itself. `optimizer` is Accelerate's wrapper around it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if sharder := self._flattening_sharder():
            raise checks.flattening_refusal("with_recipe", sharder, 'fsdp_config={"version": 2}')
        self._refuse_another_optimizer()
        self._warn_of_replaced_methods()
        if self._recipe.averages and self.args.load_best_model_at_end:
            raise ValueError(
                "load_best_model_at_end would load a checkpoint's weights without their average, "
                "which is what was evaluated. Turn it off, and resume from the best checkpoint"
            )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        max_grad_norm, optimizer = self.args.max_grad_norm, self.talweg_optimizer
        anew = self.model_init or kwargs.get("resume_from_checkpoint", args and args[0])
        if optimizer and not anew and checks.is_scheduled(self._recipe):
            warnings.warn(
                f"the recipe's schedule goes on from step {optimizer.stats()['step']}, whereas the "
                "Trainer counts from 0 again. To start the schedule again, make a new Trainer",
                stacklevel=2,
            )
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.max_grad_norm = max_grad_norm  # the arguments may serve another Trainer next

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        self._refuse_another_optimizer()
        warn_of_ignored(self.args, self._recipe)
        if self._recipe.clip:
            self.args.max_grad_norm = 0.0
        if self._optimizer_options.get("in_backward"):
            checks.check_in_backward(
                clip=("max_grad_norm", self.args.max_grad_norm),
                accumulation=("gradient_accumulation_steps", self.args.gradient_accumulation_steps),
                scaler=self.accelerator.scaler,
            )
        if self.optimizer is None:
            model = self.model if model is None else model
            self.talweg_optimizer = Optimizer(model, self._recipe, **self._optimizer_options)
            self.optimizer: Any = self.talweg_optimizer
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if not checks.is_scheduled(self._recipe):
            return super().create_scheduler(num_training_steps, optimizer)
        # The Trainer steps and saves a scheduler in any case.
        self.lr_scheduler: Any = LambdaLR(optimizer or self.optimizer, lambda step: 1.0)
        return self.lr_scheduler

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """`evaluate` and `predict` see the averaged weights, if the recipe has any."""
        optimizer = self.talweg_optimizer
        with optimizer.averaged() if optimizer and self._recipe.averages else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.talweg_optimizer and "learning_rate" in logs:
            logs["learning_rate"] = self.talweg_optimizer.stats()["lr"]
        super().log(logs, *args, **kwargs)

    @property
    def model_wrapped(self) -> nn.Module:
        return self._model_wrapped

    @model_wrapped.setter
    def model_wrapped(self, model: nn.Module) -> None:
        """The Trainer sets this after Accelerate has prepared the optimiser, and before it resumes.

        Until now the optimiser has had no group, and therefore no state. With one, Accelerate would
        have gathered the whole state onto every rank's device.
        """
        self._model_wrapped = model
        if not (self.talweg_optimizer and (ddp := find_ddp(model))):
            return
        training = self.talweg_optimizer._training
        if training.process_group is None and self._saves_on_all_ranks():
            training.process_group = ddp.process_group
            training.release()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """All ranks come here, but only the first will ask for the state, so gather it now."""
        optimizer = self.talweg_optimizer
        if optimizer is None or optimizer._training.process_group is None:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        vars(optimizer)["state_dict"] = optimizer.state_dict().copy
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            del vars(optimizer)["state_dict"]

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """Under `in_backward` none is logged: the Trainer would measure only the last gradients."""
        if self.talweg_optimizer and self.talweg_optimizer.in_backward:
            return None
        return super()._get_grad_norm(*args, **kwargs)

    def _saves_on_all_ranks(self) -> bool:
        """Whether divided state could be gathered for each checkpoint. It warns if not."""
        if getattr(self.args, "enable_jit_checkpoint", False):
            reason = "under enable_jit_checkpoint each rank saves when its own signal comes"
        elif not hasattr(super(), "_save_optimizer_and_scheduler"):
            reason = "this release of transformers has no Trainer._save_optimizer_and_scheduler"
        else:
            return True
        warnings.warn(
            f"the optimiser's work is not divided among the ranks: {reason}", stacklevel=3
        )
        return False

    def _refuse_another_optimizer(self) -> None:
        given = (self.optimizer, self.lr_scheduler, self.optimizer_cls_and_kwargs)
        if self.talweg_optimizer is None and any(x is not None for x in given):
            raise ValueError(
                "with_recipe builds the optimiser, so the Trainer takes neither optimizers= nor "
                "optimizer_cls_and_kwargs="
            )

    def _flattening_sharder(self) -> str | None:
        if self.is_deepspeed_enabled:
            return "DeepSpeed"
        if self.is_fsdp_xla_enabled:
            return "XLA's FSDP"
        return "FSDP1" if self.is_fsdp_enabled and not self.accelerator.is_fsdp2 else None

    def _warn_of_replaced_methods(self) -> None:
        """A subclass may have had groups, or parameters outside the model, of its own."""
        names = ["create_optimizer", "get_optimizer_cls_and_kwargs", "get_decay_parameter_names"]
        names += ["create_scheduler"] if checks.is_scheduled(self._recipe) else []
        bases = type(self).__mro__[type(self).__mro__.index(RecipeMixin) + 1 :]
        for name in names:
            for subclass in [base for base in bases if name in vars(base)][:-1]:
                warnings.warn(
                    f"{subclass.__name__}.{name} is not called: the recipe takes its place",
                    stacklevel=3,
                )
