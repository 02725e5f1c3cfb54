"""The built-in workloads, each with the length of its run in the league and AdamW as tuned for it.

To tune one again, run its `command`, and copy the best trial's settings here.
"""

from typing import NamedTuple

from talweg.rules import AdamW


class Tuned(NamedTuple):
    """The best of `trials` runs of `steps` steps."""

    steps: int
    adamw: AdamW
    trials: int = 24

    def command(self, workload: str) -> str:
        options = f"--workload {workload} --steps {self.steps} --tune --trials {self.trials}"
        return f"talweg race baseline {options}"


BASELINES = {
    "text": Tuned(300, AdamW(0.00813, (0.7532, 0.8342), weight_decay=0.018)),
    "pixels": Tuned(300, AdamW(7e-3, (0.7, 0.999), weight_decay=0.0)),
    "llama": Tuned(400, AdamW(0.00293, (0.6821, 0.9538), weight_decay=0.013)),
    "conv": Tuned(400, AdamW(0.0319, (0.6172, 0.8133), weight_decay=0.014)),
    "recurrent": Tuned(400, AdamW(7e-3, (0.7, 0.999), weight_decay=0.0)),
    "regression": Tuned(1000, AdamW(0.0284, (0.8467, 0.9577), weight_decay=0.0044)),
}
