"""How a parameter is trained, as far as its state shows."""

import re
from dataclasses import replace
from typing import NamedTuple, Self

from talweg.engine.plan import Entry
from talweg.engine.routing import all_rules
from talweg.layout import View
from talweg.recipe import Recipe
from talweg.rules.base import Rule

_CUT = re.compile(
    r"(\S+)(?: #(\d+))? of \((.*)\) by axes \((.*)\) as \((.*?)\)"
    r"(?: split \((.*)\))?(?: in (\d+)s)?"
)
_PRUNED_AS = ", pruned as "


class Treatment(NamedTuple):
    """A parameter's rule and view. As a key of the state, it says how the arrays are to be read.

    Attributes:
        twin: Tells apart the matrix rules of one recipe that have the same name.
        pruned_as: Its layout, if it is pruned in blocks or patterns, which follow the axes.
    """

    rule: str
    view: View | None = None
    twin: int = 0
    pruned_as: str = ""

    @classmethod
    def of(cls, recipe: Recipe, entry: Entry) -> Self:
        namesakes = [
            route
            for route, rule in all_rules(recipe).items()
            if entry.batched and rule.name == entry.rule.name and not route.tables
        ]
        twin = namesakes.index(entry.route.plain) if entry.route.plain in namesakes else 0
        axes = entry.parameter.layout.axes if entry.pruned and prunes_by_axes(recipe) else ""
        return cls(entry.rule.name, entry.view, twin, re.sub("[^boi]", "k", axes))

    @property
    def is_matrix_rule(self) -> bool:
        """Whether the rule of this name is for matrices. "outer(inner)" goes by the inner one."""
        innermost = self.rule.rstrip(")").rpartition("(")[2]
        return Rule._members.get(innermost, Rule).companion is not Rule.companion

    def __str__(self) -> str:
        """Such as "soap of (4, 8) by axes (1, 0) as (1, 8, 4) in 4s"."""
        pruning = self.pruned_as and _PRUNED_AS + self.pruned_as
        if (view := self.view) is None:
            return self.rule + pruning
        twin = f" #{self.twin}" if self.twin else ""
        blocks = f" split {view.parts}" if view.parts else ""
        if view.stacks != replace(view, block_size=None).stacks:
            blocks += f" in {view.block_size}s"
        cut = f"{view.shape} by axes {view.order} as {view.dims}{blocks}"
        return f"{self.rule}{twin} of {cut}{pruning}"

    @classmethod
    def parse(cls, text: str) -> Self:
        text, _, pruned_as = text.partition(_PRUNED_AS)
        if (match := _CUT.fullmatch(text)) is None:
            return cls(text, pruned_as=pruned_as)
        rule, twin, *axes, size = match.groups()
        shape, order, dims, parts = (tuple(map(int, re.findall(r"\d+", x or ""))) for x in axes)
        view = View(shape, order, dims, int(size) if size else None, parts)
        return cls(rule, view, int(twin or 0), pruned_as)


def prunes_by_axes(recipe: Recipe) -> bool:
    return bool(recipe.prune and (recipe.prune.block or recipe.prune.pattern))
