"""talweg's AdamW beside Keras' own, on TensorFlow; and what a lazy step costs."""

import os
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf

import talweg as tw
from benchmarks import shapes
from benchmarks.timing import at_most, interleave, show


def stepper(optimizer: keras.Optimizer, named: shapes.Shapes, xla: bool) -> Callable[[], None]:
    """One step in a `tf.function`, as `fit` runs it. On a CPU, `fit` leaves XLA off by default."""
    variables = [
        keras.Variable(tf.random.normal(shape), name=name) for name, shape in named.items()
    ]
    grads = [tf.random.normal(shape) for shape in named.values()]
    optimizer.build(variables)
    step = tf.function(lambda grads: optimizer.apply(grads, variables), jit_compile=xla)
    step = step.get_concrete_function(grads)
    return lambda: step(grads)


def adamw() -> None:
    rows = []
    for title in ("30M in 76", "1M in 52"):
        named, contestants = shapes.SETS[title], {}
        for xla in (False, True):
            builtin = keras.optimizers.AdamW(1e-3, weight_decay=0.01)
            ours = tw.keras.Optimizer(tw.AdamW(1e-3, weight_decay=0.01))
            contestants[f"Keras {xla}"] = stepper(builtin, named, xla)
            contestants[f"talweg {xla}"] = stepper(ours, named, xla)
        calls = 1 if named is shapes.LARGE else 5
        ms = list(
            interleave(contestants, calls=calls, wait=tf.test.experimental.sync_devices).values()
        )
        ratio = at_most(ms[1] / ms[0], 0.5) if named is shapes.LARGE else ms[1] / ms[0]
        rows += [[title, "off", *ms[:2], ratio], [title, "on", *ms[2:], ms[3] / ms[2]]]
    columns = ["parameters", "model's XLA", "Keras", "talweg", "ratio"]
    show("AdamW on TensorFlow, ms per step", columns, rows)


def lookups(rows: int, lazy: bool) -> Callable[[], None]:
    table = keras.Variable(tf.zeros((rows, 64)), name="embeddings")
    optimizer = tw.keras.Optimizer(tw.Recipe(tw.AdamW(), lazy=lazy))
    ids = tf.random.uniform((256,), maxval=rows, dtype="int32")
    grad = tf.IndexedSlices(tf.ones((256, 64)), ids, tf.constant([rows, 64]))
    step = tf.function(lambda grad: optimizer.apply([grad], [table]))
    return lambda: step(grad)


def sparse() -> None:
    rows = []
    for size in (5_000, 500_000):
        contestants = {"dense": lookups(size, False), "lazy": lookups(size, True)}
        rows.append(
            [size, *interleave(contestants, wait=tf.test.experimental.sync_devices).values()]
        )
    show("AdamW on 256 rows of a table of width 64, ms per step", ["rows", "dense", "lazy"], rows)


if __name__ == "__main__":
    print(f"Keras {keras.__version__} on TensorFlow {tf.__version__}")
    adamw()
    sparse()
