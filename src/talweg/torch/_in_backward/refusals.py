"""Refuses what `in_backward` cannot serve, where that is known before any weight changes."""

from collections.abc import Iterable

from torch import Tensor

from talweg.engine.routing import all_rules
from talweg.recipe import Recipe
from talweg.recipe.needs import needs_of
from talweg.torch import _modes
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import world_size

SCALER = (
    "a GradScaler, which unscales the gradients and looks for an overflow only after the backward "
    "pass. Train in bfloat16, which needs no scaler"
)


def refusal(what: str) -> ValueError:
    return ValueError(f"in_backward=True cannot serve {what}")


def check_recipe(recipe: Recipe) -> None:
    if recipe.clip:
        raise refusal(
            "a clip, which needs the norm of all the gradients before the first update. To drop it "
            "from a recipe such as talweg.auto's, use dataclasses.replace(recipe, clip=None)"
        )
    if recipe.guarded:
        raise refusal("skip_nonfinite, which must see all the gradients before the first update")
    for rule in all_rules(recipe).values():
        if needs_of(rule).summands:
            raise refusal(f"{rule.title}, which sums over all the parameters before it updates any")


def check_alone(process_group: object, params: Iterable[Tensor]) -> None:
    """Raise if the run has other ranks at all, since DDP may wrap the model unnoticed."""
    if any(map(shards.is_sharded, params)):
        raise refusal("FSDP2 or other DTensors, whose gradients are reduced after they arrive")
    if process_group is not None or world_size() > 1:
        raise refusal(
            "DDP, FSDP2 or any other run on several ranks: each rank would apply its own "
            "gradients before they are averaged"
        )


def is_scaler_asking() -> bool:
    """Whether `GradScaler.step` is what reads an attribute, perhaps through wrappers."""
    return ("torch", "step") in _modes.callers(8)
