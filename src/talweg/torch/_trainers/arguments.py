"""What a recipe takes over from Hugging Face's `TrainingArguments`.

The recipe always has the rule. It has the schedule and the clip if it names them, and otherwise
those of the arguments apply.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from talweg.recipe import Recipe
from talweg.torch._trainers.checks import is_scheduled

_OF_THE_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_OF_THE_OPTIMIZER = ("optim", "optim_args", "optim_target_modules")


def warn_of_ignored(arguments: Any, recipe: Recipe) -> None:
    """Warn of arguments that the recipe overrules, unless they are defaults or agree with it."""
    defaults = {field.name: field.default for field in dataclasses.fields(arguments)}
    ignored = [
        f"{name}={getattr(value, 'value', value)!r} ({instead})"
        for name, agreeing, instead in _taken_over(recipe)
        if name in defaults and (value := getattr(arguments, name))
        if value not in (defaults[name], agreeing)
    ]
    if ignored:
        warnings.warn(
            f"these training arguments are ignored: {'; '.join(ignored)}. Set them in the recipe",
            stacklevel=2,
        )


def _taken_over(recipe: Recipe) -> Iterator[tuple[str, object, str]]:
    """Each argument's name, the value that would agree with the recipe, and what holds instead."""
    rule = recipe.rule
    betas = getattr(rule, "betas", (None, None))
    for name, setting, value in [
        ("learning_rate", "lr", rule.lr),
        ("weight_decay", "weight_decay", getattr(rule, "weight_decay", None)),
        ("adam_beta1", "betas[0]", betas[0]),
        ("adam_beta2", "betas[1]", betas[1]),
        ("adam_epsilon", "eps", getattr(rule, "eps", None)),
    ]:
        has = f"no {setting}" if value is None else f"{setting}={value}"
        yield name, value, f"{rule.title} has {has}"
    for name in _OF_THE_OPTIMIZER:
        yield (
            name,
            None,
            f"the rule is {rule.title}, with state_dtype={recipe.state_dtype}",
        )
    if is_scheduled(recipe):
        for name in _OF_THE_SCHEDULE:
            yield name, "constant", "the recipe has a schedule"
    if recipe.clip:
        yield "max_grad_norm", recipe.clip.norm, f"the recipe clips at {recipe.clip.norm}"
