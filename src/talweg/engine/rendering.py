"""Lays out the result of `explain()` as a table of parameters and one of totals by rule."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING

from talweg.engine import folding
from talweg.engine.tables import Column, Table, as_html, as_text

if TYPE_CHECKING:
    from talweg.engine.report import Explanation, Row


def text(explanation: Explanation, fold: bool, width: int) -> str:
    parameters, totals = (as_text(table, width) for table in _tables(explanation, fold))
    whole = "\n\n".join([parameters, "\n".join(_notes(explanation)), totals])
    # A log in a legacy code page may lack the sign, and printing would then raise.
    printable = "×".encode(getattr(sys.stdout, "encoding", None) or "utf-8", "ignore")
    return whole if printable else whole.replace("×", "x")


def html(explanation: Explanation) -> str:
    parameters, totals = map(as_html, _tables(explanation, fold=True))
    return "\n".join([parameters, f"<p>{' '.join(_notes(explanation))}</p>", totals])


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def _tables(explanation: Explanation, fold: bool) -> tuple[Table, Table]:
    """The table of parameters, and that of the totals by rule.

    A precision or a path that is the same for all of a rule's parameters goes among the totals.
    """
    rows, fields = explanation.rows, ("precision", "path")
    rules = {row.rule for row in rows}
    varying = [x for x in fields if len({(row.rule, getattr(row, x)) for row in rows}) > len(rules)]
    lines = _folded(rows) if fold else [(row.name, [row]) for row in rows]
    return (
        _parameters(lines, _is_scheduled(rows), varying),
        _totals(explanation, [field for field in fields if field not in varying]),
    )


def _folded(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    """Gather the rows of repeated layers into one line each.

    Rates and sparsities may differ within a line, which then shows their range.
    """
    kinds = [
        (replace(row, name="", lr=0.0, base_lr=0.0, sparsity=None), row.sparsity is None)
        for row in rows
    ]
    return [
        (f"{name} ×{len(members)}" if members[1:] else name, [rows[i] for i in members])
        for name, members in folding.fold([row.name for row in rows], kinds)
    ]


def _parameters(
    lines: Sequence[tuple[str, list[Row]]], scheduled: bool, fields: Iterable[str]
) -> Table:
    def alike(title: str, cell: Callable[[Row], str]) -> Column:
        return Column(title, [cell(rows[0]) for _, rows in lines])

    def ranged(title: str, field: str, spec: str) -> Column:
        return Column(title, [_range((getattr(x, field) for x in rows), spec) for _, rows in lines])

    return [
        Column("parameter", [name for name, _ in lines]),
        alike("shape", lambda row: format_shape(row.shape)),
        alike("role", lambda row: row.role),
        alike("why", lambda row: row.reason),
        alike("layout", lambda row: row.layout),
        alike("rule", lambda row: row.rule)._replace(opens=True),
        ranged("lr", "lr", ".3g"),
        *([ranged("base lr", "base_lr", ".3g")] if scheduled else []),
        alike("decay", lambda row: f"{row.weight_decay:.3g}"),
        alike("betas", lambda row: ", ".join(f"{beta:g}" for beta in row.betas)),
        Column("state", [_state(rows) for _, rows in lines], numeric=True),
        ranged("sparsity", "sparsity", ".1%"),
        alike("blocks", lambda row: row.blocks),
        *(alike(field, attrgetter(field)) for field in fields),
    ]


def _totals(explanation: Explanation, fields: Iterable[str]) -> Table:
    by_rule: dict[str, list[Row]] = {}
    for row in explanation:
        by_rule.setdefault(row.rule, []).append(row)
    parts = [replace(explanation, rows=tuple(rows)) for rows in by_rule.values()] + [explanation]
    names, state = [*by_rule, "total"], [_state(part) for part in parts]
    if explanation.workspace_bytes:
        names.append("workspace")
        state.append(format_bytes(explanation.workspace_bytes))
    table = [
        Column("rule", names),
        Column("tensors", [f"{len(part.rows):,}" for part in parts], numeric=True),
        Column("weights", [f"{_weights(part):,}" for part in parts], numeric=True),
        Column("state", state, numeric=True),
        Column("sparsity", [_range([part.sparsity], ".1%") for part in parts]),
        *(Column(x, [getattr(rows[0], x) for rows in by_rule.values()]) for x in fields),
    ]
    return [x._replace(cells=[*x.cells, *[""] * (len(names) - len(x.cells))]) for x in table]


def _notes(explanation: Explanation) -> list[str]:
    notes = [f"lr, decay and betas are those that step {explanation.step:,} applies."]
    if _is_scheduled(explanation.rows):
        factors = _range((row.lr / row.base_lr for row in explanation if row.base_lr), ".3g")
        notes.append(f"lr = base lr × the schedule, which is now at {factors}.")
    if (auto := explanation.auto_rate) and (rms := explanation.weight_scale):
        notes.append(
            f"auto (version {auto.version}) chose the rate {auto.at(rms):.3g} = {auto.formula}, "
            f"from the initial weights' rms of {rms:.3g}."
        )
    elif auto:
        notes.append(
            f"auto (version {auto.version}) will multiply lr by {auto.formula}. "
            "The first step measures the weights' rms."
        )
    return notes


def _is_scheduled(rows: Iterable[Row]) -> bool:
    return any(row.base_lr and row.lr != row.base_lr for row in rows)


def _range(values: Iterable[float | None], spec: str) -> str:
    """Write the values' range as "least..greatest", or as one number if both read alike."""
    numbers = sorted(value for value in values if value is not None)
    return "..".join(dict.fromkeys(format(x, spec) for x in numbers[:1] + numbers[-1:]))


def _state(rows: Iterable[Row]) -> str:
    return format_bytes(sum(row.state_bytes for row in rows))


def _weights(rows: Iterable[Row]) -> int:
    return sum(math.prod(row.shape) for row in rows)
