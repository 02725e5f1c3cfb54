"""Variables and replicas under `tf.distribute`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from talweg.engine import memory
from talweg.keras import _hooks
from talweg.keras._backends.tensorflow import checkpoints, slices
from talweg.keras._parameters import Variable
from talweg.ops import Array


def real() -> str:
    return "float64"


def capacity() -> float:
    """The bytes of the host's memory, since TensorFlow does not tell how much a GPU has."""
    return memory.host_memory()


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


@contextmanager
def building(optimizer: Any, variables: Sequence[Variable]) -> Iterator[None]:
    """Enter the strategy's scope in which the optimiser was made, to make its state there.

    It raises if the variables were made in another scope.
    """
    strategy = strategy_of(optimizer)
    for variable in map(native, variables):
        if not strategy.extended.variable_created_in_scope(variable):
            raise ValueError(
                f"{variable.name} and the optimiser were not made in the same strategy.scope()"
            )
    # Keras 3.12 cannot initialise a mirrored variable in a graph, so step out of any.
    with tf.init_scope(), scope(strategy):
        yield
        checkpoints.finish_restoring(optimizer)


def restore(variable: Variable, array: Array) -> None:
    """Assign at once and on all replicas, even from a graph or from one replica."""
    with tf.init_scope():
        for copy in getattr(variable.value, "values", [variable.value]):
            copy.assign(tf.cast(array, copy.dtype))


def all_sum(values: Any) -> Any:
    """A nest of this replica's tensors, summed over all replicas in one batch for each type."""
    if replicas() == 1:
        return values
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError("under a strategy, gradients are applied inside strategy.run")
    flat = tf.nest.flatten(values)
    for dtype in dict.fromkeys(x.dtype for x in flat):
        batch = {i: x for i, x in enumerate(flat) if x.dtype == dtype}
        for i, total in context.all_reduce(tf.distribute.ReduceOp.SUM, batch).items():
            flat[i] = total
    return tf.nest.pack_sequence_as(values, flat)


def as_gradient(grad: Any, variable: Variable) -> Array:
    if slices.is_sparse(grad):
        return slices.Divisible(grad.values, grad.indices, grad.dense_shape)
    return tf.convert_to_tensor(grad, dtype_hint=variable.dtype)


def native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def local(variable: Variable) -> tf.Variable:
    """The variable that one replica may assign to by itself.

    If assignments to it are aggregated over the replicas, that is this replica's own copy.
    """
    variable = native(variable)
    if hasattr(variable, "values") and variable.aggregation != tf.VariableAggregation.NONE:
        return next(copy for copy in variable.values if copy.device == variable.device)
    return variable


def strategy_of(optimizer: Any) -> Any:
    """The strategy in whose scope the optimiser was made."""
    return _hooks.attribute(optimizer, "_distribution_strategy")


def scope(strategy: Any) -> AbstractContextManager[Any]:
    return nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()
