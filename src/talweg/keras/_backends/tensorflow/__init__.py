"""Keras on TensorFlow."""

from talweg.keras._backends.tensorflow.checkpoints import prepare
from talweg.keras._backends.tensorflow.context import (
    all_sum,
    as_gradient,
    building,
    capacity,
    real,
    replicas,
    restore,
)
from talweg.keras._backends.tensorflow.executor import Executor
from talweg.keras._backends.tensorflow.learner import Learner
from talweg.ops.tensorflow import xp

__all__ = [
    "Executor",
    "Learner",
    "all_sum",
    "as_gradient",
    "building",
    "capacity",
    "prepare",
    "real",
    "replicas",
    "restore",
    "xp",
]
