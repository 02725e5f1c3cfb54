"""The optimiser's arguments: which of Keras' options it takes, and which belong to the recipe."""

from typing import Any

from talweg._config import check_keys
from talweg.keras._executor import Jit
from talweg.recipe import Recipe

OPTIONS = (
    "name",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
)
STATEFUL_OPTIONS = ("gradient_accumulation_steps", "use_ema")
"""Each of these makes Keras keep one more array for every variable."""

_IN_THE_RECIPE = {
    "learning_rate": "the rule's lr, and Recipe(schedule=...)",
    "weight_decay": "the rule's weight_decay",
    "clipnorm": "Recipe(clip=Clip(norm=...))",
    "clipvalue": "Recipe(clip=Clip(norm=...))",
    "global_clipnorm": "Recipe(clip=Clip(norm=...))",
}


def check_arguments(recipe: Recipe, jit_compile: Jit, options: dict[str, Any]) -> None:
    """Raise for a bad argument. Options that belong to the recipe are dropped if they are None."""
    for key, place in _IN_THE_RECIPE.items():
        if options.pop(key, None) is not None:
            raise ValueError(f"Optimizer: {key} belongs to the recipe: use {place}")
    check_keys(
        "Optimizer", options, [*OPTIONS, "model", "layouts", "roles", "diagnostics", "jit_compile"]
    )
    if jit_compile not in (True, False, "auto"):
        raise ValueError(
            f"Optimizer: jit_compile must be True, False or 'auto', got {jit_compile!r}"
        )
    if recipe.averages and options.get("use_ema"):
        raise ValueError("Optimizer: the recipe averages the weights already, so drop use_ema")
    if recipe.lazy and options.get("gradient_accumulation_steps"):
        raise ValueError(
            "Optimizer: gradient_accumulation_steps makes every gradient dense, so it does not go "
            "together with Recipe(lazy=True); use train_step(..., micro_batches=n)"
        )
