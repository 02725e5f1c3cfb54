"""Refuses state that was made for another rule, other parameters or a newer format."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from talweg.engine import narrow
from talweg.engine.plan import Entry
from talweg.engine.state import AVERAGE, FORMAT_VERSION, ArraySpec, run_state
from talweg.layout import View
from talweg.ops.strips import scales_shape
from talweg.recipe import Recipe

_NEEDED_BY = {"carry": ", which kahan=True needs", AVERAGE: ", which the recipe's average needs"}


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, and this talweg reads up to version "
            f"{FORMAT_VERSION}: upgrade talweg"
        )


def describe(entry: Entry) -> dict[str, Any]:
    """How a parameter is trained, as plain data to save beside its state."""
    head = {"name": entry.name, "shape": list(entry.parameter.shape), "rule": entry.rule.name}
    return head | describe_view(entry.view)


def describe_view(view: View | None) -> dict[str, Any]:
    return {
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
    specs: Mapping[str, ArraySpec] | None = None,
) -> Iterator[str]:
    """Yield each reason why these saved arrays cannot be this entry's state.

    `described` is what `describe` gave when they were saved. Each reason is a clause to follow the
    parameter's name, and the most telling comes first. The arrays need only a `shape`, and the
    `optional` keys may be absent. `specs` stands in for `entry.state` where a driver keeps the
    arrays in other shapes. State of another `state_dtype` is no difference.
    """
    was, now, specs = described or {}, describe(entry), entry.state if specs is None else specs
    for key in ("shape", "rule", "order of axes", "blocks"):
        if key in was and was[key] != now[key]:
            resized = key == "blocks" and was["block_size"] != now["block_size"]
            cause = "block_size" if resized else key
            yield f"its {cause} was {_shown(was[cause])} and is now {_shown(now[cause])}"
    lacking = (key for key in specs if key not in (*arrays, *optional))
    yield from (
        f"it lacks {key!r}{_NEEDED_BY.get(key, '')}" for key in lacking if not narrow.is_scales(key)
    )
    for key in (key for key in arrays if not narrow.is_scales(key)):
        if key not in specs:
            yield f"it has {key!r}, for which there is no use"
        elif (shape := tuple(getattr(arrays[key], "shape", ()))) != specs[key].shape:
            yield f"{key!r} has shape {shape}, not {specs[key].shape}"
        else:
            yield from scale_differences(arrays, key)


def scale_differences(arrays: Mapping[str, Any], key: str) -> Iterator[str]:
    """Why the array at `key` cannot be decoded, if it is one of 8-bit codes."""
    if key == "carry" or not narrow.has_8_bits(arrays[key]):
        return
    found = [tuple(arrays[name].shape) for name in narrow.scales_of(key, arrays)]
    if len(found) != 1:
        yield f"{key!r} is in 8 bits, and lacks its scales"
    elif found[0] not in [scales_shape(arrays[key].shape, by_row) for by_row in (False, True)]:
        yield f"the scales of {key!r} have shape {found[0]}, which does not fit it"


def check_entry(
    entry: Entry,
    arrays: Mapping[str, Any],
    described: Mapping[str, Any] | None = None,
    *,
    optional: Collection[str] = (),
    specs: Mapping[str, ArraySpec] | None = None,
) -> None:
    """Raise ValueError for the first of the `differences`."""
    for difference in differences(entry, arrays, described, optional=optional, specs=specs):
        raise misfit(entry.name, difference)


def check_rows_stand_alone(entry: Entry, whole_rows: bool = True) -> None:
    """Raise ValueError if a lazy update of some rows would change the 8-bit state of others."""
    if any(map(narrow.is_scales, entry.state)) and not (entry.storage.by_row and whole_rows):
        raise ValueError(
            f"lazy=True cannot serve {entry.name}, whose 8-bit state shares its scales among the "
            'rows. Name it an "embedding" in roles, or give it another state_dtype in overrides'
        )


def check_run(recipe: Recipe, keys: Iterable[str]) -> None:
    """Raise ValueError unless these are the keys of the run's slots."""
    for key in sorted(run_state(recipe).keys() ^ set(keys)):
        has = key in run_state(recipe)
        raise misfit("the run", f"it lacks {key!r}" if has else f"there is no use for its {key!r}")


def misfit(name: str, difference: str) -> ValueError:
    return ValueError(f"the optimiser's state does not fit {name}: {difference}")


def _shown(value: Any) -> Any:
    return tuple(map(_shown, value)) if isinstance(value, list) else value
