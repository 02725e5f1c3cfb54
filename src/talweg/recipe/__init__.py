"""The recipe, its files and the presets."""

from talweg.recipe.recipe import Recipe

__all__ = ["Recipe"]
