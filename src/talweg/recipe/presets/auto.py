"""talweg's own preset, for training from scratch with no tuning."""

import math
from dataclasses import dataclass
from typing import Any

from talweg._config import Size
from talweg.clipping import Clip
from talweg.recipe.auto_rate import AutoRate
from talweg.recipe.presets.base import Preset
from talweg.rules import Muon, Rule
from talweg.schedules import WarmupStableDecay


@dataclass(frozen=True)
class Auto(Preset):
    """Muon for training from scratch, set from the length of the run and the initial weights."""

    name = "auto"

    steps: Size
    version: Size = 1

    def rule(self) -> Rule:
        momentum = round(min(max(1 - 3 / math.sqrt(self.steps), 0.7), 0.95), 4)
        return Muon(1.0, momentum, weight_decay=0.02, rounds=3, balance=True)

    def parts(self) -> dict[str, Any]:
        return {
            "rule": self.rule(),
            "schedule": WarmupStableDecay(self.steps, self.steps // 20, self.steps // 2),
            "clip": Clip(1.0),
            "auto_rate": AutoRate(self.steps, self.version),
        }
