"""Functions of the step, for the rate, any other hyper-parameter, or sparsity."""

from talweg.schedules.base import Constant, Join, Product, Schedule
from talweg.schedules.rates import (
    Annealing,
    Cosine,
    CosineDecay,
    Exponential,
    InverseSqrt,
    LinearDecay,
    PiecewiseConstant,
    Polynomial,
    RestartDecay,
    Staircase,
    Transformer,
    Warmup,
    WarmupStableDecay,
)
from talweg.schedules.special import AdafactorAdam, AdafactorPower, SparsityRamp

__all__ = [
    "AdafactorAdam",
    "AdafactorPower",
    "Annealing",
    "Constant",
    "Cosine",
    "CosineDecay",
    "Exponential",
    "InverseSqrt",
    "Join",
    "LinearDecay",
    "PiecewiseConstant",
    "Polynomial",
    "Product",
    "RestartDecay",
    "Schedule",
    "SparsityRamp",
    "Staircase",
    "Transformer",
    "Warmup",
    "WarmupStableDecay",
]
