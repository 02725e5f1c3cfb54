"""What the frameworks' own Adam, AdamW and SGD keep, and where. Classes are known by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from talweg._warnings import warn
from talweg.engine.parameters import Parameter
from talweg.recipe.foreign import TORCH_ADAM_SLOTS
from talweg.snapshot.records import Record
from talweg.snapshot.variants import CORRECTED_MAXIMUM, RATE_IN_MOMENTUM


class Native(NamedTuple):
    """A framework's own optimiser, as one of talweg's rules.

    Attributes:
        slots: The framework's name for each of the rule's slots.
        counts: Whether it counts its steps.
        sign: The factor between its slots and the rule's.
    """

    rule: str
    slots: Mapping[str, str]
    counts: bool = True
    variant: str = ""
    sign: int = 1

    @property
    def corrects_bias(self) -> bool:
        return "v" in self.slots

    def record(self, parameter: Parameter, *others: str, **rest: Any) -> Record:
        """`others` are the keys of any arrays that it has beside the rule's."""
        keys = (*self.slots, *others)
        return Record.of(parameter, self.rule, keys, variant=self.variant, is_native=True, **rest)


OPTAX = {
    "ScaleByAdamState": Native("adam", {"m": "mu", "v": "nu"}),
    "ScaleByAmsgradState": Native(
        "adam", {"m": "mu", "v": "nu", "v_max": "nu_max"}, variant=CORRECTED_MAXIMUM
    ),
    "TraceState": Native("sgd", {"m": "trace"}, counts=False),
}
"""By the class of the state."""

STATELESS = Native("sgd", {}, counts=False)
"""Gradient descent without momentum."""


def of_torch(optimizer: object, group: Mapping[str, Any]) -> Native:
    """For one of the optimiser's groups."""
    rule = _rule_name(optimizer, "torch")
    if group.get("maximize"):
        raise ValueError("a parameter group has maximize=True, so its momentum has the other sign")
    if rule == "sgd":
        with_momentum = Native(rule, {"m": "momentum_buffer"}, counts=False)
        return with_momentum if group["momentum"] else STATELESS
    slots = ("m", "v", "v_max") if group["amsgrad"] else ("m", "v")
    return Native(rule, {slot: TORCH_ADAM_SLOTS[slot] for slot in slots})


def of_keras(optimizer: Any) -> Native:
    """Its slots are lists of variables. Keras' SGD sums −lr·g."""
    rule = _rule_name(optimizer, "keras")
    if rule == "sgd":
        slots = {"m": "momentums"} if optimizer.momentum else {}
        return Native(rule, slots, variant=RATE_IN_MOMENTUM, sign=-1)
    maximum = {"v_max": "_velocity_hats"} if optimizer.amsgrad else {}
    return Native(rule, {"m": "_momentums", "v": "_velocities"} | maximum)


def warn_of_unknown_step() -> None:
    warn(
        "export_state: this optimiser does not count its steps, so the snapshot is at step 0 and "
        "a schedule would begin again. Pass step= to say how far the run is"
    )


def one_count(counts: Mapping[str, int], step: int) -> int:
    """The count for an optimiser that has one for all its parameters."""
    common = max(counts.values(), default=step)
    if behind := [name for name, count in counts.items() if count != common]:
        warn(
            f"import_state: this optimiser has one count for all its parameters, which is now "
            f"{common}, though {behind[0]} has had {counts[behind[0]]} updates. Its next steps "
            "will differ in their bias correction"
        )
    return common


def _rule_name(optimizer: object, framework: str) -> str:
    """The rule that the optimiser's class computes, or else its nearest base class."""
    for base in type(optimizer).__mro__:
        is_native = base.__module__.startswith(f"{framework}.")
        if is_native and base.__name__ in ("Adam", "AdamW", "SGD"):
            return base.__name__.lower()
    raise TypeError(
        f"a snapshot serves talweg's optimiser and {framework}'s own Adam, AdamW and SGD, and this "
        f"is a {type(optimizer).__module__}.{type(optimizer).__name__}"
    )
