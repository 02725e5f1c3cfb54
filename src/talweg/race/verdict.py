"""Who won a race, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from talweg.race.results import Result, Spread, Standing

BUSY = 0.4
"""The `contention` from which a time is not trusted. One late thread holds up all the others."""


@dataclass(frozen=True)
class Verdict:
    """Who won a race, and how sure that is.

    Args:
        outcome: "clear" if the leader's worst seed beat everyone else's best, and "too close" if
            not. With one seed, or a leader that did not finish them all, it is a "hint". It is
            "busy" if other work slowed a run, so that the times cannot be compared, and "none" if
            nobody finished most seeds or the race was interrupted.
        leaders: The names of the first in the ranking, and of those whose seeds overlap with its
            own.

    Examples:
        >>> verdict = tw.race.race(["adamw"], tiny_task(), steps=5, progress=False).verdict
        >>> verdict.outcome == "clear"  # one seed is never enough for that
        False
    """

    outcome: Literal["clear", "too close", "hint", "busy", "none"]
    leaders: Sequence[str] = ()


def judge(result: "Result") -> Verdict:
    if result.interrupted or not result.ranking:
        return Verdict("none")
    first, *others = result.ranking
    one_seed = len({run.seed for run in result.runs}) == 1
    rivals = [] if one_seed else [x.name for x in others if _overlap(first, x, result.timed)]
    leaders = (first.name, *rivals)
    if max(run.contention for run in result.runs) >= BUSY:
        return Verdict("busy", leaders)
    if rivals:
        return Verdict("too close", leaders)
    return Verdict("hint" if one_seed or first.loss.high == math.inf else "clear", leaders)


def _overlap(leader: "Standing", other: "Standing", timed: bool) -> bool:
    """Whether two entrants' seeds overlap in the figure that ranks them.

    That is the final loss in a timed race, or if the leader never reached the baseline's loss.
    """
    by_loss = timed or leader.share_to_baseline.median == math.inf

    def figure(standing: "Standing") -> "Spread":
        return standing.loss if by_loss else standing.share_to_baseline

    return figure(other).low <= figure(leader).high and figure(other).low < math.inf
