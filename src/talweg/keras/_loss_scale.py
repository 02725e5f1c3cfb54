"""Lets talweg's optimiser load its own state when it is inside a `LossScaleOptimizer`.

The wrapper saves the inner optimiser's variables a second time, after its own, and loads them all
by position before the inner one is asked. If the positions have changed, as they do when a layer is
frozen or the file has an older format, it fails or loses its loss scale. Keras makes the wrapper by
itself under mixed precision, so a subclass would not help, and its method is wrapped instead.
"""

import functools
from typing import Any

import keras


def load_apart(inner_class: type) -> None:
    """Have a wrapper around an `inner_class` load only its own variables."""
    wrapper_class = keras.optimizers.LossScaleOptimizer
    load_all = wrapper_class.load_own_variables

    @functools.wraps(load_all)
    def load_own_variables(wrapper: Any, store: Any) -> None:
        ours = isinstance(wrapper.inner_optimizer, inner_class)
        if not (ours and wrapper.built):
            load_all(wrapper, store)
            return
        own = wrapper.variables[: -len(wrapper.inner_optimizer.variables)]
        if len(store.keys()) > len(own):  # or else it was saved before its first step
            for index, variable in enumerate(own):
                variable.assign(store[str(index)])

    wrapper_class.load_own_variables = load_own_variables
