"""One training recipe, run natively in PyTorch, JAX and Keras.

Importing this package loads no framework: `talweg.torch`, `talweg.jax` and `talweg.keras` load on
first use.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from talweg import _keras_hook, linalg, schedules
from talweg.averaging import Average
from talweg.clipping import Clip
from talweg.pruning import Prune
from talweg.recipe import AutoRate, Recipe, auto, load, preset
from talweg.rules import (
    LAMB,
    QHM,
    SGD,
    SOAP,
    Adafactor,
    Adagrad,
    Adam,
    AdamW,
    AddSign,
    AdEMAMix,
    Cautious,
    Lion,
    Muon,
    PowerSign,
    Prodigy,
    QHAdam,
    RMSprop,
    Rule,
    ScheduleFree,
    Shampoo,
)
from talweg.snapshot import ImportReport, Snapshot

__version__ = "0.1.0"

__all__ = [
    "LAMB",
    "QHM",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AddSign",
    "AutoRate",
    "Average",
    "Cautious",
    "Clip",
    "ImportReport",
    "Lion",
    "Muon",
    "PowerSign",
    "Prodigy",
    "Prune",
    "QHAdam",
    "RMSprop",
    "Recipe",
    "Rule",
    "ScheduleFree",
    "Shampoo",
    "Snapshot",
    "auto",
    "linalg",
    "load",
    "preset",
    "schedules",
]

_keras_hook.install()

if _TYPE_CHECKING:
    from talweg import jax as jax
    from talweg import keras as keras
    from talweg import nn as nn
    from talweg import race as race
    from talweg import testing as testing
    from talweg import torch as torch
else:

    def __getattr__(name: str) -> _ModuleType:
        if name in ("jax", "keras", "nn", "race", "testing", "torch"):
            return _import_module(f"talweg.{name}")
        raise AttributeError(f"module 'talweg' has no attribute {name!r}")
