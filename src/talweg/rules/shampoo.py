"""Shampoo (Gupta et al., 2018), blocked and grafted (Anil et al., 2020; Shi et al., 2023)."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from talweg._config import NonNegative, Positive, Size
from talweg.layout import Shape
from talweg.linalg.roots import SYNC_FREE, Method, solve
from talweg.ops import Array, Ops
from talweg.rules.adam import AdamW
from talweg.rules.base import Rule, Scalars, Slot, State, average
from talweg.rules.kronecker import Kronecker
from talweg.schedules.base import Beta, Rate, Share


@dataclass(frozen=True)
class Shampoo(Kronecker):
    """Whitens the momentum from both sides, and takes the step's length from another rule.

        L, R ← the β2-averages of GGᵀ and GᵀG (sums if β2 = 1);   m ← β1·m + (1 − β1)G
        U = (L̂ + δI)^−¼ · m̂ · (R̂ + δI)^−¼,   δ = damping + relative_damping·λmax
        θ ← θ − lr·(U·‖d‖/‖U‖ + λθ)

    G is the gradient of one block of a hidden matrix, and a hat marks Adam's bias correction.
    Embeddings, heads and vectors go to AdamW with the same settings.

    If an inverse root cannot be found, the rule tries more damping and then float64. Failing those
    it keeps the previous root, or steps by d if there is none.

    Args:
        lr: The learning rate.
        betas: β1 for the momentum m, and β2 for L, R and the second moment of an "adam" graft.
        eps: The ε of an "adam" or "adagrad" graft, which keeps its divisor away from zero.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.
        block_size: Matrices are cut into blocks of at most this many rows and columns.
        refresh_every: The number of steps between computations of the inverse roots.
        start_step: The step, counted from 1, that computes the first roots. Earlier ones move by d.
        graft: The rule whose step d gives the length of the step. With "none", U keeps its own.
        damping: The fixed part of δ.
        relative_damping: The part of δ that is a share of λmax, the largest eigenvalue of L̂ or R̂.
        root: How the roots are found: one of the methods of `talweg.linalg.inverse_root`. "minimax"
            never waits for the device to learn of a failure, so it goes straight to the previous
            root.

    Examples:
        >>> descend(tw.Shampoo(lr=0.1))
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate = 1e-3
    betas: tuple[Beta, Share] = (0.9, 0.99)
    eps: Positive = 1e-8
    weight_decay: Rate = 0.0
    block_size: Size = 512
    refresh_every: Size = 10
    start_step: Size = 1
    graft: Literal["adam", "adagrad", "sgd", "none"] = "adam"
    damping: NonNegative = 0.0
    relative_damping: NonNegative = 1e-6
    root: Method = "eigh"

    refreshed: ClassVar = ("left_root", "right_root", "ready")

    def companion(self) -> Rule:
        beta1, beta2 = self.betas
        betas = (beta1, 0.999 if isinstance(beta2, float) and beta2 == 1 else beta2)
        return AdamW(self.lr, betas, self.eps, self.weight_decay)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        sides = self.sides(shape)
        slots = sides | {f"{side}_root": slot for side, slot in sides.items()}
        # The roots would magnify the rounding of a narrow momentum.
        slots |= {"m": Slot(shape, kind="wide"), "ready": Slot((shape[0], 1, 1))}
        return slots | (
            {"v": Slot(shape, kind="nonnegative")} if self.graft in ("adam", "adagrad") else {}
        )

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c, t = self.at(xp, step), step + 1
        beta1, beta2 = c.betas
        summing = xp.where(beta2 == 1, 1.0, 0.0)
        on_time = (t > self.start_step) & (t % self.refresh_every == 0)
        return Scalars(
            lr=c.lr,
            beta1=beta1,
            beta2=beta2,
            weight=1 - beta2 + summing,
            debias1=1 / xp.one_minus_power(beta1, t),
            debias2=1 / (xp.one_minus_power(beta2, t) + summing),
            eps=c.eps,
            damping=c.damping,
            shrink=c.lr * c.weight_decay,
            refresh=(t == self.start_step) | on_time,
        )

    def observe(self, xp: Ops, grad: Array, state: State, c: Scalars) -> State:
        return self.accumulate(xp, grad, state, c.beta2, c.weight)

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        (left, left_failed), (right, right_failed) = (
            self._root(xp, xp.mirror(state[side]) * c.debias2, state[f"{side}_root"], c)
            for side in ("left", "right")
        )
        ready = xp.astype(_nonzero(xp, left) & _nonzero(xp, right), xp.dtype(left))
        return {"left_root": left, "right_root": right, "ready": ready}, left_failed | right_failed

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        new = {"m": average(state["m"], grad, c.beta1)}
        graft = momentum = new["m"] * c.debias1
        if self.graft == "adam":
            new["v"] = c.beta2 * state["v"] + c.weight * (grad * grad)
            graft = momentum / (xp.sqrt(new["v"] * c.debias2) + c.eps)
        elif self.graft == "adagrad":
            new["v"] = state["v"] + grad * grad
            graft = momentum / (xp.sqrt(new["v"]) + c.eps)

        whitened = xp.matmul(xp.matmul(state["left_root"], momentum), state["right_root"])
        if self.graft != "none":
            length = xp.norm(whitened)
            whitened = whitened * xp.where(length > 0, xp.norm(graft) / length, 0.0)
        direction = xp.where(state["ready"] > 0, whitened, graft)
        return -c.lr * direction - c.shrink * param, new

    def _root(self, xp: Ops, a: Array, previous: Array, c: Scalars) -> tuple[Array, Array]:
        """Each matrix's inverse fourth root, or a fallback, and whether the first try failed."""
        root, solved = solve(xp, a, 4, self.root, c.damping, self.relative_damping)
        # A block that has had only zero gradients has no root, which does not count as a failure.
        failed = ~solved & (xp.max(a, (-2, -1)) != 0)
        root = xp.where(solved, root, previous)

        def retry(root: Array, pending: Array, dtype: str) -> tuple[Array, Array]:
            def attempt() -> tuple[Array, Array]:
                relative = max(100 * self.relative_damping, 1e-4)
                again, solved = solve(xp, xp.astype(a, dtype), 4, self.root, c.damping, relative)
                again = xp.astype(again, xp.dtype(a))
                return xp.where(pending & solved, again, root), pending & ~solved

            return xp.cond(xp.all(~pending), lambda: (root, pending), attempt)

        if self.root not in SYNC_FREE:
            pending = failed
            for dtype in dict.fromkeys([xp.dtype(a), xp.widest_float(a)]):
                root, pending = retry(root, pending, dtype)
        return root, failed


def _nonzero(xp: Ops, matrices: Array) -> Array:
    return matrices[:, :1, :1] > 0  # a root is positive definite, and starts as zeros
