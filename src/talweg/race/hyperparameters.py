"""The four numbers that tuning changes, and where an optimiser's arguments keep them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from talweg.schedules import Schedule

_MOMENTUM_KEYS = ("betas", "momentum", "beta", "beta1")


class Hyperparameters(NamedTuple):
    """The numbers that tuning changes, each None if the optimiser lacks it.

    A scheduled rate counts as its peak.
    """

    lr: float | None = None
    momentum: float | None = None
    beta2: float | None = None
    weight_decay: float | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        lr, momentum = arguments.get("lr"), arguments.get(_momentum_key(arguments))
        peak = max(lr._samples()) if isinstance(lr, Schedule) else lr
        betas: Any = momentum if _is_pair(momentum) else (momentum, arguments.get("beta2"))
        return cls(*map(number, (peak, *betas[:2], arguments.get("weight_decay"))))

    def changes_to(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments to replace, so that an optimiser has these numbers."""
        old, key = self.of(arguments), _momentum_key(arguments)
        pairs = zip(self._fields, self, old, strict=True)
        changes: dict[str, Any] = {name: new for name, new, was in pairs if new not in (None, was)}
        if "lr" in changes and isinstance(arguments["lr"], Schedule):
            changes["lr"] = arguments["lr"] * (changes["lr"] / old.lr)
        if _is_pair(arguments.get(key)):
            first, second, *rest = arguments[key]
            changes[key] = (changes.pop("momentum", first), changes.pop("beta2", second), *rest)
        elif "momentum" in changes:
            changes[key] = changes.pop("momentum")
        return changes


def number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _momentum_key(arguments: Mapping[str, Any]) -> str:
    return next((key for key in _MOMENTUM_KEYS if key in arguments), "momentum")


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) >= 2
