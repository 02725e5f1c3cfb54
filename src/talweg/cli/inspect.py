"""`talweg inspect`."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from talweg._config import suggest
from talweg.engine.rendering import format_bytes
from talweg.engine.tables import Column, as_text
from talweg.recipe import Recipe, load
from talweg.rules import Rule
from talweg.rules.naming import named_rule

if TYPE_CHECKING:
    from talweg.race.inspection import Inspection


class Dtype(StrEnum):
    float64 = "float64"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def inspect(
    recipe: Annotated[str, Argument(help="A recipe file, or a rule's name for its defaults.")],
    model: Annotated[
        str,
        Argument(
            help="`FILE.py:FUNCTION`, or a transformers model: its name on the hub, its folder, "
            "its config.json, or its class, such as `MixtralForCausalLM`."
        ),
    ],
    dtype: Annotated[
        Dtype | None,
        Option(help="The type of the weights and gradients.", show_default="the model's own"),
    ] = None,
    architecture: Annotated[
        str | None, Option(help="The transformers class to build, in place of the config's.")
    ] = None,
    role: Annotated[
        list[str] | None, Option(metavar="PATTERN=ROLE", help="As in `roles=`. Repeat it for more.")
    ] = None,
    layout: Annotated[
        list[str] | None, Option(metavar="PATTERN=AXES", help="Likewise for `layouts=`.")
    ] = None,
    unfold: Annotated[bool, Option("--unfold", help="Give each parameter a line.")] = False,
) -> None:
    """Show how a recipe would train a model, and the memory it needs, without making a weight."""
    chosen, roles, layouts = _recipe(recipe), _pairs(role, "--role"), _pairs(layout, "--layout")

    from talweg.race.inspection import inspect_model
    from talweg.race.models import load_model

    found = inspect_model(
        load_model(model, architecture), chosen, dtype and dtype.value, layouts=layouts, roles=roles
    )
    print(found.summary, found.explanation.table(fold=not unfold), _memory(found), sep="\n\n")


def _recipe(text: str) -> Recipe:
    if rule := named_rule(text, {}):
        return Recipe(rule)
    if Path(text).suffix or Path(text).exists():
        return load(Path(text).expanduser())
    raise ValueError(f"{text!r} is not a rule or a recipe file; {suggest(text, Rule._members)}")


def _pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        pattern, _, value = item.rpartition("=")
        if not pattern or not value:
            raise ValueError(f"{option} takes a pattern, then '=', then a value; got {item!r}")
        if pairs.setdefault(pattern, value) != value:
            raise ValueError(f"{option} has two values for {pattern!r}")
    return pairs


def _memory(found: "Inspection") -> str:
    sizes = {**found.memory, "total": sum(found.memory.values())}
    cells = list(map(format_bytes, sizes.values()))
    table = [Column("memory", list(sizes)), Column("", cells, numeric=True)]
    return f"{as_text(table)}\n\n{found.caveat}"
