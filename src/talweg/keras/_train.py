"""The data-parallel train step."""

from collections.abc import Callable
from typing import Any

from talweg._config import Size, convert
from talweg.keras._backends import backend
from talweg.keras._learner import Batch
from talweg.keras._optimizer import find_optimizer
from talweg.ops import Array


def train_step(
    loss_fn: Callable[[Any, Batch], Array], model: Any, optimizer: Any, *, micro_batches: int = 1
) -> Callable[[Batch], tuple[Array, Array]]:
    """A compiled `step(batch) -> (loss, grad_norm)` that trains the model in place.

    The loss and the gradient are averages over replicas and micro-batches, weighted by their counts
    of examples. The norm is that of the average gradient without any clipping. The batch is the
    global one, or an element of a distributed `tf.data.Dataset`.

    Args:
        loss_fn: `loss_fn(model, batch)`, the mean loss over the examples that it is given.
        model: The Keras model to train.
        optimizer: A `talweg.keras.Optimizer`, bare or inside a `LossScaleOptimizer`.
        micro_batches: Into how many parts each replica cuts its batch along the first axis. They
            run one after another, and need not be equal.

    Examples:
        >>> def loss_fn(model, batch):
        ...     return keras.ops.mean(model(batch) ** 2)
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> optimizer = tw.keras.Optimizer(tw.SGD(lr=0.01), model=model)
        >>> step = tw.keras.train_step(loss_fn, model, optimizer)
        >>> loss, grad_norm = step(np.ones((8, 4), "float32"))
        >>> optimizer.stats()["step"]
        1
    """
    inner = find_optimizer(optimizer)
    clip = inner.recipe.clip
    if clip and clip.per_replica and inner.gradient_accumulation_steps:
        raise ValueError(
            "Clip(per_replica=True) does not go together with gradient_accumulation_steps, which "
            "would add up clipped gradients: use micro_batches"
        )
    micro_batches = convert(micro_batches, Size, "micro_batches")
    return backend.Learner(loss_fn, model, optimizer, inner, micro_batches)
