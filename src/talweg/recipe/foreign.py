"""Reads the saved state of `torch.optim.Adam` and `AdamW`, so that a run can switch to talweg."""

from collections.abc import Iterator, Mapping
from typing import Any

from talweg.rules import Adam, Rule

TORCH_ADAM_SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
"""torch's name for each of Adam's slots."""

_SLOTS = {theirs: ours for ours, theirs in TORCH_ADAM_SLOTS.items()}
_EXECUTION = ("foreach", "fused", "capturable", "differentiable")


def settings(group: Mapping[str, Any], rule: Rule, scheduled: bool) -> dict[str, Any]:
    """The settings to keep from a group that torch's Adam saved.

    If the recipe is `scheduled`, it replaces torch's scheduler, so the rate is the initial one.
    """
    if "amsgrad" not in group:
        raise ValueError(
            "the state dict is not talweg's, nor that of torch.optim.Adam or AdamW; its groups "
            f"have the keys {', '.join(sorted(group))}"
        )
    check_group(group)
    if bool(group["amsgrad"]) != (ours := getattr(rule, "amsgrad", False)):
        raise ValueError(
            f"the saved state has amsgrad={group['amsgrad']}, and the rule amsgrad={ours}"
        )
    dropped = (*_EXECUTION, "amsgrad", "maximize", "decoupled_weight_decay")
    kept = {key: value for key, value in group.items() if key not in dropped}
    kept["weight_decay"] = float(kept["weight_decay"])
    if scheduled:
        kept["lr"] = kept.pop("initial_lr", kept["lr"])
    return kept


def slots(state: Mapping[str, Any]) -> dict[str, Any]:
    return {_SLOTS.get(key, key): value for key, value in state.items()}


def take_over(state: dict[str, Any], rule: Rule, name: str) -> None:
    """Move what was written under torch's names into Adam's slots, or raise if it has no place."""
    for key in [key for key in (*_SLOTS, "momentum_buffer") if key in state]:
        if not isinstance(rule, Adam):
            raise ValueError(
                f"the state of {name} has {key!r}, which {rule.title} would ignore; its "
                "own slots are beside it, under their names in talweg"
            )
        if key in _SLOTS:
            state[_SLOTS[key]] = state.pop(key)


def check_group(group: Mapping[str, Any], rule: Rule | None = None) -> None:
    """Raise if a group asks for one of torch's variants that is not this rule."""
    key = "decoupled_weight_decay"
    if key in group and isinstance(rule, Adam) and group[key] != rule.decoupled:
        raise ValueError(f"a parameter group has {key}={group[key]}; choose Adam or AdamW instead")
    if group.get("maximize"):
        raise ValueError("a parameter group has maximize=True, which talweg does not offer")
    if group.get("amsgrad") and rule and "amsgrad" not in rule.setting_types():
        raise ValueError(f"a parameter group has amsgrad=True, which {rule.title} does not offer")


def differences(group: Mapping[str, Any], rule: Rule) -> Iterator[str]:
    """Why `rule` would not go on as the saved optimiser would have."""
    if not isinstance(rule, Adam):
        yield f"its rule was torch.optim's Adam or AdamW and is now {rule.name}"
    elif bool(group["amsgrad"]) != rule.amsgrad:
        yield f"its amsgrad was {group['amsgrad']} and is now {rule.amsgrad}"
    elif (
        group["weight_decay"]
        and group.get("decoupled_weight_decay", rule.decoupled) != rule.decoupled
    ):
        yield f"its rule was {'adam' if rule.decoupled else 'adamw'} and is now {rule.name}"
