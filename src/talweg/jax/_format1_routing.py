"""Works out how a run that saved format 1 was routed, and refuses to go on under another routing.

The format shows which parameters a matrix rule took, which were pruned, and the shapes of the
blocks. It does not show the order of the axes, so that is found by trying the layouts that the run
may have had against those shapes.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from talweg.engine import format1_roles
from talweg.engine.parameters import Parameter, listed
from talweg.jax._names import in_order
from talweg.jax._rerouting import Choice, Routing, advice, is_alike, refusal
from talweg.jax._treatment import Treatment
from talweg.layout import Layout, Shape
from talweg.ops import Array
from talweg.recipe.overrides import Role

_KEY = re.compile(r"(.+?) (\S+?)(?: (\d+(?:x\d+)+))? \S+")


@dataclass
class Saved:
    """What the names of the saved arrays say.

    Attributes:
        buckets: How many blocks each has, by its first parameter, its rule and its blocks' shape.
        singles: The parameters of the other rules, each with the shape of its view if it had one.
    """

    buckets: dict[tuple[str, str, Shape], int]
    singles: dict[str, Shape]
    rules: set[str]
    pruned: Collection[str]

    @classmethod
    def of(cls, slots: Mapping[str, Array], pruned: Collection[str]) -> "Saved":
        saved = cls({}, {}, set(), pruned)
        for match in filter(None, map(_KEY.fullmatch, slots)):
            name, rule, sizes = match.groups()
            block = tuple(map(int, sizes.split("x"))) if sizes else ()
            saved.rules.add(rule)
            if Treatment(rule).is_matrix_rule:
                saved.buckets[name, rule, block] = len(slots[match.string])
            else:
                saved.singles[name] = block
        return saved


@dataclass
class Target:
    """What the state of today's optimiser says.

    Attributes:
        routings: Of the parameters whose shapes are known.
        unaided: The same parameters, as talweg routes them today without `roles` and `layouts`.
        others: The names of the rest of the tree, such as what `optax.masked` leaves out.
        is_whole: Whether the rest is all masked. A pruner has no trace of what it does not prune.
    """

    routings: Mapping[str, Routing]
    unaided: Mapping[str, Parameter]
    others: Collection[str]
    is_whole: bool


def check(saved: Saved, target: Target, layouts: Mapping[str, str] | None) -> None:
    """Raise if the routing differs or may differ. Any other misfit is left to the caller.

    `layouts` are those that the old run was given, if the user has said.
    """
    then = _released(target)
    taken = {name: _taken_by(name, saved, target.routings[name]) for name in then}
    roles = {name: _role(then[name], taken[name], target) for name in then}
    if None in roles.values():
        return
    matrices = [name for name in then if taken[name][0]]
    shaped = [name for name in then if _has_layout(name, taken[name], saved, target)]
    trials = _trials({name: then[name] for name in shaped}, target, layouts)
    fitting = [x for x in trials if _fits({name: x[name] for name in matrices}, saved, target)]
    if not fitting:
        return
    found, *rivals = fitting
    moved = [name for name in then if taken[name] != target.routings[name].taken_by]
    moved += [x for x in shaped if x not in moved and _differs(x, found[x], saved, target)]
    unsure = [x for x in shaped if any(rival[x] != found[x] for rival in rivals)]
    if not moved:
        return
    choices = {x: Choice(roles[x], found[x].axes if x in found else None) for x in then}
    sentence = advice(choices, target.unaided if target.is_whole else {})
    if set(unsure) & set(moved):
        sentence += (
            f". Format 1 does not say which way round {listed(unsure)} lay: if that run was given "
            "`layouts` of its own, pass them to `upgrade` as well"
        )
    raise refusal(moved, sentence)


def _released(target: Target) -> dict[str, Parameter]:
    """The parameters of rank 2 or more, with the roles and layouts that format 1 gave them."""
    masked = {x: Parameter((x,), Layout((2, 2), "io"), "float32", "hidden") for x in target.others}
    every = masked | dict(target.unaided)
    whole = [format1_roles.by_name(every[name], channels_last=True) for name in in_order(every)]
    heads = {p.name for p in format1_roles.with_head(whole) if p.role == "head"}
    return {
        p.name: replace(p, role="hidden") if p.role == "head" and p.name not in heads else p
        for p in format1_roles.with_head([p for p in whole if p.name not in masked])
        if len(p.shape) > 1 and p.layout.size
    }


def _taken_by(name: str, saved: Saved, now: Routing) -> tuple[bool, bool]:
    """Whether a matrix rule took this parameter in the saved run, and whether it was pruned.

    One that has slots now, and had none under its own name, was in a matrix rule's bucket.
    """
    has_slots = bool(now.treatment.rule)
    return has_slots and bool(saved.buckets) and name not in saved.singles, name in saved.pruned


def _role(then: Parameter, taken: tuple[bool, bool], target: Target) -> Role | None:
    """The role that it had, or None if it is the recipe that has changed."""
    now = target.routings[then.name].taken_by
    if not target.is_whole:  # the head cannot be found again, but the state shows enough
        return "hidden" if any(taken) else "head" if then.role == "hidden" else then.role
    # Only the run's own `layouts` could give a vector to a matrix rule, by making it hidden.
    role = "hidden" if then.role == "vector" and taken[0] else then.role
    if taken == now:
        return role
    explains = role != "vector" if taken > now else role != "hidden"
    return role if explains and role != target.unaided[then.name].role else None


def _has_layout(name: str, taken: tuple[bool, bool], saved: Saved, target: Target) -> bool:
    """Whether its layout made a difference to the run."""
    by_axes = taken[1] and any(x.treatment.pruned_as for x in target.routings.values())
    return taken[0] or by_axes or _view_differs(name, saved, target)


def _view_differs(name: str, saved: Saved, target: Target) -> bool:
    """Whether the saved view has another shape, under a rule without buckets like Adafactor."""
    block, view = saved.singles.get(name), target.routings[name].treatment.view
    return bool(block and view and block != view.stacks[0][1:])


def _differs(name: str, then: Layout, saved: Saved, target: Target) -> bool:
    if axes := target.routings[name].axes():
        return not is_alike(then, axes)
    unaided = target.unaided[name].layout
    return _view_differs(name, saved, target) and not is_alike(then, unaided.axes)


def _trials(
    then: Mapping[str, Parameter], target: Target, layouts: Mapping[str, str] | None
) -> Iterator[dict[str, Layout]]:
    """The layouts that the run may have had, the likeliest first.

    One that the optimiser is given now was given then too. Where only talweg's choice has changed,
    the run had the old choice, or was given today's. A pattern fits arrays of one rank, so those
    are taken to have gone the same way.
    """
    if layouts is not None:
        yield {name: _relaid(parameter, layouts) for name, parameter in then.items()}
        return
    old, new = {name: parameter.layout for name, parameter in then.items()}, {}
    given = {}
    for name, layout in old.items():
        unaided, axes = target.unaided[name].layout, target.routings[name].axes()
        if axes and not is_alike(unaided, axes):
            given[name] = Layout(layout.shape, axes)
        elif not is_alike(layout, unaided.axes):
            new[name] = unaided
    ranks = sorted({len(layout.shape) for layout in new.values()})
    for count in range(len(ranks) + 1):
        for chosen in itertools.combinations(ranks, count):
            yield old | given | {name: x for name, x in new.items() if len(x.shape) in chosen}
    yield old


def _relaid(parameter: Parameter, layouts: Mapping[str, str]) -> Layout:
    axes = next((x for pattern, x in layouts.items() if parameter.matches(pattern)), None)
    if axes is not None and len(axes) != len(parameter.shape):
        raise ValueError(
            f"layouts: {parameter.name} has shape {parameter.shape}, so it needs "
            f"{len(parameter.shape)} letters, one an axis; got {axes!r}"
        )
    return Layout(parameter.shape, axes.lower()) if axes else parameter.layout


def _fits(layouts: Mapping[str, Layout], saved: Saved, target: Target) -> bool:
    """Whether these matrices would have filled the saved buckets."""
    widest: dict[str, int] = {}
    expected: Counter[Shape] = Counter()
    for (_, rule, block), count in saved.buckets.items():
        widest[rule] = max(widest.get(rule, 0), *block)
        expected[block] += count
    rules = {name: rule for name, rule, _ in saved.buckets}
    found: Counter[Shape] = Counter()
    owned = set()
    for name, layout in layouts.items():
        rule, view, *_ = target.routings[name].treatment
        # If the rule cut anything, its widest block has the block size.
        size = widest.get(rules.get(name, rule), max(widest.values()))
        for stack in layout.matrices((view and view.block_size) or size).stacks:
            found[stack[1:]] += stack[0]
            owned.add((name, stack[1:]))
    return found == expected and all((name, block) in owned for name, _, block in saved.buckets)
