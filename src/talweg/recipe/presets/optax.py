"""The optimisers of optax."""

import contextlib
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from talweg._config import Count, NonNegative, Positive
from talweg.ops import Array, namespace
from talweg.recipe.presets.base import Preset, refused
from talweg.rules import SGD, Adafactor, Adam, AdamW, Rule
from talweg.schedules import AdafactorPower
from talweg.schedules.base import Beta, Rate
from talweg.schedules.special import Offset

_MASK = "give those parameters a rule without weight decay in the recipe's overrides"


class _OptaxPreset(Preset, abstract=True):
    """optax's argument for the type of state is about the momentum alone."""

    momentum_dtype: ClassVar[str]
    """The name of that argument."""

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
        """`inject_hyperparams` takes a type for a schedule, and passes on an array of that type."""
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
    eps_root: float = refused(0.0)
    nesterov: bool = refused(False, "the nearest is QHAdam.from_nadam")
    mu_dtype: object = None

    def rule(self) -> Rule:
        return Adam(self.learning_rate, (self.b1, self.b2), self._eps())

    def _eps(self) -> Array:
        """A traced `eps_root` cannot be refused. Unless it is 0, it turns every update to NaN."""
        if isinstance(self.eps_root, float):
            return self.eps
        return namespace(self.eps_root).where(self.eps_root == 0, self.eps, np.nan)


@dataclass(frozen=True, kw_only=True)
class OptaxAdamW(OptaxAdam):
    """`optax.adamw`."""

    name = "optax.adamw"

    weight_decay: Rate = 1e-4
    mask: object = refused(None, _MASK)

    def rule(self) -> Rule:
        return AdamW(self.learning_rate, (self.b1, self.b2), self._eps(), self.weight_decay)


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
