"""The built-in workloads, each with the length of its run in the league and AdamW as tuned for it.

Each was found, from the race's general settings as the start, by

    talweg race baseline --workload NAME --steps STEPS --tune --trials TRIALS

That command now starts from the settings here, so it can only improve on them.
"""

from typing import NamedTuple

from talweg.rules import AdamW


class Tuned(NamedTuple):
    """The best of `trials` runs of `steps` steps."""

    steps: int
    adamw: AdamW
    trials: int = 24


BASELINES = {
    "text": Tuned(300, AdamW(0.00813, (0.7532, 0.8342), weight_decay=0.018)),
    "pixels": Tuned(300, AdamW(0.00835, (0.7545, 0.7), weight_decay=0.0084)),
    "llama": Tuned(400, AdamW(0.00293, (0.6821, 0.9538), weight_decay=0.013)),
    "conv": Tuned(400, AdamW(0.0319, (0.6172, 0.8133), weight_decay=0.014)),
    "recurrent": Tuned(400, AdamW(0.0286, (0.01, 0.7), weight_decay=0.038)),
    "regression": Tuned(1000, AdamW(0.0662, (0.878, 0.9959), weight_decay=0.0043), trials=48),
}
