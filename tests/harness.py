"""The rules that the tests run, and the means to run a recipe on any path."""

import numpy as np

import talweg as tw
from talweg.rules import Wrapper
from talweg.testing._runs import error, from_channels_last, problem, run, start, to_channels_last

__all__ = ["error", "from_channels_last", "problem", "run", "start", "to_channels_last"]

PATHS = ("torch-fused", "torch-eager", "jax-jit", "jax-eager", "keras-xla", "keras-eager")
COMPILED = ("torch-fused", "jax-jit", "keras-xla")

# Settings that bring all of a rule's state into play on small tensors within a few steps.
_BUSY = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "momentum": 0.9,
    "beta1": 0.8,
    "nus": (0.7, 0.9),
    "min_dim_to_factor": 4,
    "block_size": 6,
    "refresh_every": 3,
    "start_step": 2,
    "relative_damping": 1e-3,
    "centered": True,
    "t_alpha_beta3": 5,
    "d0": 1.0,
}


def _busy(cls):
    if issubclass(cls, Wrapper):
        return cls(_busy(tw.AdamW))
    return cls(**{key: x for key, x in _BUSY.items() if key in cls.__dataclass_fields__})


ALL_RULES = {name: _busy(cls) for name, cls in tw.Rule._members.items()}
"""One of each rule that talweg has, and a nest. A new rule joins by being defined."""
ALL_RULES["nested"] = tw.ScheduleFree(tw.Cautious(ALL_RULES["soap"], mask_decay=True))

_FORMAT_1 = "adafactor adam adamw muon qhm qhadam sgd shampoo powersign addsign soap"
RULES = {name: ALL_RULES[name] for name in _FORMAT_1.split()}
"""Those that the fixtures hold. They also serve the tests that are dear for each rule."""


def one_at_a_time(recipe, params, grads):
    """NumPy's result when each parameter runs alone, on the steps that give it a gradient.

    It is what a count for each parameter means, if the recipe has no schedule and no clip.
    """
    result = {}
    for name, x in params.items():
        own = [{name: grad[name]} for grad in grads if name in grad]
        # The second matrix keeps a matrix rule from warning that it has nothing to do.
        result[name] = run("numpy", recipe, {name: x, "z": np.eye(2)}, own, "float64")[name]
    return result
