"""The circumstances of a call: the modes that torch has been put in, and who is calling."""

import inspect
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch


def refuse_graph_capture() -> None:
    """Raise inside a CUDA graph's capture: a replay would not recompute the rate and counts."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "talweg's step cannot be captured in a CUDA graph: every replay would reuse this "
            "step's rate and count. Capture the forward and backward passes, and step after "
            "each replay"
        )


def callers(depth: int) -> Iterator[tuple[str, str]]:
    """The package and the function of the nearest frames, from that of whoever asks outwards."""
    frame = inspect.currentframe()
    for _ in range(depth):
        if (frame := frame and frame.f_back) is not None:
            yield frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name


def is_called_by(package: str) -> bool:
    """Whether a module of this package is anywhere among the callers."""
    names = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return any(f"{name}.".startswith(f"{package}.") for name in names)


def without_autocast(device_types: Iterable[str]) -> AbstractContextManager[Any]:
    """Turn autocast off on these kinds of device, from this call until the context ends."""
    casting = [
        kind
        for kind in device_types
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    ]
    if not casting:
        return nullcontext()
    stack = ExitStack()
    for kind in casting:
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
