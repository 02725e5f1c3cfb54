"""Gradual magnitude pruning, written once against the array namespace."""

from talweg.pruning.settings import Prune

__all__ = ["Prune"]
