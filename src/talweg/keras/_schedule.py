"""talweg's schedules for any Keras optimiser."""

from collections.abc import Mapping
from typing import Any, Self

import keras

from talweg._config import NonNegative, convert
from talweg.ops import Array, work_dtype
from talweg.schedules import Schedule


@keras.saving.register_keras_serializable(package="talweg")
class LearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """lr·schedule(step)."""

    def __init__(self, schedule: Schedule, lr: float) -> None:
        self.schedule = convert(schedule, Schedule, "schedule")
        self.lr = convert(lr, NonNegative, "lr")

    def __call__(self, step: Array) -> Array:
        rate = self.lr * self.schedule(keras.ops.convert_to_tensor(step))
        return keras.ops.cast(rate, work_dtype(keras.config.floatx()))

    def get_config(self) -> dict[str, Any]:
        return {"schedule": self.schedule.to_dict(), "lr": self.lr}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(Schedule.from_dict(config["schedule"]), config["lr"])


def schedule(schedule: Schedule, lr: float = 1.0) -> Any:
    """A `LearningRateSchedule` of lr × schedule(step), for any Keras optimiser.

    It is saved with the model.

    Args:
        schedule: One of `talweg.schedules`.
        lr: The rate that it multiplies.

    Examples:
        >>> rate = tw.keras.schedule(tw.schedules.Warmup(steps=4), lr=0.5)
        >>> optimizer = keras.optimizers.Adam(rate)
        >>> float(rate(2))
        0.25
    """
    return LearningRate(schedule, lr)
