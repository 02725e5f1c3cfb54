"""A rate that follows from the size of the initial weights and the length of the run."""

import math
from dataclasses import dataclass

from talweg._config import Config, Size
from talweg._warnings import warn
from talweg.ops import Array

# By version. A released entry never changes, since a recipe's numbers must not move.
_COEFFICIENTS = {1: 14.0}
_SUSPECT_FACTOR = 0.05


@dataclass(frozen=True)
class AutoRate(Config):
    """Makes the `lr` of a recipe's rule a factor on a rate that needs no tuning.

        rate = lr × schedule × 14σ/√steps

    σ is the rms of the hidden weights before the first step, and is kept in the optimiser's state.
    The law was fitted for Muon, whose step then moves a matrix by 2.8/√steps of its first size.
    Overrides with a rate of their own keep that rate.

    Args:
        steps: The length of the run.
        version: The version of the law. A better law gets a new one, and the default stays 1.

    Examples:
        The weights have an rms of 1, so the rate is 14/√10,000 = 0.14.

        >>> descend(tw.Recipe(tw.Lion(lr=1.0), auto_rate=tw.AutoRate(steps=10_000)))
        [[0.86, 1.0], [1.0, 1.14]]
    """

    steps: Size
    version: Size = 1

    def _check(self) -> None:
        if self.version not in _COEFFICIENTS:
            raise ValueError(
                f"auto has no version {self.version} in this talweg, whose newest is "
                f"{max(_COEFFICIENTS)}: upgrade talweg"
            )

    def at(self, weight_scale: Array) -> Array:
        """The rate for weights of this rms."""
        return _COEFFICIENTS[self.version] / math.sqrt(self.steps) * weight_scale

    def check_factor(self, lr: object, owner: str) -> None:
        """Warn of an `lr` that was probably meant as a rate."""
        if isinstance(lr, float) and 0 < lr < _SUSPECT_FACTOR:
            warn(
                f"{owner} has lr={lr:g}, which under auto is a factor on the rate that it chooses, "
                "so these weights will hardly move. Leave it at 1, or give them a rate of their "
                'own in the recipe, as in overrides={"pattern": {"lr": 1e-3}}'
            )

    @property
    def formula(self) -> str:
        return f"{_COEFFICIENTS[self.version]:g} × rms / sqrt({self.steps:,})"
