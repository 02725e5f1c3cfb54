"""The errors of an import, each of which lists all that is wrong."""

import re
from collections.abc import Mapping, Sequence

_MOST_LISTED = 40
_NOTHING_CHANGED = "so nothing was changed."


def is_unnamed(name: str) -> bool:
    """Whether it only says where a torch optimiser has the parameter."""
    return re.fullmatch(r"param\d+", name) is not None


def of_ambiguous_names(clauses: Sequence[str]) -> ValueError:
    head = f"Some names are ambiguous, {_NOTHING_CHANGED}"
    return _error(head, *_itemised(clauses), "names= maps the snapshot's names to the optimiser's.")


def of_unmatched_names(unmatched: Sequence[str], unused: Sequence[str]) -> ValueError:
    lines = [f"The names in the snapshot and in the optimiser do not match, {_NOTHING_CHANGED}"]
    for title, items in {"optimiser": unmatched, "snapshot": unused}.items():
        lines += [f"Only in the {title}:", *_itemised(items)] if items else []
    if any(map(is_unnamed, (*unmatched, *unused))):
        lines.append("A torch optimiser knows its parameters' names only if it is given the model.")
    elif unmatched and unused:
        lines.append(
            "names= maps the snapshot's names to the optimiser's, and {'model': ''} drops a "
            "prefix. A stack of layers that talweg has not recognised needs layouts=, such as "
            "'bio'."
        )
    else:
        lines.append("strict=False allows parameters that only one side trains.")
    return _error(*lines)


def of_misfits(misfits: Mapping[str, str], losses: Sequence[str]) -> ValueError:
    return _error(
        f"The snapshot does not fit the optimiser, {_NOTHING_CHANGED}",
        *_itemised([*(f"{name}: {reason}" for name, reason in misfits.items()), *losses]),
        "With strict=False, whatever does not fit starts afresh or is left out.",
    )


def _itemised(items: Sequence[str]) -> list[str]:
    rest = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return [f"  {item}" for item in (*items[:_MOST_LISTED], *rest)]


def _error(*lines: str) -> ValueError:
    return ValueError("\n".join(lines))
