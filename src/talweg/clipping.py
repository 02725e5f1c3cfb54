"""Clipping by the global norm."""

from collections.abc import Iterable
from dataclasses import dataclass

from talweg._config import Config, Positive
from talweg.ops import Array, Ops, work_dtype


@dataclass(frozen=True)
class Clip(Config):
    """Scales the gradients by min(1, norm/‖g‖), where ‖g‖ is taken over all parameters together.

    Args:
        norm: The largest norm that the gradients may have.
        per_replica: Have each replica clip its own gradient before they are averaged, which only
            talweg's train steps can do. By default the average is clipped.

    Examples:
        The gradient's norm is √17, and the step's is 0.1.

        >>> descend(tw.Recipe(tw.SGD(lr=0.1), clip=tw.Clip(norm=1.0)))
        [[0.903, 1.0], [1.0, 1.024]]
    """

    norm: Positive = 1.0
    per_replica: bool = False

    def factor(self, xp: Ops, grad_norm: Array) -> Array:
        """What a gradient of this norm is multiplied by."""
        return self.norm / xp.maximum(grad_norm, self.norm)


def global_norm(xp: Ops, grads: Iterable[Array]) -> Array:
    """‖g‖ over all the arrays, in float32 or wider."""
    grads = list(grads)
    dtype = work_dtype(*map(xp.dtype, grads))
    wide = (xp.astype(grad, dtype) for grad in grads)
    return xp.sqrt(sum(xp.sum(grad * grad) for grad in wide))
