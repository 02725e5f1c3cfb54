"""`talweg list`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.padding import Padding

from talweg.recipe.presets import Preset
from talweg.rules import Rule
from talweg.schedules import Schedule

_FAMILIES: dict[str, Mapping[str, Callable[..., Any]]] = {
    "Rules": Rule._members,
    "Schedules": Schedule._members,
    "Presets": Preset._members,
}


def catalogue() -> None:
    """List the rules, schedules and presets, with their arguments."""
    console = Console(markup=False, highlight=False, emoji=False)
    for title, members in _FAMILIES.items():
        console.print(title, style="bold underline")
        for name, member in sorted(members.items()):
            console.print(Padding.indent(name, 2), style="bold")
            if summary := (inspect.getdoc(member) or "").partition("\n\n")[0].split():
                console.print(Padding.indent(" ".join(summary), 6), style="dim")
            console.print(Padding.indent(", ".join(_arguments(member)), 6))
        console.print()


def _arguments(member: Callable[..., Any]) -> Iterator[str]:
    """Each argument, with its default if it has one."""
    fields = dataclasses.fields(member) if dataclasses.is_dataclass(member) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    for key, parameter in inspect.signature(
        member.__init__ if fields else member
    ).parameters.items():
        if key != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            default = made.get(key, parameter.default)
            yield key if default is parameter.empty else f"{key}={default!r}"
