"""The optimisers of `torch.optim`."""

from dataclasses import dataclass

from talweg._config import Fraction, NonNegative, Positive
from talweg.recipe.presets.base import Negative, Preset, refused
from talweg.rules import SGD, Adafactor, Adagrad, Adam, AdamW, RMSprop, Rule
from talweg.schedules import AdafactorPower
from talweg.schedules.base import Beta, Rate

_MAXIMIZE = "negate the loss instead"
_DIFFERENTIABLE = "the step is not recorded by autograd"


@dataclass(frozen=True, kw_only=True)
class TorchAdam(Preset):
    """`torch.optim.Adam`."""

    name = "torch.adam"

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    decoupled_weight_decay: bool = False
    amsgrad: bool = False
    maximize: bool = refused(False, _MAXIMIZE)
    differentiable: bool = refused(False, _DIFFERENTIABLE)
    capturable: bool = False
    foreach: bool | None = None
    fused: bool | None = None

    def rule(self) -> Rule:
        kind = AdamW if self.decoupled_weight_decay else Adam
        return kind(self.lr, self.betas, self.eps, self.weight_decay, amsgrad=self.amsgrad)


@dataclass(frozen=True, kw_only=True)
class TorchAdamW(TorchAdam):
    """`torch.optim.AdamW`."""

    name = "torch.adamw"

    weight_decay: Rate = 0.01
    decoupled_weight_decay: bool = refused(True, "that is torch.adam")


@dataclass(frozen=True, kw_only=True)
class TorchSGD(Preset):
    """`torch.optim.SGD`."""

    name = "torch.sgd"

    lr: Rate = 1e-3
    momentum: Beta = 0.0
    weight_decay: Rate = 0.0
    nesterov: bool = False
    dampening: Fraction = 0.0
    maximize: bool = refused(False, _MAXIMIZE)
    differentiable: bool = refused(False, _DIFFERENTIABLE)
    foreach: bool | None = None
    fused: bool | None = None

    def rule(self) -> Rule:
        return SGD(
            self.lr, self.momentum, self.nesterov, self.weight_decay, dampening=self.dampening
        )


@dataclass(frozen=True, kw_only=True)
class TorchAdafactor(Preset):
    """`torch.optim.Adafactor`. For half-precision weights, the default eps[0] is float32's."""

    name = "torch.adafactor"

    lr: Rate = 1e-2
    beta2_decay: Negative = -0.8
    eps: tuple[Positive | None, NonNegative] = (None, 1e-3)
    d: Positive = 1.0
    weight_decay: Rate = 0.0
    maximize: bool = refused(False, _MAXIMIZE)
    foreach: bool | None = None

    def rule(self) -> Rule:
        return Adafactor(
            self.lr,
            AdafactorPower(-self.beta2_decay),
            clip_threshold=self.d,
            min_dim_to_factor=1,
            eps=self.eps,
            weight_decay=self.weight_decay,
            factor="trailing",
            relative_step=True,
            eps_floors=True,
        )


@dataclass(frozen=True, kw_only=True)
class TorchRMSprop(Preset):
    """`torch.optim.RMSprop`."""

    name = "torch.rmsprop"

    lr: Rate = 1e-2
    alpha: Beta = 0.99
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    momentum: Beta = 0.0
    centered: bool = False
    maximize: bool = refused(False, _MAXIMIZE)
    differentiable: bool = refused(False, _DIFFERENTIABLE)
    capturable: bool = False
    foreach: bool | None = None

    def rule(self) -> Rule:
        return RMSprop(
            self.lr, self.alpha, self.eps, self.weight_decay, self.momentum, self.centered
        )


@dataclass(frozen=True, kw_only=True)
class TorchAdagrad(Preset):
    """`torch.optim.Adagrad`."""

    name = "torch.adagrad"

    lr: Rate = 1e-2
    lr_decay: NonNegative = 0.0
    weight_decay: Rate = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    maximize: bool = refused(False, _MAXIMIZE)
    differentiable: bool = refused(False, _DIFFERENTIABLE)
    foreach: bool | None = None
    fused: bool | None = None

    def rule(self) -> Rule:
        start = self.initial_accumulator_value
        return Adagrad(self.lr, self.lr_decay, self.weight_decay, start, self.eps)
