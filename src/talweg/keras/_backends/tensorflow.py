"""Keras on TensorFlow: the step as an XLA function, sparse gradients and `tf.distribute`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from talweg.engine import functional, memory
from talweg.engine.tally import Tally
from talweg.keras import _run
from talweg.keras._parameters import Variable
from talweg.keras._run import Grads
from talweg.ops import Array, work_dtype
from talweg.ops.tensorflow import xp


def real() -> str:
    return "float64"


def capacity() -> float:
    """TensorFlow does not tell how much memory a GPU has, but none has more than its host."""
    return memory.host_memory()


@contextmanager
def building(optimizer: Any) -> Iterator[None]:
    """Leave any graph and any one replica, so that new variables get their values everywhere."""
    with tf.init_scope():
        yield


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def all_sum(values: Any) -> Any:
    """A nest of this replica's tensors, summed over all replicas."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return values
    return context.all_reduce(tf.distribute.ReduceOp.SUM, values)


def as_gradient(grad: Any, variable: Variable) -> Array:
    if isinstance(grad, tf.IndexedSlices):
        return grad
    return tf.convert_to_tensor(grad, dtype_hint=variable.dtype)


def dense(grad: Array, shape: Sequence[int]) -> Array:
    """Repeated indices are summed in float32 or wider."""
    if isinstance(grad, tf.IndexedSlices):
        grad = tf.math.unsorted_segment_sum(_wide(grad.values), grad.indices, shape[0])
    return tf.ensure_shape(grad, shape)


def _wide(x: Array) -> Array:
    return xp.astype(x, work_dtype(xp.dtype(x)))


class Run(_run.Run):
    xp = xp

    def value(self, variable: Variable) -> Array:
        tensor = tf.convert_to_tensor(_native(variable))
        # Counts are stored in int64, because an int32 variable cannot live on a GPU.
        return tf.cast(tensor, tf.int32) if tensor.dtype == tf.int64 else tensor

    def paths(self) -> list[str]:
        return ["XLA" if self.jit else "TensorFlow ops"] * len(self.params)

    def apply(self, grads: Grads, clipped_norm: Array) -> None:
        def on_each_device(strategy: Any, grads: Grads, norm: Array) -> None:
            counter = self.state.tally.step.value
            strategy.extended.update(counter, self._apply_here, args=(grads, norm), group=False)

        tf.__internal__.distribute.interim.maybe_merge_call(
            on_each_device, tf.distribute.get_strategy(), grads, clipped_norm
        )

    def _apply_here(self, counter: Variable, grads: Grads, clipped_norm: Array) -> None:
        grads = {i: dense(grad, self.plan.entries[i].parameter.shape) for i, grad in grads.items()}
        with self._watching() if self.may_warn else nullcontext():
            self._compiled(grads, clipped_norm)

    @functools.cached_property
    def _compiled(self) -> Callable[[Grads, Array], None]:
        if not self.jit:
            return self._step
        return tf.function(self._step, jit_compile=True, autograph=False)

    def _step(self, grads: Grads, clipped_norm: Array) -> None:
        params, old = self.read()
        deltas, new = functional.step(
            xp,
            self.plan,
            self.aligned(grads),
            params,
            old,
            scale=self.scale(),
            clipped_norm=clipped_norm,
        )
        for index in self.moved(grads):
            _native(self.params[index]).assign_add(deltas[index])
        self.write(old, new)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Warn of long streaks after a step. XLA cannot call back, so there it is left for later."""
        before = self.tally()
        yield
        after = self.tally()

        def warn(*values: Array) -> None:
            self.warn(Tally(*values[: len(after)]), Tally(*values[len(after) :]))

        if tf.__internal__.get_enclosing_xla_context() is None:
            xp.cond(
                after.alarming(before),
                lambda: tf.py_function(warn, [*after, *before], []) and None,
                lambda: None,
            )


def _native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
