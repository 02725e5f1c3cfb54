"""What Shampoo and SOAP share: a pair of gradient statistics for each block."""

from talweg.layout import Layout, Shape, View
from talweg.ops import Array, Ops
from talweg.rules.base import Preconditioner, Slot, State


class Kronecker(Preconditioner, abstract=True):
    """Keeps L ≈ ΣGGᵀ and R ≈ ΣGᵀG for each block, as the slots `left` and `right`.

    Only their lower triangles are kept up, so they are read through `xp.mirror`.
    """

    block_size: int

    def view(self, layout: Layout) -> View:
        return layout.matrices(self.block_size)

    def sides(self, shape: Shape) -> dict[str, Slot]:
        """A square slot for each side of the block."""
        n, rows, columns = shape
        return {"left": Slot((n, rows, rows)), "right": Slot((n, columns, columns))}

    def accumulate(self, xp: Ops, grad: Array, state: State, keep: Array, scale: Array) -> State:
        """L ← keep·L + scale·GGᵀ, and likewise R."""
        factors = {"left": grad, "right": xp.transpose(grad)}
        return {side: xp.gram_add(state[side], x, keep, scale) for side, x in factors.items()}
