"""Schedule-free training, from Defazio et al., arXiv 2405.15682."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from talweg._config import NonNegative, Range
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import TO_AVERAGE, Scalars, Slot, State
from talweg.rules.wrapper import Wrapper


@dataclass(frozen=True)
class ScheduleFree(Wrapper):
    """Averages the weights in place of lowering the rate, so a run needs no planned end.

    The inner rule's steps Δ move a point z, and x is the average of all z so far. The model holds a
    point y between them, where the gradient and the decay are taken. Evaluate and ship x, which the
    optimiser's `averaged()` gives.

        z ← z + Δ;   x ← x + (z − x)·w/Σw;   y = β·x + (1 − β)z
        w = t^r·(the highest rate so far)^weight_lr_power

    Args:
        rule: The inner rule, which gives Δ. It needs no momentum, since β does that job.
        interpolation: β, how near the model's weights lie to the average.
        weight_lr_power: The power of the rate in w, which makes a warm-up count for little in x.
        r: The power of the step t in w. Above 0, later steps count for more.

    Examples:
        >>> descend(tw.ScheduleFree(tw.AdamW(lr=0.1, betas=(0.0, 0.99), weight_decay=0.0)), steps=2)
        [[0.845, 1.0], [1.0, 1.155]]
    """

    _: KW_ONLY
    interpolation: Annotated[float, Range(0, 1, "[)")] = 0.9
    weight_lr_power: NonNegative = 2.0
    r: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        """The inner rule's slots, and one for x − y.

        With the weights y, that gives both x and z. It is small, so it loses less to rounding than
        either of them would.
        """
        return {**super().slots(shape), TO_AVERAGE: Slot(shape, kind="wide")}

    @property
    def shared_settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().shared_settings, "weight_lr_power", "r")

    def run_slots(self) -> dict[str, float]:
        own = ("averaged_steps", "highest_lr", "weight_sum", "newest_share")
        return super().run_slots() | dict.fromkeys(own, 0.0)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        own = {"interpolation": self.interpolation, "present_lr": self.at(xp, step).lr}
        return Scalars(**vars(super().scalars(xp, step)), **own)

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        steps, highest = c.averaged_steps + 1, xp.maximum(c.highest_lr, c.present_lr)
        weight = steps**self.r * highest**self.weight_lr_power
        total = c.weight_sum + weight
        share = weight / xp.where(total > 0, total, 1.0)
        own = {"averaged_steps": steps, "highest_lr": highest, "weight_sum": total}
        return super().advance_run(xp, sums, c) | own | {"newest_share": share}

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        inner = {key: x for key, x in state.items() if key != TO_AVERAGE}
        step, new = self.rule.update(xp, grad, param, inner, c)
        beta, share = c.interpolation, c.newest_share
        z_less_x = step - state[TO_AVERAGE] * (1 / (1 - beta))
        delta = (1 - beta) * step + beta * share * z_less_x
        return delta, new | {TO_AVERAGE: (beta - 1) * (1 - share) * z_less_x}
