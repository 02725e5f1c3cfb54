"""Swaps the variables' averages in, and back."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import keras
import numpy as np

from talweg.engine import averages
from talweg.keras._backends import backend
from talweg.keras._executor import Executor
from talweg.rules.base import TO_AVERAGE

_REFUSED = dict.fromkeys(["fit", "train_on_batch"], "step")
_REFUSED |= {"save": "save", "save_weights": "save", "load_weights": "load"}


def model_of(optimizer: Any) -> keras.Model | None:
    """The model that was compiled with this optimiser.

    Keras does not tell an optimiser its model, so this searches all the models in memory.
    """
    for model in (x for x in gc.get_objects() if issubclass(type(x), keras.Model)):
        found = getattr(model, "optimizer", None)
        if getattr(found, "inner_optimizer", found) is optimizer:
            return model
    return None


@contextmanager
def refusing(model: keras.Model | None) -> Iterator[None]:
    """A context in which the model's own methods to train, save and load raise an error.

    The optimiser's refusal would come too late: by then Keras has emptied the file, or run a
    compiled step.
    """

    def refuse(action: str, *_: object, **__: object) -> NoReturn:
        raise averages.while_swapped(action)

    attributes = {} if model is None else vars(model)
    before = {name: attributes[name] for name in _REFUSED if name in attributes}
    attributes.update({name: partial(refuse, action) for name, action in _REFUSED.items()})
    try:
        yield
    finally:
        for name in _REFUSED:
            del attributes[name]
        attributes.update(before)


@contextmanager
def swapped_in(executor: Executor) -> Iterator[None]:
    """A context in which the variables hold their averages. The weights wait on the host."""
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
