"""A callback that logs the rate that was applied, the run's other figures, and its diagnostics."""

from collections.abc import Callable
from typing import Any

import keras

from talweg._config import Size, WrongType, convert
from talweg.keras._optimizer import find_optimizer

_LOGGED = ("lr", "grad_norm", "skipped", "root_failures", "sparsity")


class Monitor(keras.callbacks.Callback):
    """Adds the optimiser's `stats()` to each epoch's logs, as "talweg/lr" and so on.

    That rate is the one that was applied, whereas `learning_rate` is the one before the schedule.
    List it before the callbacks that read the logs.

    Args:
        write: Called as `write(tag, value, step)` with those figures and with any diagnostics,
            whose tags are like "grad_rms/dense/kernel". A TensorBoard writer's `add_scalar` fits.
        every: How many batches lie between two such reports. The end of an epoch has one too.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> recipe = tw.Recipe(tw.SGD(lr=0.25), schedule=tw.schedules.LinearDecay(steps=2))
        >>> model.compile(tw.keras.Optimizer(recipe, model=model), loss="mse")
        >>> x, y = np.ones((8, 4)), np.ones(8)
        >>> run = model.fit(x, y, epochs=2, callbacks=[tw.keras.Monitor()], verbose=0)
        >>> run.history["talweg/lr"]
        [0.25, 0.125]
    """

    def __init__(
        self, write: Callable[[str, float, int], object] | None = None, *, every: int = 100
    ) -> None:
        super().__init__()
        if write is not None and not callable(write):
            raise WrongType(f"Monitor: write must be a function of tag, value and step: {write!r}")
        self._write, self._every = write, convert(every, Size, "Monitor: every")
        self._batches = self._written = 0

    def on_train_begin(self, logs: Any = None) -> None:
        find_optimizer(self.model)  # to fail now, and not after an epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % self._every == 0:
            self._report()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs.update(_tagged(find_optimizer(self.model).stats()))
        self._report()

    def _report(self) -> None:
        if self._write is None or self._written == self._batches:
            return
        self._written, optimizer = self._batches, find_optimizer(self.model)
        stats = optimizer.stats()
        scalars = _tagged(stats)
        for name, figures in optimizer.diagnostics().items() if optimizer._diagnose else ():
            scalars |= {f"{figure}/{name}": value for figure, value in figures.items()}
        for tag, value in scalars.items():
            self._write(tag, value, stats["step"])


def _tagged(stats: dict[str, Any]) -> dict[str, float]:
    return {f"talweg/{key}": stats[key] for key in _LOGGED if stats.get(key) is not None}
