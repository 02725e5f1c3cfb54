"""The settings with which named entrants start."""

from typing import Any

from talweg.clipping import Clip
from talweg.schedules import WarmupStableDecay

# The default entrants, tuned on the text workload. `momentum` stands for whichever argument is the
# rule's momentum; any other key goes to the rule as it is.
TUNED: dict[str, dict[str, Any]] = {
    "baseline": {"lr": 4e-3, "momentum": 0.7},
    "adamw": {"lr": 4e-3, "momentum": 0.7},
    "shampoo": {"lr": 8e-3, "momentum": 0.8},
    "soap": {"lr": 8e-3, "momentum": 0.8},
    "muon": {"lr": 1.2e-2, "momentum": 0.8},
}

# Starting points for the other rules. One that is in neither table keeps its own defaults.
UNTUNED: dict[str, dict[str, Any]] = {
    "adam": {"lr": 4e-3, "momentum": 0.7},
    "qhadam": {"lr": 4e-3, "momentum": 0.9},
    "adafactor": {"lr": 5e-2, "momentum": 0.7},
    "sgd": {"lr": 0.3, "momentum": 0.9},
    "qhm": {"lr": 1.0, "momentum": 0.9},
    "powersign": {"lr": 0.3, "momentum": 0.9},
    "addsign": {"lr": 0.3, "momentum": 0.9},
}

CLIP = Clip(norm=1.0)


def schedule(length: int) -> WarmupStableDecay:
    """A tenth of warm-up, and a line down to zero over the last half."""
    return WarmupStableDecay(length, warmup=length // 10, decay=length // 2)
