"""SOAP, from Vyas et al., arXiv 2409.11321."""

from dataclasses import dataclass
from typing import ClassVar

from talweg._config import Positive, Size
from talweg.layout import Shape
from talweg.linalg.eigenbasis import find_basis, improve_basis
from talweg.ops import Array, Ops
from talweg.rules.adam import AdamW
from talweg.rules.base import Rule, Scalars, Slot, State
from talweg.rules.kronecker import Kronecker
from talweg.schedules.base import Beta, Rate


@dataclass(frozen=True)
class SOAP(Kronecker):
    """Adam, run in the eigenbases Q_L and Q_R of Shampoo's statistics L and R.

        L, R ← the β2-averages of GGᵀ and GᵀG
        θ ← (θ + Q_L·Adam(Q_Lᵀ·G·Q_R)·Q_Rᵀ)(1 − lr·λ)

    G is the gradient of one block of a hidden matrix. Embeddings, heads and vectors go to AdamW
    with the same settings. As in the authors' code, the first step only gathers statistics.

    Args:
        lr: The learning rate.
        betas: Adam's β1 and β2. β2 is also how much of L and R is kept at each step.
        eps: Adam's ε, which keeps its divisor away from zero.
        weight_decay: λ. Each step shrinks the weights by the share lr·λ.
        block_size: Matrices are cut into blocks of at most this many rows and columns.
        refresh_every: The number of steps between updates of the bases, each of which is one round
            of orthogonal iteration.

    Examples:
        >>> descend(tw.SOAP(lr=0.1), steps=1)
        [[1.0, 1.0], [1.0, 1.0]]
        >>> descend(tw.SOAP(lr=0.1), steps=2)
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate = 3e-3
    betas: tuple[Beta, Beta] = (0.95, 0.95)
    eps: Positive = 1e-8
    weight_decay: Rate = 0.0
    block_size: Size = 512
    refresh_every: Size = 10

    refreshed: ClassVar = ("left_basis", "right_basis", "m", "v")

    def companion(self) -> Rule:
        return AdamW(self.lr, self.betas, self.eps, self.weight_decay)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        sides = self.sides(shape)
        bases = {f"{side}_basis": slot for side, slot in sides.items()}
        return sides | bases | _ADAM.slots(shape)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        c = self.at(xp, step)
        # The bases are zero on the first step, so Adam sees nothing and counts from the second.
        adam = _ADAM.with_settings(lr=c.lr, betas=c.betas, eps=c.eps)
        shrink = xp.where(step > 0, c.lr * c.weight_decay, 0.0)
        return Scalars(
            **vars(adam.scalars(xp, xp.maximum(step - 1, 0))) | {"shrink": shrink},
            first=step == 1,
            refresh=(step > 0) & ((step - 1) % self.refresh_every == 0),
        )

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        statistics = {side: xp.mirror(state[side]) for side in _SIDES}

        def find() -> tuple[State, Array]:
            (left, left_ok), (right, right_ok) = (
                xp.call(find_basis, a) for a in statistics.values()
            )
            new = {"left_basis": left, "right_basis": right, "m": state["m"], "v": state["v"]}
            return new, ~(left_ok & right_ok)

        def improve() -> tuple[State, Array]:
            (left, rows, left_ok), (right, columns, right_ok) = (
                xp.call(improve_basis, a, state[f"{side}_basis"]) for side, a in statistics.items()
            )
            new = {"left_basis": left, "right_basis": right}
            new["m"] = _rotate(xp, _rotate_back(xp, state["m"], state), new)
            v = xp.take_columns(xp.transpose(state["v"]), rows)
            new["v"] = xp.take_columns(xp.transpose(v), columns)
            return new, ~(left_ok & right_ok)

        return xp.cond(c.first, find, improve)

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        rotated, new = _ADAM.update(xp, _rotate(xp, grad, state), 0.0, state, c)
        delta = _rotate_back(xp, rotated, state)
        new |= self.accumulate(xp, grad, state, c.beta2, 1 - c.beta2)
        return delta, -c.shrink * (param + delta), new


_ADAM = AdamW(weight_decay=0.0, eps_on="raw")
_SIDES = ("left", "right")


def _rotate(xp: Ops, x: Array, state: State) -> Array:
    return xp.matmul(xp.matmul(xp.transpose(state["left_basis"]), x), state["right_basis"])


def _rotate_back(xp: Ops, x: Array, state: State) -> Array:
    return xp.matmul(xp.matmul(state["left_basis"], x), xp.transpose(state["right_basis"]))
