"""A run goes on with the roles and layouts that it was saved with, whatever a new one would get."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from talweg.engine.parameters import Hints, Parameter
from talweg.engine.plan import Entry, Plan
from talweg.keras._loading import resumed_plan
from talweg.keras._survey import unless_hinted
from talweg.layout import View
from talweg.recipe import Recipe


@dataclass(frozen=True)
class NewRun:
    """The `parameters` as a new run would route them, to compare with those of a saved run."""

    recipe: Recipe
    hints: Hints
    parameters: Sequence[Parameter]

    def routed_like(self, saved: Sequence[Parameter]) -> list[Parameter]:
        """The parameters with the saved roles and layouts, except where the user's hints differ."""
        return list(map(self._like, self.parameters, saved))

    def plan(self, parameters: Sequence[Parameter]) -> Plan:
        """The plan for these parameters, made without repeating the first plan's warnings."""
        with warnings.catch_warnings(action="ignore"):
            return resumed_plan(self.recipe, parameters)

    def warn_if_unlike(self, kept: Plan, some_frozen: bool = False) -> None:
        """Warn if the saved routing, which was `kept`, trains otherwise than a new run's would.

        If some layers are frozen, the last one that is trained may pass for the head in a new run.
        That difference is expected, and gives no warning.
        """
        pairs = list(zip(self.parameters, (entry.parameter for entry in kept.entries), strict=True))
        try:
            affected = differing(self.plan(self.parameters), kept)
        except ValueError:  # a new run could not even start
            affected = list(range(len(pairs)))
        roles, layouts, changes = {}, {}, []
        for new, old in (pairs[index] for index in affected):
            if new.role != old.role and not (some_frozen and new.role == "head"):
                roles[old.name] = old.role
                changes.append(f"{new.name} the role {new.role!r}")
            if new.layout.axes != old.layout.axes and old.role != "vector":
                layouts[old.name] = old.layout.axes
                changes.append(f"{new.name} the layout {new.layout.axes!r}")
        if changes:
            given = {"roles": roles, "layouts": layouts}
            warnings.warn(
                "the run goes on with the routing that it was saved with. A new run would give "
                f"{changes[0]}{', among other changes' if changes[1:] else ''}. To say that you "
                "want the saved routing, pass "
                + ", ".join(f"{key}={json.dumps(table)}" for key, table in given.items() if table),
                stacklevel=2,
            )

    def _like(self, new: Parameter, old: Parameter) -> Parameter:
        if new.shape != old.shape:  # which is refused when the state is checked
            return new
        reason = new.reason if new.role == old.role else "it had this role in the saved run"
        kept = replace(new, role=old.role, layout=old.layout, reason=reason, doubt=None)
        return unless_hinted(kept, new, self.hints)


def differing(a: Plan, b: Plan) -> list[int]:
    """The entries that two plans of one recipe train differently."""
    prune = a.recipe.prune
    structured = bool(prune and (prune.block or prune.pattern))

    def effect(entry: Entry) -> object:
        by_axes = entry.pruned and structured
        view = entry.view and _without_unit_axes(entry.view)
        return entry.route, view, entry.pruned, by_axes and entry.parameter.layout

    pairs = enumerate(zip(a.entries, b.entries, strict=True))
    return [index for index, (first, second) in pairs if effect(first) != effect(second)]


def _without_unit_axes(view: View) -> View:
    """Where an axis of length 1 stands makes no difference to the matrices."""
    return replace(view, order=tuple(axis for axis in view.order if view.shape[axis] > 1))
