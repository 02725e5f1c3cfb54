"""The part of the train step that all backends share. Each adds its gradients and compilation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import keras
import numpy as np

from talweg.clipping import global_norm
from talweg.ops import Array, Ops, work_dtype

Batch: TypeAlias = Any
"""A nest of arrays with the examples along the first axis."""


class Measured(NamedTuple):
    """A loss, its gradients and the same `clipped` by replica, over `count` examples.

    The gradients are those that exist, by the index of their variable, and carry the loss scale.
    """

    count: Array
    loss: Array
    grads: dict[int, Array]
    clipped: dict[int, Array]


@dataclass(eq=False)
class Learner:
    """The function that `train_step` returns. Each backend has a subclass.

    `inner` is talweg's optimiser. `optimizer` is the one to call, which is either `inner` itself or
    a LossScaleOptimizer around it.
    """

    loss_fn: Callable[[Any, Batch], Array]
    model: Any
    optimizer: Any
    inner: Any
    micro_batches: int

    xp: ClassVar[Ops]

    def __call__(self, batch: Batch) -> tuple[Array, Array]:
        raise NotImplementedError

    def differentiate(self, batch: Batch, scale: Array) -> tuple[Array, Sequence[Array]]:
        """The loss, and the gradient of scale·loss, or None, for each trainable variable."""
        raise NotImplementedError

    def after(self, earlier: Measured, batch: Batch) -> Batch:
        """Make the batch depend on `earlier`, so that two micro-batches never run at once."""
        return batch

    def all_sum(self, sums: Measured) -> Measured:
        return sums

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def times(self, x: Array, factor: Array) -> Array:
        """x·factor in float32 or wider. A factor of 0 gives 0, even for an empty mean's NaN."""
        x = self.wide(x)
        factor = self.xp.astype(factor, self.xp.dtype(x))
        return self.xp.where(factor == 0, 0.0, x * factor)

    def norm(self, grads: dict[int, Array]) -> Array:
        return global_norm(self.xp, grads.values())

    def wide(self, x: Array) -> Array:
        return self.xp.astype(x, work_dtype(self.xp.dtype(x)))

    def loss(self, batch: Batch) -> Array:
        loss = self.loss_fn(self.model, batch)
        if tuple(loss.shape):
            raise ValueError(
                f"loss_fn must return the mean loss, of shape (), got shape {tuple(loss.shape)}"
            )
        return self.wide(loss)

    def build(self, batch: Batch) -> None:
        """Make the variables that do not exist yet."""
        if not getattr(self.model, "built", True):
            with keras.StatelessScope():
                self.loss_fn(self.model, batch)
        if not self.optimizer.built:
            self.optimizer.build(self.model.trainable_variables)

    def measure(self, batch: Batch) -> tuple[Array, Array, list[Array]]:
        """From this replica's batch: the average loss, its gradient's norm, and what to apply."""
        scale = self.optimizer.scale_loss(1.0)
        sums = self._accumulate(batch, scale)
        if self.per_replica:
            own = self.times(self._norm(sums.grads, scale), 1 / self.xp.maximum(sums.count, 1.0))
            factor = self.inner.recipe.clip.factor(self.xp, own)
            sums = sums._replace(clipped=self._each(sums.grads, factor))
        sums = self.all_sum(sums)
        share = 1 / sums.count
        mean = self._each(sums.grads, share)
        grads = self._each(sums.clipped, share) or mean
        aligned = [grads.get(i) for i in range(len(self.model.trainable_variables))]
        return self.times(sums.loss, share), self._norm(mean, scale), aligned

    @property
    def per_replica(self) -> bool:
        clip = self.inner.recipe.clip
        return bool(clip and clip.per_replica)

    def taking_reduced(self, norm: Array) -> Any:
        """The context in which to hand the optimiser what `measure` gave."""
        return self.inner._taking_reduced(norm if self.per_replica else None)

    def _accumulate(self, batch: Batch, scale: Array) -> Measured:
        """Sum the loss and the gradients over the examples, one micro-batch after another."""
        total = None
        for part in _micro_batches(batch, self.micro_batches):
            loss, found = self.differentiate(self.after(total, part) if total else part, scale)
            count = self.xp.real(length(part))
            grads = {i: self.times(x, count) for i, x in enumerate(found) if x is not None}
            term = Measured(count, self.times(loss, count), grads, {})
            total = self._plus(total, term) if total else term
        assert total is not None
        if not total.grads:
            raise ValueError("the loss does not depend on any trainable variable of the model")
        return total

    def _plus(self, a: Measured, b: Measured) -> Measured:
        both = {i: self.add(x, b.grads[i]) for i, x in a.grads.items() if i in b.grads}
        return Measured(a.count + b.count, a.loss + b.loss, a.grads | b.grads | both, {})

    def _each(self, grads: dict[int, Array], factor: Array) -> dict[int, Array]:
        return {i: self.times(x, factor) for i, x in grads.items()}

    def _norm(self, grads: dict[int, Array], scale: Array) -> Array:
        norm = self.norm(grads)
        return norm / self.xp.astype(scale, self.xp.dtype(norm))


def as_tensors(batch: Batch) -> Batch:
    """A global batch as the backend's tensors, in the types that its arrays have."""

    def convert(x: Any) -> Any:
        return keras.ops.convert_to_tensor(x) if isinstance(x, np.ndarray | np.generic) else x

    batch = keras.tree.map_structure(convert, batch)
    if isinstance(count := length(batch), int) and not count:
        raise ValueError("the batch is empty")
    return batch


def length(batch: Batch) -> Array:
    """The number of examples: an int, or a tensor where the shape is not known in advance."""
    return next((keras.ops.shape(x)[0] for x in keras.tree.flatten(batch) if _has_rows(x)), 1)


def cut(batch: Batch, index: Array, parts: int) -> Batch:
    """One of `parts` parts whose sizes differ by at most one, the longer ones first."""
    size, longer = length(batch) // parts, length(batch) % parts

    def start(i: Array) -> Array:
        static = isinstance(i, int) and isinstance(longer, int)
        return i * size + (min if static else keras.ops.minimum)(i, longer)

    rows = slice(start(index), start(index + 1))
    return keras.tree.map_structure(lambda x: x[rows] if _has_rows(x) else x, batch)


def _micro_batches(batch: Batch, parts: int) -> Iterator[Batch]:
    count = length(batch)
    parts = min(parts, count) if isinstance(count, int) else parts
    return iter([batch]) if parts <= 1 else (cut(batch, index, parts) for index in range(parts))


def _has_rows(x: Any) -> bool:
    return len(getattr(x, "shape", ())) > 0
