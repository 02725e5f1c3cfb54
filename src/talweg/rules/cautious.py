"""Cautious updates (Liang et al., arXiv 2411.16085) and decay (Chen et al., arXiv 2510.12402)."""

from dataclasses import KW_ONLY, dataclass

from talweg.ops import Array, Ops
from talweg.rules.base import Scalars, State, is_zero
from talweg.rules.wrapper import Wrapper


@dataclass(frozen=True)
class Cautious(Wrapper):
    """Moves a weight only where the rule's step goes down the present gradient.

    Let d be the inner rule's step without its decay, and let k of its n elements have d·g < 0.

        d ← d·n/(k + 1) where d·g < 0, and 0 elsewhere

    n and k are those of a parameter, or of a block under a rule that cuts blocks.

    Args:
        rule: The inner rule. A group or an override may set its arguments, such as `lr`, as usual.
        mask_updates: Mask the step, as above.
        mask_decay: Apply decoupled weight decay only where d does not pull against it: d·θ ≤ 0.

    Examples:
        Two of the four weights go downhill, so their steps grow by 4/3.

        >>> descend(tw.Cautious(tw.Adam(lr=0.1)))
        [[0.867, 1.0], [1.0, 1.133]]
    """

    _: KW_ONLY
    mask_updates: bool = True
    mask_decay: bool = False

    def _check(self) -> None:
        inner = self.rule
        while isinstance(inner, Wrapper):
            inner = inner.rule
        if (
            self.mask_decay
            and not getattr(inner, "decoupled", True)
            and not is_zero(inner.weight_decay)
        ):
            raise ValueError(
                f"Cautious: mask_decay needs decoupled weight decay, and {inner.title} adds "
                "its decay to the gradient"
            )

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        direction, decay, new = self.rule.parts(xp, grad, param, state, c)
        if self.mask_decay:
            decay = xp.where(direction * xp.sign(param) <= 0, decay, 0.0)
        if self.mask_updates:
            downhill = xp.astype(direction * xp.sign(grad) < 0, xp.dtype(direction))
            kept, dropped = xp.totals(downhill, 1 - downhill)
            direction = direction * downhill * ((kept + dropped) / (kept + 1))
        return direction, decay, new
