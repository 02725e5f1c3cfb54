"""The train step on TensorFlow, on one device or under a strategy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from talweg.keras import _learner
from talweg.keras._backends.tensorflow import slices
from talweg.keras._backends.tensorflow.context import all_sum, replicas, scope, strategy_of
from talweg.keras._learner import Batch, Measured, cut
from talweg.ops import Array
from talweg.ops.tensorflow import xp


class Learner(_learner.Learner):
    xp = xp
    add = staticmethod(slices.add)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, batch: Batch) -> tuple[Array, Array]:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            raise ValueError(
                "the train step runs the replicas itself: call it outside strategy.run"
            )
        strategy = strategy_of(self.inner)
        whole = not any(_is_distributed(x) for x in tf.nest.flatten(batch))
        if whole:
            batch = _learner.as_tensors(batch)
        with scope(strategy):
            self.build(batch if whole else strategy.experimental_local_results(batch)[0])
        return self._compiled(batch, whole)

    @functools.cached_property
    def _compiled(self) -> Callable[[Batch, bool], tuple[Array, Array]]:
        return tf.function(self._step, autograph=False, reduce_retracing=True)

    def _step(self, batch: Batch, whole: bool) -> tuple[Array, Array]:
        strategy = strategy_of(self.inner)

        def measure(batch: Batch) -> tuple[Array, Array, list[Array]]:
            if whole and replicas() > 1:
                replica = tf.distribute.get_replica_context().replica_id_in_sync_group
                known = tf.get_static_value(replica)
                batch = cut(batch, replica if known is None else int(known), replicas())
            return self.measure(batch)

        def apply(grads: list[Array]) -> None:
            self.optimizer.apply(grads, self.model.trainable_variables)

        loss, norm, grads = strategy.run(measure, (batch,))
        loss, norm = (strategy.experimental_local_results(x)[0] for x in (loss, norm))
        with self.taking_reduced(norm):
            strategy.run(apply, (grads,))
        return loss, norm

    def differentiate(self, batch: Batch, scale: Array) -> tuple[Array, Sequence[Array]]:
        with tf.GradientTape() as tape:
            loss = self.loss(batch)
            scaled = loss * xp.astype(scale, xp.dtype(loss))
        return loss, tape.gradient(scaled, self.model.trainable_variables)

    def after(self, earlier: Measured, batch: Batch) -> Batch:
        with tf.control_dependencies(tf.nest.flatten(earlier, expand_composites=True)):
            return keras.tree.map_structure(lambda x: x if x is None else tf.identity(x), batch)

    def all_sum(self, sums: Measured) -> Measured:
        return all_sum(sums)

    def times(self, x: Array, factor: Array) -> Array:
        if slices.is_sparse(x):
            return tf.IndexedSlices(self.times(x.values, factor), x.indices, x.dense_shape)
        return super().times(x, factor)

    def norm(self, grads: dict[int, Array]) -> Array:
        return super().norm(
            {i: slices.coalesced(x).values if slices.is_sparse(x) else x for i, x in grads.items()}
        )


def _is_distributed(x: Any) -> bool:
    return isinstance(x, tf.distribute.DistributedValues)
