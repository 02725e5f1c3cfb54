"""Recipes by name: `auto`, and other libraries' optimisers from their own arguments."""

from talweg.recipe.presets import auto, keras, optax, torch, transformers  # noqa: F401
from talweg.recipe.presets.base import Preset

__all__ = ["PRESETS", "Preset"]

PRESETS = {name: x for name, x in Preset._members.items() if x is not auto.Auto}
"""The presets of other libraries' optimisers, by name. Each has its optimiser's signature."""
