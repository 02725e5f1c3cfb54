"""The pruning phase of a recipe."""

from dataclasses import dataclass
from typing import Literal

from talweg._config import Config, Size
from talweg.schedules.base import Share


@dataclass(frozen=True)
class Prune(Config):
    """Gradual magnitude pruning (Zhu and Gupta, arXiv 1710.01878)."""

    sparsity: Share
    every: Size = 100
    scope: Literal["tensor", "global"] = "tensor"
    block: tuple[Size, Size] | None = None
    pattern: tuple[Size, Size] | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
