"""The text workload made longer and wider, to see whether a speed-up holds as a run grows."""

from talweg.race import Workload
from talweg.race.baselines import Tuned
from talweg.race.text import text
from talweg.rules import AdamW


def wide() -> Workload:
    return text(width=256)


LARGER = {
    "text-long": ("text", Tuned(3000, AdamW(6e-3, (0.88, 0.98), weight_decay=0.1))),
    "text-wide": (f"{__name__}:wide", Tuned(300, AdamW(3e-3, (0.7, 0.99), weight_decay=0.0))),
}
"""Each has the `--workload` and the baseline."""
