"""What a `state_dict` holds besides torch's usual parts, and the checks on one that is loaded.

`torch.distributed.checkpoint` keeps only "state" and "param_groups", so the run's own record is
JSON under "talweg" in each group.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from talweg.engine import validation
from talweg.engine.counters import Counters
from talweg.engine.narrow import has_8_bits, is_scales, scales_of
from talweg.engine.plan import Entry
from talweg.engine.state import AVERAGE, FORMAT_VERSION, OWN_ARRAYS
from talweg.recipe import Recipe, foreign
from talweg.rules.base import Rule
from talweg.schedules import Schedule
from talweg.torch import _modes
from talweg.torch._distributed import shards
from talweg.torch._groups import SCHEDULES, STEP, Group, GroupRules
from talweg.torch._step import narrow, tensors
from talweg.torch._step.executor import Executor
from talweg.torch._step.state import ParameterState
from talweg.torch._training import Training

_VERSION, _RECORD = "format_version", "talweg"
_CARRY_CODES = "carry_holds_codes"
_UNSAVED = (SCHEDULES, STEP)
_PLACES = ("params", "param_names", _RECORD, *_UNSAVED)


class Saved(NamedTuple):
    """A state dict, taken apart. `described` is None for another library's optimiser."""

    groups: list[Group]
    tables: list[ParameterState]
    counters: Counters
    run: dict[str, float]
    base_lr: float
    described: list[Any] | None


def complete(
    state_dict: dict[str, Any], training: Training, executor: Executor | None
) -> dict[str, Any]:
    """Add the record to torch's state dict, and the state that other ranks hold."""
    state = state_dict["state"] = {
        key: compact(x) for key, x in state_dict["state"].items() if _has(x)
    }
    described = {}
    if executor:
        for index, table in _gather(executor):
            state[training.positions[index]] |= table
        known, routing = training.parameters, training.parameters.routing()
        portable = _must_be_portable(executor)
        for at, entry in zip(training.positions, executor.plan.entries, strict=True):
            own = _pack(entry, state.get(at, {}), portable)
            own["routing"] = routing[known.places[known.params[at]]]
            described[at] = validation.describe(entry) | own
    for group, rule in zip(state_dict["param_groups"], training.rules.rules, strict=True):
        record = {
            _VERSION: FORMAT_VERSION,
            "tally": training.counter.settle()._asdict(),
            "run": training.counter.run,
            "base_lr": training.rules.base_lr,
            "lr_is_factor": isinstance(rule.lr, Schedule),
            "parameters": [described.get(position) for position in group["params"]],
        }
        group[_RECORD] = json.dumps(record)
        for key in _UNSAVED:
            group.pop(key, None)
    return state_dict | {_VERSION: FORMAT_VERSION}


def _must_be_portable(executor: Executor) -> bool:
    """Whether 8-bit state must be saved as float32 would be.

    A distributed checkpoint is read into the keys, shapes and types of the optimiser that loads
    it. Those of codes and scales would tie it to one world size and one `state_dtype`.
    """
    specs = (spec for entry in executor.plan.entries for spec in entry.state.values())
    return any(map(has_8_bits, specs)) and (
        any(map(shards.is_sharded, executor.params))
        or _modes.is_called_by("torch.distributed.checkpoint")
    )


def _pack(entry: Entry, table: ParameterState, portable: bool) -> dict[str, Any]:
    """Put a table into its saved form, and return what the record must say to read it back.

    8-bit codes that are not contiguous are decoded too, since a file may not keep strides. Portable
    state goes to the CPU array by array, to spare the device.
    """
    record: dict[str, Any] = {}
    for key in [key for key in entry.state if key in table and not is_scales(key)]:
        if key == "carry" and has_8_bits(table[key]):
            record[_CARRY_CODES] = True  # its values would depend on when the weights are loaded
            table[key] = table[key].float() if portable else table[key]
        elif (scales := scales_of(key, table)) and (portable or not table[key].is_contiguous()):
            table[key] = narrow.decoded(entry, table, key)
            table.pop(*scales)
        if portable and not table[key].is_meta:
            table[key] = table[key].cpu()
    return record | {"keys": [key for key in entry.state if key in table or not is_scales(key)]}


def compact(table: Any) -> Any:
    """A parameter's state as views that cover only their own memory.

    A copy or a pickle of it then does not take along the whole bucket that a slot lies in.
    """
    if not isinstance(table, dict):
        return table
    return {
        key: tensors.with_own_storage(x) if type(x) is Tensor else x for key, x in table.items()
    }


