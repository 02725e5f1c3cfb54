"""Counts the pruned weights' zeros. The masks would be wrong once other weights were loaded."""

import math
from collections.abc import Mapping
from typing import Any

from talweg.engine import report
from talweg.keras._backends import backend
from talweg.ops import Array


def count_kept(weights: Mapping[str, Array]) -> dict[str, int]:
    """How many elements of each are not zero."""
    with backend.xp.wide_types():
        return {name: int(backend.xp.count(x != 0)) for name, x in weights.items()}


def sparsity_stats(weights: Mapping[str, Array]) -> dict[str, Any]:
    sizes = {name: math.prod(x.shape) for name, x in weights.items()}
    return report.sparsity_stats(count_kept(weights), sizes)
