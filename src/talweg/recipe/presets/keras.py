"""The optimisers of Keras 3, and the Transformer paper's recipe, which uses its Adam."""

from dataclasses import dataclass
from typing import Any

from talweg._config import Count, Fraction, NonNegative, Positive, Size
from talweg.averaging import Average
from talweg.clipping import Clip
from talweg.recipe.presets.base import Negative, Preset, refused
from talweg.rules import LAMB, SGD, Adafactor, Adagrad, Adam, AdamW, Lion, RMSprop, Rule
from talweg.schedules import AdafactorPower, Transformer
from talweg.schedules.base import Beta, Rate

_CLIP = "a recipe clips by the global norm only, which is global_clipnorm"
_LOOP = "that belongs to the training loop, and is no part of a recipe"


@dataclass(frozen=True, kw_only=True)
class _KerasPreset(Preset, abstract=True):
    learning_rate: Rate = 1e-3
    weight_decay: Rate | None = None
    global_clipnorm: NonNegative | None = None
    clipnorm: float | None = refused(None, _CLIP)
    clipvalue: float | None = refused(None, _CLIP)
    loss_scale_factor: float | None = refused(None, _LOOP)
    gradient_accumulation_steps: int | None = refused(None, _LOOP)
    use_ema: bool = False
    ema_momentum: Fraction = 0.99
    ema_overwrite_frequency: Size | None = None

    @property
    def _decay(self) -> Rate:
        return 0.0 if self.weight_decay is None else self.weight_decay

    def parts(self) -> dict[str, Any]:
        parts = super().parts()
        if self.global_clipnorm:
            parts["clip"] = Clip(self.global_clipnorm)
        if self.use_ema:
            parts["average"] = Average(self.ema_momentum)
        return parts

    def _check(self) -> None:
        super()._check()
        if self.use_ema and self.ema_overwrite_frequency:
            raise self.refusal("ema_overwrite_frequency", "an average never replaces the weights")


@dataclass(frozen=True, kw_only=True)
class KerasAdam(_KerasPreset):
    """`keras.optimizers.Adam`. Its weight decay is decoupled."""

    name = "keras.adam"

    beta_1: Beta = 0.9
    beta_2: Beta = 0.999
    epsilon: NonNegative = 1e-7
    amsgrad: bool = False

    def rule(self) -> Rule:
        kind, betas = Adam if self.weight_decay is None else AdamW, (self.beta_1, self.beta_2)
        return kind(
            self.learning_rate, betas, self.epsilon, self._decay, eps_on="raw", amsgrad=self.amsgrad
        )


@dataclass(frozen=True, kw_only=True)
class KerasAdamW(KerasAdam):
    """`keras.optimizers.AdamW`."""

    name = "keras.adamw"

    weight_decay: Rate = 0.004


@dataclass(frozen=True, kw_only=True)
class KerasSGD(_KerasPreset):
    """`keras.optimizers.SGD`. Its weight decay is decoupled."""

    name = "keras.sgd"

    learning_rate: Rate = 0.01
    momentum: Beta = 0.0
    nesterov: bool = False

    def rule(self) -> Rule:
        arguments = self.learning_rate, self.momentum, self.nesterov, self._decay
        return SGD(*arguments, decoupled=True, rate_in_momentum=True)


@dataclass(frozen=True, kw_only=True)
class KerasAdafactor(_KerasPreset):
    """`keras.optimizers.Adafactor`, which caps the rate at 1/√t even without `relative_step`."""

    name = "keras.adafactor"

    beta_2_decay: Negative = -0.8
    epsilon_1: Positive = 1e-30
    epsilon_2: NonNegative = 1e-3
    clip_threshold: Positive = 1.0
    relative_step: bool = True

    def rule(self) -> Rule:
        return Adafactor(
            self.learning_rate,
            AdafactorPower(-self.beta_2_decay),
            clip_threshold=self.clip_threshold,
            min_dim_to_factor=1,
            eps=(self.epsilon_1, self.epsilon_2),
            weight_decay=self._decay,
            factor="channels",
            relative_step=True,
            shrink_by="lr_first",
        )


@dataclass(frozen=True, kw_only=True)
class KerasLion(_KerasPreset):
    """`keras.optimizers.Lion`."""

    name = "keras.lion"

    beta_1: Beta = 0.9
    beta_2: Beta = 0.99

    def rule(self) -> Rule:
        return Lion(self.learning_rate, (self.beta_1, self.beta_2), self._decay)


@dataclass(frozen=True, kw_only=True)
class KerasLamb(_KerasPreset):
    """`keras.optimizers.Lamb`. Its weight decay comes before the step, and is not scaled."""

    name = "keras.lamb"

    beta_1: Beta = 0.9
    beta_2: Beta = 0.999
    epsilon: NonNegative = 1e-7

    def rule(self) -> Rule:
        betas = self.beta_1, self.beta_2
        return LAMB(self.learning_rate, betas, self.epsilon, self._decay, decay_first=True)


@dataclass(frozen=True, kw_only=True)
class KerasRMSprop(_KerasPreset):
    """`keras.optimizers.RMSprop`. Its weight decay is decoupled."""

    name = "keras.rmsprop"

    rho: Beta = 0.9
    momentum: Beta = 0.0
    epsilon: Positive = 1e-7
    centered: bool = False

    def rule(self) -> Rule:
        arguments = self.rho, self.epsilon, self._decay, self.momentum, self.centered
        return RMSprop(
            self.learning_rate, *arguments, eps_in_sqrt=True, decoupled=True, rate_in_momentum=True
        )


@dataclass(frozen=True, kw_only=True)
class KerasAdagrad(_KerasPreset):
    """`keras.optimizers.Adagrad`. Its weight decay is decoupled."""

    name = "keras.adagrad"

    initial_accumulator_value: NonNegative = 0.1
    epsilon: NonNegative = 1e-7

    def rule(self) -> Rule:
        arguments = self._decay, self.initial_accumulator_value, self.epsilon
        return Adagrad(self.learning_rate, 0.0, *arguments, eps_in_sqrt=True, decoupled=True)


@dataclass(frozen=True, kw_only=True)
class TransformerPaper(Preset):
    """The Adam and the schedule of Vaswani et al. (2017), as in TensorFlow's own model."""

    name = "transformer"

    learning_rate: Rate = 2.0
    hidden_size: Size = 512
    learning_rate_warmup_steps: Count = 16_000
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.997
    adam_epsilon: NonNegative = 1e-9

    def rule(self) -> Rule:
        betas = self.adam_beta1, self.adam_beta2
        return Adam(self.learning_rate, betas, self.adam_epsilon, eps_on="raw")

    def parts(self) -> dict[str, Any]:
        schedule = Transformer(self.hidden_size, self.learning_rate_warmup_steps)
        return super().parts() | {"schedule": schedule}
