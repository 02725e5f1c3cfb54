"""The optimisers of optax."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from talweg._config import Count, NonNegative, Positive, Range
from talweg.recipe.presets.base import Preset, refused
from talweg.rules import (
    LAMB,
    SGD,
    Adafactor,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    Lion,
    Prodigy,
    RMSprop,
    Rule,
    ScheduleFree,
)
from talweg.schedules import AdafactorPower
from talweg.schedules.base import Beta, Rate
from talweg.schedules.special import Offset

_MASK = "give those parameters a rule without weight decay in the recipe's overrides"


class _OptaxPreset(Preset, abstract=True):
    """A preset for an optimiser that can keep its momentum, and no other slot, in a narrow type."""

    momentum_dtype: ClassVar[str]
    """The name of optax's argument for that type."""

    def parts(self) -> dict[str, Any]:
        if self._momentum_dtype() != "bfloat16":
            return super().parts()
        wide = tuple(name for name in self.rule().slots((1, 1, 1)) if name != "m")
        return super().parts() | {"state_dtype": "bfloat16", "wide_slots": wide}

    def _check(self) -> None:
        super()._check()
        if self._momentum_dtype() not in (None, "bfloat16", "float32", "float64"):
            raise self.refusal(self.momentum_dtype, "talweg keeps state in float32 or bfloat16")

    def _momentum_dtype(self) -> str | None:
        """The name of the momentum's type, or None if none was given.

        `inject_hyperparams` mistakes a type for a schedule, and passes on an array of that type.
        """
        dtype = getattr(self, self.momentum_dtype)
        if dtype is None or (isinstance(dtype, str) and dtype.lower() == "bfloat16"):
            return dtype and "bfloat16"  # NumPy knows that name only once JAX is imported
        with contextlib.suppress(TypeError, AttributeError):
            return np.dtype(dtype if isinstance(dtype, type | str | np.dtype) else dtype.dtype).name
        return repr(dtype)


@dataclass(frozen=True, kw_only=True)
class OptaxAdam(_OptaxPreset):
    """`optax.adam`."""

    name = "optax.adam"
    momentum_dtype = "mu_dtype"

    learning_rate: Rate
    b1: Beta = 0.9
    b2: Beta = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    nesterov: bool = False
    mu_dtype: object = None

    def rule(self) -> Rule:
        options: Any = {"eps_root": self.eps_root, "nesterov": self.nesterov}
        return Adam(self.learning_rate, (self.b1, self.b2), self.eps, **options)


@dataclass(frozen=True, kw_only=True)
class OptaxAdamW(OptaxAdam):
    """`optax.adamw`."""

    name = "optax.adamw"

    weight_decay: Rate = 1e-4
    mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        options: Any = {"eps_root": self.eps_root, "nesterov": self.nesterov}
        return AdamW(self.learning_rate, (self.b1, self.b2), self.eps, self.weight_decay, **options)


@dataclass(frozen=True, kw_only=True)
class OptaxSGD(_OptaxPreset):
    """`optax.sgd`."""

    name = "optax.sgd"
    momentum_dtype = "accumulator_dtype"

    learning_rate: Rate
    momentum: Beta | None = None
    nesterov: bool = False
    accumulator_dtype: object = None

    def rule(self) -> Rule:
        return SGD(
            self.learning_rate, 0.0 if self.momentum is None else self.momentum, self.nesterov
        )


@dataclass(frozen=True, kw_only=True)
class OptaxAdafactor(_OptaxPreset):
    """`optax.adafactor`."""

    name = "optax.adafactor"
    momentum_dtype = "dtype_momentum"

    learning_rate: Rate | None = None
    min_dim_size_to_factor: Count = 128
    decay_rate: Positive = 0.8
    decay_offset: Offset = 0
    multiply_by_parameter_scale: bool = True
    clipping_threshold: Positive | None = 1.0
    momentum: Beta | None = None
    dtype_momentum: object = "float32"
    weight_decay_rate: Rate | None = None
    eps: Positive = 1e-30
    factored: bool = True
    weight_decay_mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        return Adafactor(
            1.0 if self.learning_rate is None else self.learning_rate,
            AdafactorPower(self.decay_rate, self.decay_offset),
            beta1=0.0 if self.momentum is None else self.momentum,
            clip_threshold=self.clipping_threshold,
            parameter_scale=self.multiply_by_parameter_scale,
            min_dim_to_factor=max(self.min_dim_size_to_factor, 1),
            eps=(self.eps, 1e-3),
            weight_decay=0.0 if self.weight_decay_rate is None else self.weight_decay_rate,
            factor="largest" if self.factored else None,
            shrink_by=None,
        )


@dataclass(frozen=True, kw_only=True)
class OptaxAMSGrad(_OptaxPreset):
    """`optax.amsgrad`."""

    name = "optax.amsgrad"
    momentum_dtype = "mu_dtype"

    learning_rate: Rate
    b1: Beta = 0.9
    b2: Beta = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: object = None
    bias_correction_mu: bool = refused(True)
    bias_correction_nu: bool = refused(True)

    def rule(self) -> Rule:
        arguments = self.learning_rate, (self.b1, self.b2), self.eps
        return Adam(*arguments, amsgrad=True, max_of="corrected", eps_root=self.eps_root)


