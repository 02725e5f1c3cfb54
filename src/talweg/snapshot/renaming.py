"""What the user's `names=` makes of a snapshot's names."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from talweg._config import WrongType, suggest
from talweg.engine.names import dotted

Names: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None


def changes(names: Names, known: Sequence[str]) -> dict[str, str]:
    """The new name of each of the `known` names that has one."""
    if names is None:
        return {}
    if isinstance(names, Mapping):
        _check(names, known)
        found = {name: _by_table(names, name) for name in known}
    elif callable(names):
        found = {name: names(name) for name in known}
    else:
        raise WrongType(f"names must be a mapping or a function, got {names!r:.80}")
    for name, new in found.items():
        if not isinstance(new, str | None):
            raise WrongType(f"names must give a string or None, and gave {new!r} for {name}")
    return {name: new for name, new in found.items() if new is not None}


def _by_table(table: Mapping[str, str], name: str) -> str | None:
    """A key is a parameter's name, or the path of a module that holds some. The longest wins."""
    if name in table:
        return table[name]
    key = max((key for key in table if _leads_to(key, name)), key=len, default=None)
    return None if key is None else (table[key] + name[len(key) :]).lstrip("./")


def _check(table: Mapping[str, str], known: Sequence[str]) -> None:
    exact = set(known)
    for key, new in table.items():
        if not isinstance(key, str) or not isinstance(new, str):
            raise WrongType(f"names must map strings to strings, got {key!r}: {new!r}")
        if key not in exact and not any(_leads_to(key, name) for name in known):
            raise ValueError(
                "names maps the snapshot's names to the optimiser's, and the snapshot has no "
                f"{key!r}; {suggest(key, known[:50])}"
            )


def _leads_to(key: str, name: str) -> bool:
    return f"{dotted(name)}.".startswith(f"{dotted(key)}.")
