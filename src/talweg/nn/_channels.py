"""Two ways to lay an image's channels out in the plane, for models that attend over pixels.

B is the batch, H and W the image's height and width, C its channels, and D the model's depth.
"""

import numbers
from collections.abc import Sequence

from talweg.nn._backends import backend
from talweg.ops import Array, framework_of, namespace


def channels_to_rows(x: Array) -> Array:
    """[B, H, W, C, D] → [B, C·H, W, D]: one channel below another, at row c·H + h.

    Args:
        x: Images with the axes batch, height, width, channels and depth.

    Examples:
        >>> tw.nn.channels_to_rows(np.zeros((1, 8, 8, 3, 16))).shape
        (1, 24, 8, 16)
    """
    xp, (b, h, w, c, d) = namespace(x), _axes(x, "B", "H", "W", "C", "D")
    return xp.reshape(xp.permute(x, (0, 3, 1, 2, 4)), (b, c * h, w, d))


def rows_to_channels(x: Array, channels: int) -> Array:
    """[B, C·H, W, D] → [B, H, W, C, D]: the inverse of `channels_to_rows`.

    Args:
        x: Images with one channel below another.
        channels: C, the number of channels.

    Examples:
        >>> tw.nn.rows_to_channels(np.zeros((1, 24, 8, 16)), channels=3).shape
        (1, 8, 8, 3, 16)
    """
    xp, (b, rows, w, d) = namespace(x), _axes(x, "B", "C·H", "W", "D")
    h = _per_channel(rows, "rows", channels)
    return xp.permute(xp.reshape(x, (b, channels, h, w, d)), (0, 2, 3, 1, 4))


def channels_to_columns(x: Array) -> Array:
    """[B, H, W, C, D] → [B, H, W·C, D]: a pixel's channels side by side, at column w·C + c.

    Args:
        x: Images with the axes batch, height, width, channels and depth.

    Examples:
        >>> tw.nn.channels_to_columns(np.zeros((1, 8, 8, 3, 16))).shape
        (1, 8, 24, 16)
    """
    b, h, w, c, d = _axes(x, "B", "H", "W", "C", "D")
    return namespace(x).reshape(x, (b, h, w * c, d))


def columns_to_channels(x: Array, channels: int) -> Array:
    """[B, H, W·C, D] → [B, H, W, C, D]: the inverse of `channels_to_columns`.

    Args:
        x: Images with each pixel's channels side by side.
        channels: C, the number of channels.

    Examples:
        >>> tw.nn.columns_to_channels(np.zeros((1, 8, 24, 16)), channels=3).shape
        (1, 8, 8, 3, 16)
    """
    b, h, columns, d = _axes(x, "B", "H", "W·C", "D")
    w = _per_channel(columns, "columns", channels)
    return namespace(x).reshape(x, (b, h, w, channels, d))


def _axes(x: Array, *names: str) -> Sequence[Array]:
    if len(x.shape) != len(names):
        raise ValueError(f"expected the axes [{', '.join(names)}], got shape {tuple(x.shape)}")
    return backend(framework_of(x)).shape(x)


def _per_channel(length: Array, unit: str, channels: int) -> Array:
    if not isinstance(channels, numbers.Integral) or channels < 1:
        raise ValueError(f"channels must be a whole number of at least 1, got {channels!r}")
    if isinstance(length, int) and length % channels:
        raise ValueError(f"{length} {unit} do not divide into {channels} channels")
    return length // channels