@dataclass(frozen=True, kw_only=True)
class OptaxLion(_OptaxPreset):
    """`optax.lion`."""

    name = "optax.lion"
    momentum_dtype = "mu_dtype"

    learning_rate: Rate
    b1: Beta = 0.9
    b2: Beta = 0.99
    mu_dtype: object = None
    weight_decay: Rate = 1e-3
    mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        return Lion(self.learning_rate, (self.b1, self.b2), self.weight_decay)


@dataclass(frozen=True, kw_only=True)
class OptaxLamb(Preset):
    """`optax.lamb`."""

    name = "optax.lamb"

    learning_rate: Rate
    b1: Beta = 0.9
    b2: Beta = 0.999
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    weight_decay: Rate = 0.0
    mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        arguments = self.learning_rate, (self.b1, self.b2), self.eps, self.weight_decay
        return LAMB(*arguments, eps_root=self.eps_root)


@dataclass(frozen=True, kw_only=True)
class OptaxRMSprop(Preset):
    """`optax.rmsprop`."""

    name = "optax.rmsprop"

    learning_rate: Rate
    decay: Beta = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: bool = True
    centered: bool = False
    momentum: Beta | None = None
    nesterov: bool = False
    bias_correction: bool = False

    def rule(self) -> Rule:
        return RMSprop(
            self.learning_rate,
            self.decay,
            self.eps,
            momentum=0.0 if self.momentum is None else self.momentum,
            centered=self.centered,
            eps_in_sqrt=self.eps_in_sqrt,
            initial_scale=self.initial_scale,
            bias_correction=self.bias_correction,
            nesterov=self.nesterov,
            rate_in_momentum=True,
        )


@dataclass(frozen=True, kw_only=True)
class OptaxAdagrad(Preset):
    """`optax.adagrad`."""

    name = "optax.adagrad"

    learning_rate: Rate
    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7

    def rule(self) -> Rule:
        start = self.initial_accumulator_value
        return Adagrad(
            self.learning_rate, initial_accumulator_value=start, eps=self.eps, eps_in_sqrt=True
        )


@dataclass(frozen=True, kw_only=True)
class OptaxAdEMAMix(_OptaxPreset):
    """`optax.contrib.ademamix`."""

    name = "optax.ademamix"
    momentum_dtype = "mu_dtype"

    learning_rate: Rate
    b1: Beta = 0.9
    b2: Beta = 0.999
    b3: Beta = 0.9999
    alpha: Rate = 5.0
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: object = None
    weight_decay: Rate = 0.0
    mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        arguments = (self.b1, self.b2, self.b3), self.alpha, self.eps, self.weight_decay
        return AdEMAMix(self.learning_rate, *arguments, eps_root=self.eps_root)


@dataclass(frozen=True, kw_only=True)
class OptaxProdigy(Preset):
    """`optax.contrib.prodigy`."""

    name = "optax.prodigy"

    learning_rate: Rate = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    beta3: Beta | None = None
    eps: Positive = 1e-8
    estim_lr0: Positive = 1e-6
    estim_lr_coef: NonNegative = 1.0
    weight_decay: Rate = 0.0
    safeguard_warmup: bool = False
    weight_decay_mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        return Prodigy(
            *(self.learning_rate, self.betas, self.beta3, self.eps, self.weight_decay),
            use_bias_correction=True,
            rests_at_zero=False,
            safeguard_warmup=self.safeguard_warmup,
            d0=self.estim_lr0,
            d_coef=self.estim_lr_coef,
        )


@dataclass(frozen=True, kw_only=True)
class _OptaxScheduleFree(Preset, abstract=True):
    warmup_steps: int | None = refused(
        None,
        "optax weighs each step of the warm-up by the next one's rate. For the usual weights, "
        "give the recipe schedule=Warmup(steps)",
    )
    b1: Annotated[float, Range(0, 1, "[)")] = 0.9
    weight_lr_power: NonNegative = 2.0
    state_dtype: object = refused(None, "talweg keeps that state in float32")

    def around(self, rule: Rule) -> Rule:
        power = self.weight_lr_power
        return ScheduleFree(rule, interpolation=self.b1, weight_lr_power=power)


@dataclass(frozen=True, kw_only=True)
class OptaxScheduleFreeAdamW(_OptaxScheduleFree):
    """`optax.contrib.schedule_free_adamw`."""

    name = "optax.schedule_free_adamw"

    learning_rate: NonNegative = 2.5e-3
    b2: Beta = 0.999
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0

    def rule(self) -> Rule:
        arguments = self.learning_rate, self.b2, self.eps, self.weight_decay
        return self.around(RMSprop(*arguments, bias_correction=True, decoupled=True))


@dataclass(frozen=True, kw_only=True)
class OptaxScheduleFreeSGD(_OptaxScheduleFree):
    """`optax.contrib.schedule_free_sgd`."""

    name = "optax.schedule_free_sgd"

    learning_rate: NonNegative = 1.0
    weight_decay: Rate | None = None

    def rule(self) -> Rule:
        decay = 0.0 if self.weight_decay is None else self.weight_decay
        return self.around(SGD(self.learning_rate, weight_decay=decay))
