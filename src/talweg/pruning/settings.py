"""The pruning phase of a recipe."""

from dataclasses import dataclass
from typing import Literal

from talweg._config import Config, Size, WrongType
from talweg.schedules.base import Schedule, Share


@dataclass(frozen=True)
class Prune(Config):
    """Gradual magnitude pruning (Zhu and Gupta, arXiv 1710.01878).

    Of N weights, the round(N(1 − sparsity)) of largest magnitude stay, and the others are held at
    exactly zero. The rule's moments go on as if nothing were pruned.

    Args:
        sparsity: The share of weights at zero: a number or a schedule, such as `SparsityRamp`.
            With a `pattern` (n, m) it is 1 − n/m by default, and a schedule may rise to that.
        every: Steps between choices of the masks. A `SparsityRamp` counts from its begin and makes
            a last choice at its end; anything else counts from 0 and never stops.
        scope: Rank each tensor's weights on their own, or those of all tensors together.
        block: Prune whole blocks of (outputs, inputs), ranked by mean magnitude.
        pattern: Keep n of every m consecutive inputs, such as (2, 4). A convolution's groups run
            along its input channels.
        include: Shell-style patterns of the names to prune, in place of the default: the hidden
            matrices and convolution kernels.
        exclude: Patterns of the names to leave dense.

    Examples:
        Ramp up to 90% of zeros over 1,000 steps, or keep two of every four weights:

        >>> ramp = tw.schedules.SparsityRamp(final=0.9, end=1000)
        >>> recipe = tw.Recipe(tw.AdamW(), prune=tw.Prune(ramp, every=50))
        >>> tw.Prune(pattern=(2, 4)).sparsity
        0.5

        After a step, the smallest weight of the four is at zero.

        >>> descend(tw.Recipe(tw.SGD(lr=0.1), prune=tw.Prune(0.25)))
        [[0.0, 1.0], [1.0, 1.1]]
    """

    sparsity: Share | None = None
    every: Size = 100
    scope: Literal["tensor", "global"] = "tensor"
    block: tuple[Size, Size] | None = None
    pattern: tuple[Size, Size] | None = None
    include: tuple[str, ...] | str | None = None
    exclude: tuple[str, ...] | str = ()

    def _check(self) -> None:
        for key in ("include", "exclude"):
            if isinstance(getattr(self, key), str):
                object.__setattr__(self, key, (getattr(self, key),))
        if self.include == ():
            raise ValueError("Prune: include is empty, so it matches nothing")
        if self.pattern:
            self._check_pattern(*self.pattern)
        elif self.sparsity is None:
            raise WrongType("Prune needs the argument 'sparsity', or a 'pattern'")

    def _check_pattern(self, n: int, m: int) -> None:
        if n > m:
            raise ValueError(f"Prune: pattern {n}:{m} is impossible: it keeps {n} of every {m}")
        if self.block or self.scope == "global":
            other = "block" if self.block else "scope='global'"
            raise ValueError(f"Prune: pattern does not go together with {other}")
        full = 1 - n / m
        sparsity = full if self.sparsity is None else self.sparsity
        highest = max(sparsity._samples()) if isinstance(sparsity, Schedule) else sparsity
        if abs(highest - full) > 1e-9:
            raise ValueError(
                f"Prune: pattern {n}:{m} gives a sparsity of {full!r}, so sparsity must be that "
                f"or rise to it, but it reaches {highest!r}"
            )
        object.__setattr__(self, "sparsity", sparsity)
