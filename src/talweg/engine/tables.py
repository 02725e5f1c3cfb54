"""Tables of text, laid out for a terminal or as HTML."""

import html
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

_GAP = "  "
_LEAST_ROOM = 40  # beside the first column, however narrow the terminal and long the names


class Column(NamedTuple):
    """One column. A table that is too wide breaks first before one that `opens` a new subject."""

    title: str
    cells: Sequence[str]
    numeric: bool = False
    opens: bool = False


Table: TypeAlias = Sequence[Column]
"""The first column names the lines. Any other that has only empty cells is left out."""


def as_text(table: Table, width: int = sys.maxsize) -> str:
    """Lay out a table. Columns beyond `width` go on below, beside the first one again."""
    first, *others = _shown(table)
    names = _padded(first)
    panels = _panels(others, max(width - len(names[0]), _LEAST_ROOM))
    return "\n\n".join(
        "\n".join(_GAP.join(line).rstrip() for line in zip(names, *panel, strict=True))
        for panel in panels
    )


def as_html(table: Table) -> str:
    def cells(column: Column) -> Iterator[str]:
        style = f'style="text-align: {"right" if column.numeric else "left"}; white-space: nowrap"'
        yield f"<th {style}>{html.escape(column.title)}</th>"
        yield from (f"<td {style}>{html.escape(cell)}</td>" for cell in column.cells)

    head, *body = (f"<tr>{''.join(x)}</tr>" for x in zip(*map(cells, _shown(table)), strict=True))
    return "\n".join(["<table>", f"<thead>{head}</thead>", "<tbody>", *body, "</tbody></table>"])


def _shown(table: Table) -> list[Column]:
    return [table[0], *(column for column in table[1:] if any(column.cells))]


def _padded(column: Column) -> list[str]:
    cells, pad = [column.title, *column.cells], str.rjust if column.numeric else str.ljust
    width = max(map(len, cells))
    return [pad(cell, width) for cell in cells]


def _panels(columns: Sequence[Column], room: int) -> Iterator[list[list[str]]]:
    def fit(padded: Sequence[list[str]]) -> bool:
        return sum(len(_GAP + cells[0]) for cells in padded) <= room

    padded = list(map(_padded, columns))
    panel: list[list[str]] = []
    for column, cells in zip(columns, padded, strict=True):
        if panel and not fit(padded if column.opens else [*panel, cells]):
            yield panel
            panel = []
        panel.append(cells)
    yield panel
