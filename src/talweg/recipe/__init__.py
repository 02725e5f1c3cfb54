"""The recipe, its files and the presets."""

from talweg.recipe.recipe import Recipe, load, preset

__all__ = ["Recipe", "load", "preset"]
