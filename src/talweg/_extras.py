"""Turns a missing optional dependency into a sentence that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports that the named extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or extra).partition(".")[0]
        raise ModuleNotFoundError(
            f"{missing} is not installed; install talweg[{extra}] "
            f'(in a checkout: pip install ".[{extra}]").',
            name=missing,
        ) from None
