"""A search over rate and momentum that walks downhill, so that it has no fixed range."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from talweg.race.entrants import Entrant

_LEAST_MOMENTUM = 0.01  # Nesterov's forms refuse 0
_MOST_MOMENTUM = 0.999


class Offset(NamedTuple):
    """A place in the search: doublings of the rate and of 1 − momentum, from where it began."""

    rate: float
    friction: float


@dataclass
class Search:
    """A compass search. It tries the neighbours of its best setting, then ones half as far away."""

    entrant: Entrant
    losses: dict[Offset, float] = field(default_factory=dict)

    def propose(self) -> Offset:
        if not self.losses:
            return Offset(0, 0)
        for halvings in range(len(self.losses) + 1):
            untried = [s for s in self._neighbours(0.5**halvings) if s not in self.losses]
            if untried:
                return max(untried, key=self._urgency)
        raise AssertionError("there are more distances than trials")

    def record(self, offset: Offset, loss: float | None) -> None:
        self.losses[offset] = math.inf if loss is None else loss

    @property
    def best(self) -> Offset:
        """Of equals the first; but while everything diverges, the lowest rate."""
        if min(self.losses.values()) == math.inf:
            return min(self.losses)
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def on_edge(self) -> bool:
        """Whether, on some side of the best setting, nothing has been tried that could be."""
        return any(map(self._is_outside, self._neighbours(1)))

    def at(self, offset: Offset) -> Entrant:
        return self.entrant.tuned(2**offset.rate, self._momentum(offset))

    def _momentum(self, offset: Offset) -> float | None:
        if self.entrant.momentum is None or offset.friction == 0:
            return self.entrant.momentum
        return max(round(1 - (1 - self.entrant.momentum) * 2**offset.friction, 4), _LEAST_MOMENTUM)

    def _neighbours(self, distance: float) -> list[Offset]:
        rate, friction = best = self.best
        found = [Offset(rate - distance, friction), Offset(rate + distance, friction)]
        momentum = self._momentum(best)
        if momentum is not None and momentum > _LEAST_MOMENTUM:
            found.append(Offset(rate, friction + distance))
        if momentum is not None and momentum < _MOST_MOMENTUM:
            found.append(Offset(rate, friction - distance))
        return found

    def _urgency(self, offset: Offset) -> tuple[bool, int]:
        """Going outward comes first, and then the axis with fewer values tried."""
        axis = 0 if offset.rate != self.best.rate else 1
        return self._is_outside(offset), -len({tried[axis] for tried in self.losses})

    def _is_outside(self, offset: Offset) -> bool:
        """Whether it leaves the best setting on a side where nothing has been tried."""
        for axis, (new, best) in enumerate(zip(offset, self.best, strict=True)):
            if new != best:
                return all((tried[axis] - best) * (new - best) <= 0 for tried in self.losses)
        return False
