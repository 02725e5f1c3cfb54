"""Where a race runs: on one device, or on the ranks that torchrun started."""

import gc
import importlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from talweg.race.workload import Batch, map_tensors

T = TypeVar("T")


class Replicas:
    """One rank's view of the group, which may be a group of one."""

    def __init__(self, device: torch.device) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.device = device
        self.rank = distributed.get_rank() if joined else 0
        self.size = distributed.get_world_size() if joined else 1
        self._interrupted = False

    def wrap(self, model: torch.nn.Module) -> torch.nn.Module:
        return DistributedDataParallel(model) if self.size > 1 else model

    def share(self, batch: Batch) -> tuple[Batch, float]:
        """This rank's part of the batch, on its device, and its weight in an even average."""
        weights = []

        def part(whole: torch.Tensor) -> torch.Tensor:
            if self.size == 1 or whole.ndim == 0:
                return whole.to(self.device)
            if len(whole) < self.size:
                raise ValueError(f"{self.size} ranks cannot share a batch of {len(whole)}")
            own = whole.tensor_split(self.size)[self.rank]
            weights.append(len(own) * self.size / len(whole))
            return own.to(self.device)

        return map_tensors(part, batch), weights[0] if weights else 1.0

    def largest(self, *values: float) -> list[float]:
        """The largest of each value among the ranks, so that all of them decide alike.

        This is also where they all stop, if one of them has had Ctrl-C.
        """
        agreed = [*values, self._interrupted]
        if self.size > 1:
            table = torch.tensor(agreed, dtype=torch.float64, device=self.device)
            table.nan_to_num_(torch.inf, torch.inf, torch.inf)
            distributed.all_reduce(table, distributed.ReduceOp.MAX)
            agreed = table.tolist()
        if agreed.pop():
            raise KeyboardInterrupt
        return agreed

    def first(self, value: T) -> T:
        """The first rank's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, device=self.device)
        return values[0]

    def _interrupt(self, *_: object) -> None:
        """Stop after the step, since a compiler's callback would swallow an exception now.

        A second Ctrl-C does not wait, unless other ranks would be left waiting instead.
        """
        if self._interrupted and self.size == 1:
            raise KeyboardInterrupt
        self._interrupted = True


@contextmanager
def join(device: str | torch.device) -> Iterator[Replicas]:
    """Check the device, and under torchrun join the other ranks unless the caller has."""
    device = _usable(device)
    with ExitStack() as cleanup:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
            cleanup.enter_context(_process_group(device))
        replicas = Replicas(device)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGINT, replicas._interrupt)
            cleanup.callback(signal.signal, signal.SIGINT, previous)
        yield replicas


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Start torch's default group, and leave nothing that refers to it when it is destroyed.

    gloo's threads run for as long as the group is referred to. If one of them frees a tensor while
    Python is shutting down, the process aborts, and torchrun reports a finished race as failed.
    """
    # This module's default arguments would keep the group for ever if torch imported it later.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield
    finally:
        gc.collect()  # DDP models refer to the group, and are in reference cycles
        distributed.destroy_process_group()


def _usable(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device).item()
        if device.type != "cpu" and device.index is not None:
            torch.accelerator.set_device_index(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"cannot use the device {str(name)!r}: {reason}") from None
    return device
