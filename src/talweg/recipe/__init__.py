"""The recipe, its files and the presets."""

from talweg.recipe.auto_rate import AutoRate
from talweg.recipe.recipe import Recipe, auto, load, preset

__all__ = ["AutoRate", "Recipe", "auto", "load", "preset"]
