"""A run goes on with the roles and layouts that it was saved with, whatever a new run would get."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from talweg._warnings import warn
from talweg.engine import format1_roles, validation
from talweg.engine.parameters import Parameter, listed
from talweg.engine.plan import Entry
from talweg.torch._groups import GroupRules
from talweg.torch._parameter_table import ParameterTable, Routing
from talweg.torch._step.state import ParameterState

Record = Mapping[str, Any]
"""What a state dict says of one parameter."""


def as_saved(
    table: ParameterTable,
    rules: GroupRules,
    records: Sequence[Record | None],
    states: Sequence[ParameterState],
) -> ParameterTable:
    """The table with the routing that the `records` were made with. They are by position."""
    table = table.keeping({})
    saved = {at: record for at, record in enumerate(records) if record is not None}
    kept = {at: record["routing"] for at, record in saved.items() if "routing" in record}
    if len(kept) < len(saved):
        kept = _of_format_1(table, rules, saved, states)
    return table.keeping({table.places[table.params[at]]: x for at, x in kept.items()})


def warn_of_differences(table: ParameterTable, rules: GroupRules) -> None:
    """Warn if a new run would train a parameter otherwise than the saved routing does."""
    fresh = table.keeping({})
    positions = (at for at, x in enumerate(table.params) if table.places[x] in table.kept)
    pairs = [(table.entry(at, rules), fresh.entry(at, rules)) for at in positions]
    if pairs := [pair for pair in pairs if _effect(pair[0]) != _effect(pair[1])]:
        then, now = (_shown(entry) for entry in pairs[0])
        warn(
            f"{listed([entry.name for entry, _ in pairs])} will go on with the routing that the "
            f"state was saved with. {pairs[0][0].name} is {then}, where a new run would have {now}"
        )


def _of_format_1(
    table: ParameterTable,
    rules: GroupRules,
    saved: Mapping[int, Record],
    states: Sequence[ParameterState],
) -> dict[int, Routing]:
    """Work out the routing of a run in format 1, which saved only each rule and its blocks."""
    names = {table.places[table.params[at]]: record["name"] for at, record in saved.items()}
    then = [
        replace(p, names=(names.get(place, p.name), *p.names[1:]))
        for place, p in enumerate(table.described)
    ]
    by_name = [format1_roles.by_name(parameter, channels_last=False) for parameter in then]
    typed = [p if _had_a_type(p) else old for p, old in zip(then, by_name, strict=True)]
    with_head, found = format1_roles.with_head(typed), {}
    for at, record in saved.items():
        place = table.places[table.params[at]]
        now, hides_axes = (
            table.entry(at, rules).parameter,
            "mask" in states[at] and not record["blocks"],
        )
        for routing in _candidates(now, hides_axes, with_head[place], by_name[place]):
            entry = table.entry(at, rules, routing)
            arrays = {key: x for key, x in states[at].items() if key != "step"}
            if next(validation.differences(entry, arrays, record), None) is None:
                found[at] = routing
                break
    return found


def _had_a_type(parameter: Parameter) -> bool:
    """Whether format 1 knew this parameter by its layer, as it did embeddings and norms."""
    return parameter.role in ("embedding", "vector") and parameter.path[-1] == "weight"


def _candidates(now: Parameter, hides_axes: bool, *then: Parameter) -> Iterator[Routing]:
    """The routings that a parameter may have had in format 1, the likeliest first.

    That is today's, unless pruning went by axes that the record does not show.
    """
    transposed = "io" + "k" * (len(now.shape) - 2)
    layouts = [now.layout.axes, *(p.layout.axes for p in then), transposed]
    if hides_axes:
        # Transposed layers were known by their types then too. A depthwise one is now "ookk".
        by_type = now.reason.startswith("it is in ") and now.path[-1] == "weight"
        was_transposed = by_type and now.layout.axes.startswith(("io", "oo"))
        layouts.insert(0, transposed if was_transposed else then[-1].layout.axes)
    roles = dict.fromkeys([now.role, *(p.role for p in then)])
    fitting = dict.fromkeys(x for x in layouts if len(x) == len(now.shape))
    return itertools.product(roles, fitting, [()])


def _effect(entry: Entry) -> object:
    return entry.route, entry.view, entry.pruned and entry.parameter.layout.dims


def _shown(entry: Entry) -> str:
    role, axes = entry.parameter.role, entry.parameter.layout.axes
    return f"{role!r} with layout {axes!r} under {entry.rule.title}"
