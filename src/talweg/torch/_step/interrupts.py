"""Holds Ctrl-C back, so that the weights which a handler saves are those of a whole step."""

import signal
import sys
import threading
from typing import Any

# `signal` spends longer on its enums than a small model's kernel takes. CPython has the same two
# functions without them, in the module that `signal` is built on.
_signal: Any = sys.modules.get("_signal") or signal


class Uninterrupted:
    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, self._catch)
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
        if self._caught:
            self._handler(*self._caught)

    def _catch(self, *arguments: Any) -> None:
        self._caught = arguments
