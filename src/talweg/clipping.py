"""Clipping by the global norm."""

from collections.abc import Iterable
from dataclasses import dataclass

from talweg._config import Config, Positive
from talweg.ops import Array, Ops, work_dtype


@dataclass(frozen=True)
class Clip(Config):
    """Scale the gradients by min(1, norm/‖g‖), where ‖g‖ is taken over all parameters together.

    By default this follows the average over replicas. With `per_replica`, each replica clips its
    own gradient before the average, which only the train steps can do.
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
