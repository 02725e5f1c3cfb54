"""Checks that this release of Keras has the private parts that talweg relies on.

Keras has no public way to take a step on all variables at once, or to reduce gradients before they
are clipped. If it renamed a method that talweg overrides, the override would never be called, and
training would go on with other numbers. So a missing part is an error.
"""

import inspect
from importlib import import_module
from typing import Any

import keras

OVERRIDDEN = (
    "_filter_empty_gradients",
    "_backend_apply_gradients",
    "_backend_increment_gradient_accumulators",
    "_backend_update_step",
    "_update_model_variables_moving_average",
)
_CALLED = ("_var_key", "_get_variable_index")


def unsupported(problem: str) -> RuntimeError:
    return RuntimeError(
        f"talweg does not work with Keras {keras.__version__}: {problem}. Upgrade talweg, or "
        "install a release of Keras that talweg's docs/versions.md lists"
    )


def check_methods(subclass: type) -> None:
    """Raise unless Keras' optimiser has each method that `subclass` overrides or calls."""
    base = keras.optimizers.Optimizer
    for name in (*OVERRIDDEN, *_CALLED):
        if not hasattr(base, name):
            raise unsupported(f"its Optimizer has no {name}")
    for name in OVERRIDDEN:
        ours, theirs = (_count_arguments(getattr(cls, name)) for cls in (subclass, base))
        if ours and theirs and ours != theirs:
            raise unsupported(f"its Optimizer.{name} takes other arguments")


def _count_arguments(method: Any) -> int | None:
    """None for a wrapper that takes any number, such as a profiler's."""
    parameters = inspect.signature(method).parameters.values()
    return None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(parameters)


def attribute(owner: Any, name: str) -> Any:
    """A private attribute of one of Keras' objects."""
    if not hasattr(owner, name):
        raise unsupported(f"its {type(owner).__name__} has no {name}")
    return getattr(owner, name)


def in_stateless_scope() -> bool:
    """Whether a `keras.StatelessScope` is open, so that variables must not be written in place."""
    try:
        function = import_module("keras.src.backend.common.stateless_scope").in_stateless_scope
    except (ImportError, AttributeError) as error:
        raise unsupported("it has no in_stateless_scope") from error
    return function()
