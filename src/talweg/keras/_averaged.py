"""A callback that has Keras evaluate the averaged weights."""

from contextlib import ExitStack
from typing import Any

import keras

from talweg.engine.averages import none_kept
from talweg.keras._optimizer import find_optimizer


class Averaged(keras.callbacks.Callback):
    """Swaps the averaged weights in for validation, `evaluate` and `predict`, and back afterwards.

    Training, and any checkpoint that is saved between epochs, keep the weights themselves.
    """

    def __init__(self) -> None:
        super().__init__()
        self._swap = ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        self._swap.close()  # an evaluation that raised has had no end
        if not find_optimizer(self.model).recipe.averages:
            raise none_kept()  # now, and not after an epoch

    def on_test_begin(self, logs: Any = None) -> None:
        self._swap.enter_context(find_optimizer(self.model).averaged())

    def on_test_end(self, logs: Any = None) -> None:
        find_optimizer(self.model)  # on JAX, this gives the variables their values back
        self._swap.close()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end
