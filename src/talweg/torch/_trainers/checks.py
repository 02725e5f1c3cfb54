"""What must be asked of a recipe and its options, whichever trainer is to run them."""

import inspect
from collections.abc import Mapping
from typing import Any

from talweg._config import check_keys
from talweg.engine.routing import all_rules
from talweg.recipe import Recipe
from talweg.schedules import Schedule
from talweg.torch._in_backward import refusals
from talweg.torch._optimizer import Optimizer


def is_scheduled(recipe: Recipe) -> bool:
    """Whether the recipe itself changes any rate over time."""
    rates = (rule.lr for rule in all_rules(recipe).values())
    return recipe.schedule is not None or any(isinstance(lr, Schedule) for lr in rates)


def check_options(caller: str, options: Mapping[str, Any]) -> None:
    """Raise for a keyword that the optimiser would not take."""
    parameters = inspect.signature(Optimizer).parameters.values()
    check_keys(caller, options, [x.name for x in parameters if x.kind is x.KEYWORD_ONLY])


def check_in_backward(
    *, clip: tuple[str, float | None], accumulation: tuple[str, int], scaler: object
) -> None:
    """Raise for what a trainer would do between `backward()` and `step()`.

    `clip` and `accumulation` are the names and the values of this trainer's settings.
    """
    if clip[1]:
        raise refusals.refusal(
            f"the Trainer's {clip[0]}={clip[1]}, which clips after the backward pass. Set it to 0"
        )
    if accumulation[1] > 1:
        raise refusals.refusal(
            f"the Trainer's {accumulation[0]}={accumulation[1]}: accumulation keeps all the "
            "gradients in memory, so there would be nothing to save"
        )
    if scaler is not None:
        raise refusals.refusal(refusals.SCALER)


def flattening_refusal(caller: str, sharder: str, fsdp2: str) -> ValueError:
    """`fsdp2` is the setting that turns FSDP2 on in this trainer."""
    return ValueError(
        f"{caller} cannot serve {sharder}, which gives the optimiser flat pieces of the "
        "parameters: matrix rules, roles and the gradient's norm need whole tensors with their "
        f"shapes. Shard with FSDP2 instead ({fsdp2})"
    )
