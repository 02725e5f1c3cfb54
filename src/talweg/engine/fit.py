"""Refuses state that was made for another rule, other parameters or a newer format."""

from collections.abc import Iterator, Mapping
from typing import Any

from talweg.engine.functional import blank_state
from talweg.engine.plan import FORMAT_VERSION, Plan
from talweg.engine.tally import Tally

_FORMAT = "format version "
_SHOWN = 4


def check_version(version: int, what: str) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, and this talweg reads version "
            f"{FORMAT_VERSION}: upgrade talweg"
        )


def check_state(plan: Plan, found: Mapping[str, Any]) -> None:
    """Raise ValueError unless `found` is state for this plan.

    It has the keys of `RunState.named`, and values with a `shape` and a `dtype`.
    """
    for version in (key.removeprefix(_FORMAT) for key in found if key.startswith(_FORMAT)):
        check_version(int(version), "the optimiser's state")
    if differences := list(_differences(plan, found)):
        raise ValueError(
            "the optimiser's state does not fit these parameters and this recipe (each array is "
            "named by parameter, rule, block and slot): " + "; ".join(differences)
        )


def _differences(plan: Plan, found: Mapping[str, Any]) -> Iterator[str]:
    expected = blank_state(plan, "float32").named()
    if missing := [key for key in expected if key not in found]:
        yield f"it lacks {_some(list(map(repr, missing)))}"
    if extra := [key for key in found if key not in expected]:
        yield f"it has {_some(list(map(repr, extra)))}, for which there is no use"
    unlike = []
    for key, blank in expected.items():
        if key not in found:
            continue
        shape, dtype = tuple(found[key].shape), str(found[key].dtype)
        if shape != blank.shape:
            unlike.append(f"{key!r}{_sharers(plan, key)} has shape {shape}, not {blank.shape}")
        elif dtype != blank.dtype and key not in Tally._fields:
            unlike.append(f"{key!r} is {dtype}, not {blank.dtype}")
    if unlike:
        yield _some(unlike)


def _sharers(plan: Plan, key: str) -> str:
    """A bucket is named after its first parameter, and the one that changed may be another."""
    for bucket in plan.buckets:
        if len(bucket.members) > 1 and key.rpartition(" ")[0] == bucket.name:
            names = [plan.entries[member.entry].name for member in bucket.members]
            return f" (the blocks of {', '.join(names)})"
    return ""


def _some(items: list[str]) -> str:
    rest = len(items) - _SHOWN
    return ", ".join(items[:_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