def take_apart(state_dict: Mapping[str, Any], groups: Sequence[Group], rules: GroupRules) -> Saved:
    """The saved state by position, and the settings that the groups should have with it."""
    validation.check_version(state_dict.get(_VERSION, FORMAT_VERSION), "the optimiser's state")
    if missing := {"state", "param_groups"} - state_dict.keys():
        raise ValueError(f"this is not an optimiser's state dict: it has no {missing.pop()!r}")
    saved = state_dict["param_groups"]
    sizes, ours = ([len(group["params"]) for group in each] for each in (saved, groups))
    if sizes != ours:
        raise ValueError(f"the saved groups have {sizes} parameters, and this optimiser's {ours}")
    tables = [dict(state_dict["state"].get(key, {})) for group in saved for key in group["params"]]
    if not all(_RECORD in group for group in saved):
        return _from_foreign(saved, tables, groups, rules)
    records = [json.loads(group[_RECORD]) for group in saved]
    validation.check_version(records[0][_VERSION], "the optimiser's state")
    merged = [
        _merge(group, old, rule, record["lr_is_factor"])
        for group, old, rule, record in zip(groups, saved, rules.rules, records, strict=True)
    ]
    described = [each for record in records for each in record["parameters"]]
    for table, record in zip(tables, described, strict=True):
        if record and record.get(_CARRY_CODES) and "carry" in table:
            table["carry"] = table["carry"].to(torch.int8)
    counters, run = Counters(**records[0]["tally"]), records[0].get("run", {})
    return Saved(merged, tables, counters, run, records[0]["base_lr"], described)


def check(
    saved: Saved, recipe: Recipe, entries: Mapping[int, Entry], sources: Sequence[Mapping[str, Any]]
) -> None:
    """Raise unless each parameter's saved state is what its entry declares.

    `sources` has the saved group of each position.
    """
    names = {entry.name for entry in entries.values()}
    for position, entry in entries.items():
        was = None if saved.described is None else saved.described[position]
        if saved.described is not None and was is None:
            continue  # it had no state yet
        source = sources[position] if was is None else None
        for difference in _differences(entry, saved.tables[position], was, source, names):
            raise validation.misfit(entry.name, difference)
    validation.check_run(recipe, saved.run)


def place_others(table: ParameterState, entry: Entry, param: Tensor) -> None:
    """Tensors that others keep in the state follow their parameter, as in torch's optimisers."""
    for key in table.keys() - {"step", *entry.state}:
        if isinstance(x := table[key], Tensor) and not is_scales(key):
            table[key] = x.to(param.device, param.dtype if x.is_floating_point() else x.dtype)


def _differences(
    entry: Entry, table: ParameterState, was: Any, source: Mapping[str, Any] | None, names: set[str]
) -> Iterator[str]:
    """Yield each reason why a saved table cannot be this entry's state.

    Keys that wrappers kept in the state are passed over. Format 1 had none.
    """
    if source is not None:
        if "step" in table:
            yield from foreign.differences(source, entry.rule)
            arrays = {key: x for key, x in table.items() if key in entry.state}
            yield from validation.differences(entry, arrays, optional=OWN_ARRAYS)
        return
    if was["name"] != entry.name and was["name"] in names:
        yield f"its place was saved for {was['name']}; the parameters come in another order"
    if "step" not in table:
        yield "it lacks 'step'"
    ours = {*entry.state, *was.get("keys", table)} - {"step"}
    for key in filter(is_scales, was.get("keys", ())):
        if key not in table:
            yield f"it lacks {key!r}, without which its 8-bit codes cannot be read"
    arrays = {key: x for key, x in table.items() if key in ours}
    unsaved = {"carry"} - set(was.get("keys", ()))  # it starts at zero when kahan is turned on
    yield from validation.differences(entry, arrays, was, optional=unsaved)


def _has(table: Any) -> bool:
    return not isinstance(table, dict) or bool(table)


def _gather(executor: Executor) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """The divided state, from its owners. It goes to the CPU as it comes, to spare the device."""
    if not executor.ownership or not executor.owners or executor.ownership.size == 1:
        return
    executor.ownership.collectives.meet("state_dict()")
    for index in executor.owners:
        # Every rank has its own part of a mask and of an average.
        keys = [key for key in executor.plan.entries[index].state if key not in ("mask", AVERAGE)]
        yield index, {key: executor.from_owner(index, key).to("cpu", copy=True) for key in keys}


def _merge(group: Group, saved: Mapping[str, Any], rule: Rule, lr_is_factor: bool) -> Group:
    """The group with the saved numbers and schedulers' notes. Its other settings stay."""
    merged = dict(group)
    for key, value in saved.items():
        ours = key in rule.setting_types() and not (
            key in group and _is_number_for(rule, key, value)
        )
        if key not in _PLACES and not ours:
            merged[key] = value
    if lr_is_factor != isinstance(rule.lr, Schedule):
        merged["lr"] = group["lr"]
    return merged


def _is_number_for(rule: Rule, key: str, value: Any) -> bool:
    """Whether a saved value is a number that may replace this setting.

    A whole number, such as a block size, shapes the state and may not be replaced.
    """
    takes_numbers = key == "lr" or isinstance(getattr(rule, key), float | tuple)
    return takes_numbers and isinstance(value, Real | tuple | list | Tensor)


def _from_foreign(
    saved: Sequence[Mapping[str, Any]],
    tables: Sequence[ParameterState],
    groups: Sequence[Group],
    rules: GroupRules,
) -> Saved:
    merged = []
    for group, theirs, rule in zip(groups, saved, rules.rules, strict=True):
        settings = foreign.settings(theirs, rule, scheduled=rules.recipe.schedule is not None)
        merged.append(_merge(group, settings, rule, lr_is_factor=False))
    renamed = [foreign.slots(table) for table in tables]
    step = max((int(table["step"]) for table in renamed if "step" in table), default=0)
    counters = Counters(step=step, lr=float(merged[0]["lr"]))
    return Saved(merged, renamed, counters, {}, rules.base_lr, None)
