"""Does all of a fusion's work before its last kernel in one launch, where the blocks are small.

Muon on a small matrix is some sixty operations, which take longer to call from Python than to
run. Here each thread takes a whole block through all of them, while it stays in that core's cache.
"""

import math
from array import array
from collections.abc import Mapping
from typing import Any, Self

import torch

from talweg.torch._kernels import blas, interpreter, native, threads
from talweg.torch._kernels.assembler import Assembly
from talweg.torch._kernels.fusion import Fusion
from talweg.torch._kernels.kernel import Grid
from talweg.torch._kernels.tables import LaunchTable
from talweg.torch._kernels.trace import Unfusable

LARGEST_BLOCK = 2**16
"""In weights. A larger block outgrows a core's cache, and is worth sharing among threads."""


class SmallBlocks:
    """Runs a fusion on the interpreter. Its table needs the `scattered` inputs and `numbers`."""

    def __init__(self, fusion: Fusion, sgemm: int) -> None:
        nodes = fusion.nodes
        needed = dict.fromkeys([*fusion.last.operands, *fusion.copies.values()])
        results = [i for i in needed if i >= 0 and nodes[i].shape and nodes[i].op != "input"]
        self._assembly = assembly = Assembly(fusion, results)
        if "product" not in assembly.operations:
            raise Unfusable("its own kernels are quicker")
        self.scattered, self.numbers = assembly.scattered, assembly.numbers
        self._sizes = {index: (nodes[index].shape or ())[1:] for index in results}
        self._kernel, self._sgemm = native.load(interpreter.source(assembly.operations)), sgemm

    @classmethod
    def of(cls, fusion: Fusion) -> Self | None:
        """One for this fusion, or None if its blocks are large or an operation is not supported."""
        small = not fusion.trace.flat and math.prod(fusion.shape[1:]) <= LARGEST_BLOCK
        if not small or fusion.in_place or not (sgemm := blas.sgemm()):
            return None
        try:
            return cls(fusion, sgemm)
        except Unfusable:
            return None

    def compute(self, table: LaunchTable, grid: Grid, given: Mapping[int, Any]) -> dict[int, Any]:
        """The values that the last kernel and the copies need, by node."""
        assembly, blocks = self._assembly, grid.stack.shape[0]
        workers = min(blocks, torch.get_num_threads())
        scratch = _empty(workers, assembly.scratch)
        results = {index: _empty(blocks, *size) for index, size in self._sizes.items()}
        inputs = [given[index].contiguous() for index in assembly.direct]
        header = interpreter.Header(
            next_block=0,
            next_thread=0,
            blocks=blocks,
            tiles=grid.on_device.data_ptr(),
            tiles_per_block=len(grid.tiles) // blocks,
            table_address=table.address,
            lists=len(self.scattered),
            code=assembly.code.ctypes.data,
            instructions=len(assembly.code),
            scratch_per_thread=assembly.scratch,
            sgemm=self._sgemm,
        )
        addresses = [x.data_ptr() for x in (scratch, *results.values(), *inputs)]
        threads.run(self._kernel, array("q", [*header, *addresses]), workers)
        return results


def _empty(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
