"""An average of the weights over the steps, which often evaluates better than the last ones."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from talweg._config import Config, Count, Range
from talweg.ops import Array, Ops


@dataclass(frozen=True)
class Average(Config):
    """Keeps an average of the weights, which the optimiser's `averaged()` swaps in.

    It starts from the weights after the first update, as torch's `AveragedModel` does.

    Args:
        decay: After each step, a ← decay·a + (1 − decay)θ. None gives every step the same weight.
        start: The average follows the weights for this many steps, and begins with the next.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> optimizer = tw.torch.Optimizer([weight], tw.Recipe(tw.SGD(1.0), average=tw.Average()))
        >>> for _ in range(3):  # the weight goes to -1, -2 and -3
        ...     optimizer.step()
        >>> with optimizer.averaged():
        ...     weight.item()
        -2.0
    """

    decay: Annotated[float, Range(0, 1, "[)")] | None = None
    _: KW_ONLY
    start: Count = 0

    def share(self, xp: Ops, step: Array) -> Array:
        """How far the average moves towards the new weights, given the steps so far."""
        averaged = xp.real(xp.maximum(step - self.start, 0))
        if self.decay is None:
            return 1 / (averaged + 1)
        return xp.where(averaged > 0, 0 * averaged + (1 - self.decay), 1.0)
