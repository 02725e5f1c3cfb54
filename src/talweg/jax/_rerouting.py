"""Finds the `roles` and `layouts` under which state that was routed otherwise would fit."""

import functools
import glob
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax

from talweg.engine.parameters import Parameter, listed
from talweg.engine.plan import Entry, Plan
from talweg.engine.routing import find_routes, is_pruned
from talweg.jax._names import is_masked, name_of
from talweg.jax._parameters import parameters_of
from talweg.jax._treatment import Treatment
from talweg.layout import Layout, Shape, View
from talweg.recipe import Recipe
from talweg.recipe.overrides import Role

# The first that fits is printed. Of those that are not hidden, "head" changes the least else.
_ROLES: tuple[Role, ...] = ("hidden", "head", "embedding", "vector")


class Routing(NamedTuple):
    """All that a parameter's role and layout decide about its state."""

    treatment: Treatment
    pruned: bool

    @classmethod
    def of(cls, recipe: Recipe, entry: Entry) -> Self:
        """An entry's routing as its state would show it. A rule without slots leaves no trace."""
        treatment = Treatment.parse(str(Treatment.of(recipe, entry)))
        is_recorded = any(entry.slots) or treatment.view or treatment.pruned_as
        return cls(treatment if is_recorded else Treatment(""), entry.pruned)

    @property
    def taken_by(self) -> tuple[bool, bool]:
        """Whether a matrix rule takes it, and whether pruning does. Both look at the role."""
        return self.treatment.is_matrix_rule, self.pruned

    def axes(self) -> str | None:
        """A layout that leads to this routing, if pruning or a matrix rule reveals one."""
        view = self.treatment.view
        if self.treatment.pruned_as or not (view and self.treatment.is_matrix_rule):
            return self.treatment.pruned_as or None
        return _axes_of(replace(view, block_size=None, parts=()))


class Choice(NamedTuple):
    """A role and a layout for one parameter. None leaves either to talweg."""

    role: Role | None = None
    axes: str | None = None


def defaults(mirror: Any, shapes: Mapping[str, Shape]) -> dict[str, Parameter]:
    """The parameters as talweg routes them unaided, given one of a state's mirrored trees."""

    def blank(path: tuple[Any, ...], x: Any) -> Any:
        shape = shapes.get(name_of(path))
        return x if shape is None else jax.ShapeDtypeStruct(shape, "float32")

    tree = jax.tree.map_with_path(blank, mirror, is_leaf=is_masked)
    return {parameter.name: parameter for parameter in parameters_of(tree)}


def advice(choices: Mapping[str, Choice], unaided: Mapping[str, Parameter]) -> str:
    """A sentence that tells the user which `roles` and `layouts` to pass for these choices.

    It leaves out what talweg would choose anyway.
    """
    roles, layouts = {}, {}
    for name, (role, axes) in choices.items():
        default = unaided.get(name)
        if (
            default
            and role in (None, default.role)
            and (not axes or is_alike(default.layout, axes))
        ):
            continue
        # Each can change the other: a layout alone makes a hidden weight of a vector.
        if role and not (default and role == default.role == "hidden"):
            roles[glob.escape(name)] = role
        if axes:
            layouts[glob.escape(name)] = axes
    roles_, layouts_ = (json.dumps(table, ensure_ascii=False) for table in (roles, layouts))
    return (
        "If the recipe is unchanged, the run goes on as it was with an optimiser that has "
        f"roles={roles_}, layouts={layouts_}"
    )


def refusal(moved: list[str], advice: str) -> ValueError:
    return ValueError(
        f"the optimiser's state was saved with another role or layout for {listed(moved)}. {advice}"
    )


def is_alike(layout: Layout, axes: str) -> bool:
    return layout.matrices() == Layout(layout.shape, axes).matrices()


def search(plan: Plan, saved: Mapping[str, Routing]) -> dict[str, Choice] | None:
    """Find a role and a layout that give each parameter its saved routing, or else None."""
    recipe, parameters = plan.recipe, [entry.parameter for entry in plan.entries]
    routes = {x: find_routes(recipe, [replace(p, role=x) for p in parameters]) for x in _ROLES}

    def candidates(index: int, now: Entry) -> Iterator[Entry]:
        yield now
        parameter, was = now.parameter, saved[now.name]
        for role in dict.fromkeys([parameter.role, *routes]) if parameter.shape[1:] else ():
            route = routes[role][index]
            rule = route.follow(recipe, recipe.rule)
            for axes in _candidate_axes(parameter.layout, was, rule.view):
                other = replace(parameter, role=role, layout=replace(parameter.layout, axes=axes))
                yield Entry.of(recipe, other, route, rule, is_pruned(recipe.prune, other))

    choices = {}
    for index, entry in enumerate(plan.entries):
        was = saved[entry.name]
        found = next((x for x in candidates(index, entry) if Routing.of(recipe, x) == was), None)
        if found is None:
            return None
        if len(entry.parameter.shape) > 1:
            matters = was.treatment.view or was.treatment.pruned_as
            axes = found.parameter.layout.axes if matters else None
            choices[entry.name] = Choice(found.parameter.role, axes)
    return choices


def infer(
    saved: Mapping[str, Routing], now: Mapping[str, Routing], unaided: Mapping[str, Parameter]
) -> dict[str, Choice] | None:
    """Like `search`, for a caller that has no recipe.

    It assumes that the parameters that are pruned, or that a matrix rule takes, are the hidden
    ones.
    """
    prunes, in_use = any(x.pruned for x in saved.values()), [*saved.values(), *now.values()]
    if not any(any(x.taken_by) for x in in_use):
        return None
    choices = {}
    for name, was in saved.items():
        default = unaided[name].role if name in unaided else None
        moved = was.taken_by != now[name].taken_by
        if was != now[name] and not moved and was.axes() == now[name].axes():
            return None
        if was.pruned or was.taken_by > now[name].taken_by or (any(was.taken_by) and not prunes):
            role: Role | None = "hidden"
        elif moved or (default == "hidden" and not any(was.taken_by)):
            role = "head" if default in ("hidden", None) else default
        else:
            role = None
        choices[name] = Choice(role, was.axes())
    return choices


def _candidate_axes(
    layout: Layout, was: Routing, view: Callable[[Layout], View | None]
) -> Iterator[str]:
    shown = was.axes()
    if shown is None:
        yield layout.axes
        if was.treatment.view and view(layout):
            yield from _layouts(len(layout.shape))
    elif len(shown) == len(layout.shape):
        yield shown


@functools.cache
def _axes_of(view: View) -> str | None:
    layouts = _layouts(len(view.shape))
    return next((axes for axes in layouts if Layout(view.shape, axes).matrices() == view), None)


def _layouts(rank: int) -> Iterator[str]:
    spellings = map("".join, itertools.product("kbio", repeat=rank))
    return (axes for axes in spellings if "o" in axes and "i" in axes)
