"""Other libraries' optimisers, from their own arguments and with their own defaults."""

from talweg.recipe.presets import keras, optax, torch, transformers  # noqa: F401
from talweg.recipe.presets.base import Preset

__all__ = ["PRESETS", "Preset"]

PRESETS = Preset._members
"""Each preset by name. Its signature is that of the optimiser which it reproduces."""
