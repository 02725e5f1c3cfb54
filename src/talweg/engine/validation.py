"""Refuses state that was made for another rule, other parameters or a newer format."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from talweg.engine.counters import Counters
from talweg.engine.functional import blank_state
from talweg.engine.plan import Entry, Plan
from talweg.engine.state import FORMAT_VERSION

_FORMAT = "format version "
_SHOWN = 4


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, and this talweg reads up to version "
            f"{FORMAT_VERSION}: upgrade talweg"
        )


def describe(entry: Entry) -> dict[str, Any]:
    """How a parameter is trained, as plain data to save beside its state."""
    view = entry.view
    return {
        "name": entry.name,
        "shape": list(entry.parameter.shape),
        "rule": entry.rule.name,
        "order of axes": view and list(view.order),
        "blocks": view and list(map(list, view.stacks)),
        "block_size": view and view.block_size,
    }


def differences(
    entry: Entry,
    arrays: Mapping[str, Any],
    described: Mapping[str, Any] | None = None,
    *,
    optional: Collection[str] = (),
) -> Iterator[str]:
    """Why these arrays, saved for a parameter that was so `described`, are not this entry's state.

    The clauses follow the parameter's name, and the most telling comes first. The arrays need only
    a `shape`, and the `optional` keys may be absent.
    """
    was, now = described or {}, describe(entry)
    for key in ("shape", "rule", "order of axes", "blocks"):
        if key in was and was[key] != now[key]:
            resized = key == "blocks" and was["block_size"] != now["block_size"]
            cause = "block_size" if resized else key
            yield f"its {cause} was {_shown(was[cause])} and is now {_shown(now[cause])}"
    yield from (f"it lacks {key!r}" for key in entry.state if key not in (*arrays, *optional))
    for key, array in arrays.items():
        if key not in entry.state:
            yield f"it has {key!r}, for which there is no use"
        elif (shape := tuple(getattr(array, "shape", ()))) != entry.state[key].shape:
            yield f"{key!r} has shape {shape}, not {entry.state[key].shape}"


def check_entry(
    entry: Entry,
    arrays: Mapping[str, Any],
    described: Mapping[str, Any] | None = None,
    *,
    optional: Collection[str] = (),
) -> None:
    """Raise ValueError for the first of the `differences`."""
    for difference in differences(entry, arrays, described, optional=optional):
        raise misfit(entry.name, difference)


def misfit(name: str, difference: str) -> ValueError:
    return ValueError(f"the optimiser's state does not fit {name}: {difference}")


def _shown(value: Any) -> Any:
    return tuple(map(_shown, value)) if isinstance(value, list) else value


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
        elif dtype != blank.dtype and key not in Counters._fields:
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
