"""What a `state_dict` holds besides torch's usual parts, and the checks on one that is loaded.

`torch.distributed.checkpoint` keeps only "state" and "param_groups", so the run's own record is
JSON under "talweg" in each group.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from talweg.engine.counters import Counters
from talweg.engine.plan import Entry
from talweg.engine.state import FORMAT_VERSION
from talweg.engine.validation import check_version
from talweg.recipe import foreign
from talweg.rules.base import Rule
from talweg.schedules import Schedule
from talweg.torch._groups import Groups
from talweg.torch._step.executor import Run
from talweg.torch._step.state import Found, declared

_VERSION, _RECORD = "format_version", "talweg"
_PLACES = ("params", "param_names", _RECORD)


class Saved(NamedTuple):
    """A state dict, taken apart. `described` is None for another library's optimiser."""

    tables: list[dict[str, Any]]
    states: Sequence[Found]
    tally: Counters
    base_lr: float
    described: list[Any] | None


def complete(
    state_dict: dict[str, Any], run: Run, positions: Sequence[int], tally: Counters, groups: Groups
) -> dict[str, Any]:
    """Add the record to torch's state dict, and the state that other ranks hold."""
    state = state_dict["state"] = {key: dict(x) for key, x in state_dict["state"].items() if x}
    for index, table in _gather(run):
        state[positions[index]] |= table
    described = {
        at: _describe(entry) for at, entry in zip(positions, run.plan.entries, strict=True)
    }
    for table, rule in zip(state_dict["param_groups"], groups.rules, strict=True):
        record = {
            _VERSION: FORMAT_VERSION,
            "tally": tally._asdict(),
            "base_lr": groups.base_lr,
            "lr_is_factor": isinstance(rule.lr, Schedule),
            "parameters": [described.get(position) for position in table["params"]],
        }
        table[_RECORD] = json.dumps(record)
    return state_dict | {_VERSION: FORMAT_VERSION}


def take_apart(
    state_dict: Mapping[str, Any], tables: Sequence[Mapping[str, Any]], groups: Groups
) -> Saved:
    """The saved state by position, and the tables that the groups should have with it."""
    check_version(state_dict.get(_VERSION, FORMAT_VERSION), "the optimiser's state")
    if missing := {"state", "param_groups"} - state_dict.keys():
        raise ValueError(f"this is not an optimiser's state dict: it has no {missing.pop()!r}")
    saved = state_dict["param_groups"]
    sizes, ours = ([len(table["params"]) for table in each] for each in (saved, tables))
    if sizes != ours:
        raise ValueError(f"the saved groups have {sizes} parameters, and this optimiser's {ours}")
    states = [state_dict["state"].get(key, {}) for table in saved for key in table["params"]]
    if not all(_RECORD in table for table in saved):
        return _from_foreign(saved, states, tables, groups)
    records = [json.loads(table[_RECORD]) for table in saved]
    check_version(records[0][_VERSION], "the optimiser's state")
    merged = [
        _merge(table, old, rule, record["lr_is_factor"])
        for table, old, rule, record in zip(tables, saved, groups.rules, records, strict=True)
    ]
    described = [each for record in records for each in record["parameters"]]
    return Saved(merged, states, Counters(**records[0]["tally"]), records[0]["base_lr"], described)


def check(saved: Saved, entries: Mapping[int, Entry], sources: Sequence[Mapping[str, Any]]) -> None:
    """Raise unless each parameter's saved state is what its entry declares.

    `sources` has the saved group of each position.
    """
    names = {entry.name for entry in entries.values()}
    for position, entry in entries.items():
        state = saved.states[position]
        if saved.described is None:
            problems = list(foreign.differences(sources[position], entry.rule)) if state else []
            problems += _unlike(entry, state, optional=("mask", "carry")) if state else []
        elif (was := saved.described[position]) is not None:
            problems = [*_changed(was, _describe(entry), names), *_unlike(entry, state)]
        else:
            problems = []  # frozen until now
        if problems:
            raise ValueError(f"the saved state does not fit {entry.name}: {problems[0]}")


def _gather(run: Run) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """The divided state, from its owners. It goes to the CPU as it comes, to spare the device."""
    if not run.division or not run.owners or run.division.team.size == 1:
        return
    team = run.division.team
    team.meet("state_dict()")
    for index, owner in run.owners.items():
        entry, own, table = run.plan.entries[index], run.ledger.tables[index], {}
        dtype, device = getattr(torch, entry.dtype), run.params[index].device
        for key, shape in declared(entry):
            if key not in ("step", "mask"):
                x = (
                    own[key].contiguous()
                    if key in own
                    else torch.empty(shape, dtype=dtype, device=device)
                )
                table[key] = team.broadcast(x, owner).to("cpu", copy=key in own)
        yield index, table


def _describe(entry: Entry) -> dict[str, Any]:
    view = entry.view
    return {
        "name": entry.name,
        "shape": list(entry.parameter.shape),
        "rule": entry.rule.name,
        "order of axes": view and list(view.order),
        "blocks": view and list(map(list, view.stacks)),
        "block_size": view and view.block_size,
    }


def _changed(was: Mapping[str, Any], now: Mapping[str, Any], names: set[str]) -> Iterator[str]:
    if was["name"] != now["name"] and was["name"] in names:
        yield f"its place was saved for {was['name']}; the parameters come in another order"
    for key in ("shape", "rule", "order of axes", "blocks"):
        if was[key] != now[key]:
            cause = (
                "block_size" if key == "blocks" and was["block_size"] != now["block_size"] else key
            )
            yield f"its {cause} was {_shown(was[cause])} and is now {_shown(now[cause])}"


def _shown(value: Any) -> Any:
    return tuple(map(_shown, value)) if isinstance(value, list) else value


def _unlike(entry: Entry, state: Found, optional: Sequence[str] = ()) -> list[str]:
    shapes = dict(declared(entry))
    problems = [f"it lacks {key!r}" for key in shapes if key not in (*state, *optional)]
    problems += [f"it has {key!r}, for which there is no use" for key in state if key not in shapes]
    for key in shapes.keys() & state.keys() - {"step"}:
        if (shape := tuple(getattr(state[key], "shape", ()))) != shapes[key]:
            problems.append(f"{key!r} has shape {shape}, not {shapes[key]}")
    return problems


def _merge(
    table: Mapping[str, Any], saved: Mapping[str, Any], rule: Rule, lr_is_factor: bool
) -> dict[str, Any]:
    """The saved numbers come back, and so do schedulers' notes; the rule's form is ours."""
    merged = dict(table)
    for key, value in saved.items():
        ours = key in vars(rule) and not _are_numbers(table.get(key), value)
        if key not in _PLACES and not ours:
            merged[key] = value
    if lr_is_factor != isinstance(rule.lr, Schedule):
        merged["lr"] = table["lr"]
    return merged


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, float | tuple | list | Tensor) for value in values)


def _from_foreign(
    saved: Sequence[Mapping[str, Any]],
    states: Sequence[Found],
    tables: Sequence[Mapping[str, Any]],
    groups: Groups,
) -> Saved:
    merged = []
    for table, theirs, rule in zip(tables, saved, groups.rules, strict=True):
        settings = foreign.settings(theirs, scheduled=groups.recipe.schedule is not None)
        merged.append(_merge(table, settings, rule, lr_is_factor=False))
    states = [foreign.slots(state) for state in states]
    step = max((int(state["step"]) for state in states if "step" in state), default=0)
    return Saved(
        merged, states, Counters(step=step, lr=float(merged[0]["lr"])), groups.base_lr, None
    )
