"""Swaps the variables' averages in, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from talweg.engine import averages
from talweg.keras._backends import backend
from talweg.keras._executor import Executor
from talweg.rules.base import TO_AVERAGE


@contextmanager
def swapped_in(executor: Executor) -> Iterator[None]:
    """A copy of the weights waits on the host."""
    executor.check_whole()
    xp, before = executor.xp, _progress(executor)
    counts = keras.ops.convert_to_numpy(executor.value(executor.state.counts)).tolist()
    originals = [np.array(keras.ops.convert_to_numpy(param)) for param in executor.params]
    rows = zip(executor.plan.entries, executor.params, executor.state.arrays, counts, strict=True)
    try:
        for entry, param, table, count in rows:
            arrays = {key: executor.value(x) for key, x in table.items()}
            arrays[TO_AVERAGE] = averages.offset_of(xp, entry, arrays)
            param.assign(averages.averaged(xp, executor.value(param), count, arrays))
        yield
    finally:
        for param, original in zip(executor.params, originals, strict=True):
            backend.restore(param, original)
    if _progress(executor) != before:
        raise RuntimeError(
            "a step that was compiled earlier ran while the averaged weights were swapped in. The "
            "weights are as they were before, and the optimiser's state is not: load a checkpoint"
        )


def _progress(executor: Executor) -> int:
    executor.settle()
    return int(keras.ops.convert_to_numpy(executor.counters().step))
