"""The optimiser of Hugging Face's transformers."""

from dataclasses import dataclass
from typing import Any

from talweg._config import NonNegative, Positive
from talweg.recipe.presets.base import Negative, Preset
from talweg.rules import Adafactor, Rule
from talweg.schedules import AdafactorPower, Warmup
from talweg.schedules.base import Beta, Rate

# min(1e-6·t, 1/√t) turns at t = 10,000, where it is 0.01: up to there it is 0.01 times this.
_WARMUP = Warmup(9_999, start=1e-4)


@dataclass(frozen=True, kw_only=True)
class TransformersAdafactor(Preset):
    """`transformers.optimization.Adafactor`."""

    name = "transformers.adafactor"

    lr: Rate | None = None
    eps: tuple[Positive, NonNegative] = (1e-30, 1e-3)
    clip_threshold: Positive = 1.0
    decay_rate: Negative = -0.8
    beta1: Beta | None = None
    weight_decay: Rate = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False

    def _check(self) -> None:
        if self.relative_step == (self.lr is not None):
            raise ValueError(f"{self.name}: give lr if, and only if, relative_step is False")
        if self.warmup_init and not self.relative_step:
            raise ValueError(f"{self.name}: warmup_init needs relative_step")

    def rule(self) -> Rule:
        return Adafactor(
            0.01 if self.lr is None else self.lr,
            AdafactorPower(-self.decay_rate),
            beta1=0.0 if self.beta1 is None else self.beta1,
            clip_threshold=self.clip_threshold,
            parameter_scale=self.scale_parameter,
            min_dim_to_factor=1,
            eps=self.eps,
            weight_decay=self.weight_decay,
            factor="trailing",
            relative_step=self.relative_step,
            shrink_by="scaled_lr",
        )

    def parts(self) -> dict[str, Any]:
        return super().parts() | ({"schedule": _WARMUP} if self.warmup_init else {})
