"""Small pieces of models, on arrays of NumPy, torch, JAX and TensorFlow."""

from talweg.nn._activations import activation, activation_flops
from talweg.nn._channels import (
    channels_to_columns,
    channels_to_rows,
    columns_to_channels,
    rows_to_channels,
)
from talweg.nn._rms import rms
from talweg.nn._sampling import gumbel, sample

__all__ = [
    "activation",
    "activation_flops",
    "channels_to_columns",
    "channels_to_rows",
    "columns_to_channels",
    "gumbel",
    "rms",
    "rows_to_channels",
    "sample",
]
