"""A recipe as an entrant of the league, whose runs have many lengths."""

from dataclasses import dataclass, replace
from typing import Self

from talweg.race.entrants import Entrant, RecipeEntrant
from talweg.schedules import Schedule


@dataclass(frozen=True)
class Stretched(RecipeEntrant):
    """Follows `shape`, a schedule of `length` steps, stretched to the length of each run."""

    shape: Schedule | None = None
    length: int = 1

    def for_length(self, steps: int) -> Self:
        auto_rate = self.recipe.auto_rate and replace(self.recipe.auto_rate, steps=steps)
        return replace(self, recipe=replace(self.recipe, auto_rate=auto_rate))

    def rate_factor(self, spent: int, allowed: int) -> float | None:
        return self.shape(round(spent * self.length / allowed)) if self.shape else None


def fitted(entrant: Entrant) -> Entrant:
    """Rules and classes follow the race's schedule, which has any length already."""
    if not (isinstance(entrant, RecipeEntrant) and entrant.as_written):
        return entrant
    recipe = entrant.recipe
    length = getattr(recipe.schedule, "steps", None)
    if not length or isinstance(recipe.rule.lr, Schedule):
        raise ValueError(
            f"{entrant.name} needs a plain lr and a schedule with `steps`, so that the league can "
            "fit it to runs of other lengths"
        )
    bare = replace(recipe, schedule=None)
    return Stretched(entrant.name, bare, shape=recipe.schedule, length=length)
