"""The memory that a step works in, and the moment at which it begins to write."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from talweg.engine import memory
from talweg.engine.plan import Entry, Plan
from talweg.torch._kernels.program import Staged

# Without kernels, every intermediate result is an array. An update holds about this many at once,
# each as large as its tensor.
_EAGER = 8


class Workspace:
    """Plans a step's memory: for each device, a bucket's `limits` and the temporaries' `sizes`.

    It raises if the state of the entries that are `here` would not fit beside the temporaries. The
    meta device has no memory to run out of, and its sizes are those that a GPU would need.
    """

    def __init__(
        self, plan: Plan, params: Sequence[Tensor], here: Sequence[int], fused: bool
    ) -> None:
        on_device: dict[torch.device, list[int]] = {}
        for index, param in enumerate(params):
            on_device.setdefault(param.device, []).append(index)
        self.limits: dict[torch.device, int] = {}
        self.sizes: dict[torch.device, int] = {}
        updated = set(here)
        for device, indices in on_device.items():
            everyone: list[Entry] = [plan.entries[index] for index in indices]
            mine = [plan.entries[index] for index in indices if index in updated]
            is_meta = params[indices[0]].is_meta
            eager = not (fused and (is_meta or device.type in ("cpu", "cuda")))
            limit = memory.bucket_limit(everyone, device.type != "cpu") // (3 if eager else 1)
            size = memory.workspace_bytes(mine, limit, plan.recipe.prune, everyone)
            largest = max((entry.weight_bytes for entry in mine), default=0)
            self.limits[device], self.sizes[device] = limit, max(size, eager * _EAGER * largest)
            if not is_meta:
                memory.check_fits(mine, _capacity(device), self.sizes[device])
        self.may_hold = min(self.limits.values(), default=0) // 2
        """How many bytes of results may wait to be written."""


class Writer:
    """Holds the results of one step back for as long as the workspace allows.

    A small model's step is therefore computed whole before any of it is written. A larger one's is
    written bucket by bucket, once it is known that the memory for the rest is there.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held: list[Staged] = []
        self._held_bytes = 0
        self.has_written = False

    def add(self, staged: Staged) -> None:
        self._held.append(staged)
        self._held_bytes += staged.held_bytes
        if self._held_bytes > self._workspace.may_hold:
            self.flush(more_to_come=True)

    def flush(self, more_to_come: bool) -> None:
        if more_to_come and not self.has_written:
            _reserve(self._workspace.sizes)
        self.has_written = True
        for staged in self._held:
            staged.commit()
        self._held, self._held_bytes = [], 0


def _capacity(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory.host_memory()


def _reserve(sizes: Mapping[torch.device, int]) -> None:
    """Take the memory and give it back. CUDA's allocator keeps it for the temporaries to come."""
    for device, size in sizes.items():
        torch.empty(size, dtype=torch.uint8, device=device)
