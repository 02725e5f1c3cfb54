"""Says where a recipe would not do to a model what it seems to say, or rests on a guess."""

import glob
import json
from collections import defaultdict
from collections.abc import Sequence

from talweg._config import suggest
from talweg._warnings import warn
from talweg.engine.parameters import Parameter, listed, warn_unmatched
from talweg.engine.routing import Route, is_pruned, split
from talweg.recipe import Recipe
from talweg.recipe.overrides import OWN_KEYS, arguments_for
from talweg.rules.base import Rule

Routed = Sequence[tuple[Parameter, Route]]


def check_routes(recipe: Recipe, parameters: Sequence[Parameter], routes: Sequence[Route]) -> None:
    """Raise for a setting that cannot be applied, and warn of one that would have no effect."""
    routed = list(zip(parameters, routes, strict=True))
    rules = {found: found.follow(recipe, recipe.rule) for found in set(routes)}
    warn_unmatched("overrides", recipe.overrides or {}, parameters)
    main = [found for found in routes if found.override is None]
    if main and all(found.companion for found in routes):
        warn(
            f"no parameter is a hidden weight matrix, so none takes {recipe.rule.title}; "
            f"all take {rules[main[0]].title}"
        )
    for pattern in recipe.tables:
        _check_table(recipe, pattern, [(p, x) for p, x in routed if p.matches(pattern)], rules)
    _check_splits(recipe, routed, rules)
    _warn_of_guesses(recipe, routed, rules)


def _check_table(recipe: Recipe, pattern: str, routed: Routed, rules: dict[Route, Rule]) -> None:
    table, where = recipe.tables[pattern], f"overrides[{pattern!r}]"
    missed: dict[str, list[tuple[Parameter, Rule]]] = defaultdict(list)
    for found in dict.fromkeys(x for _, x in routed):
        rule, members = rules[found], [p for p, x in routed if x == found]
        try:
            rule.with_checked_settings(**arguments_for(rule, table))
        except ValueError as error:
            raise type(error)(f"{where}, for {members[0].name}: {error}") from None
        before = found._replace(companion=False).follow(recipe, recipe.rule)
        for key in sorted(
            table.keys() - {*OWN_KEYS, *rule.setting_types(), *before.setting_types()}
        ):
            missed[key] += [(parameter, rule) for parameter in members]
    for key, pairs in missed.items():
        rule = pairs[0][1]
        problem = f"{where}: {rule.title} has no argument {key!r}"
        if len(pairs) == len(routed):
            raise ValueError(f"{problem}; {suggest(key, rule.setting_types())}")
        warn(f"{problem}, so that does not reach {listed([p.name for p, _ in pairs])}")
    if "split" in table and routed and all(p.role == "vector" for p, _ in routed):
        raise ValueError(f"{where}: split needs a matrix, and the pattern matches only vectors")


def _check_splits(recipe: Recipe, routed: Routed, rules: dict[Route, Rule]) -> None:
    """Raise if a table splits a matrix whose rule has a view that cannot keep the parts apart.

    An element-wise rule needs no check, since it gives the same result with or without a split.
    """
    for parameter, found in routed:
        layout = split(recipe, parameter).layout
        asked = layout.parts and layout is not parameter.layout
        if asked and (view := rules[found].view(layout)) and view.parts != layout.parts:
            raise ValueError(
                f"overrides: {rules[found].title} cannot split {parameter.name}; only Muon, SOAP "
                "and Shampoo treat the parts of a matrix by themselves"
            )


def _warn_of_guesses(recipe: Recipe, routed: Routed, rules: dict[Route, Rule]) -> None:
    """Warn of guessed roles and layouts, but only where the guess changes the training.

    A matrix rule treats a matrix and its transpose alike. A split and structured pruning do not.
    """
    structured = recipe.prune and (recipe.prune.block or recipe.prune.pattern)
    unnamed, unclear, for_matrices = [], [], {x for x in rules if rules[x].companion()}
    for parameter, found in routed:
        as_matrix = found in for_matrices
        if parameter.doubt == "role" and as_matrix:
            unnamed.append((parameter, rules[found]))
        elif parameter.doubt in ("layout", "orientation") and (
            (as_matrix and (parameter.doubt == "layout" or split(recipe, parameter).layout.parts))
            or (structured and is_pruned(recipe.prune, parameter))
        ):
            unclear.append(parameter)
    if unnamed:
        warn(
            f"{listed([p.name for p, _ in unnamed])} came without names, so talweg cannot tell an "
            f"embedding or a head from a hidden weight, and {unnamed[0][1].title} takes them all. "
            "Give the model too, as in Optimizer(model, recipe, groups=groups), or confirm it "
            'with roles={"param*": "hidden"}'
        )
    if unclear:
        first, axes = unclear[0], unclear[0].layout.axes
        batch, line = "b" * (len(axes) - 2), _confirmation(unclear, [p for p, _ in routed])
        warn(
            f"talweg can only guess what the axes of {listed([p.name for p in unclear])} mean. It "
            f"reads {first.name} {first.shape} as {axes!r}. Confirm or correct that with "
            f'layouts={json.dumps(line)}. A batch of matrices is "{batch}oi" with the outputs '
            f'first, and "{batch}io" with the inputs first. For one that is no hidden weight, say '
            f"roles={json.dumps({next(iter(line)): 'vector'})}"
        )


def _confirmation(unclear: Sequence[Parameter], parameters: Sequence[Parameter]) -> dict[str, str]:
    """The `layouts` that confirm every guess, and that reach no other parameter."""
    alike: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in unclear:
        alike[parameter.pattern].append(parameter)
    line = {}
    for pattern, members in alike.items():
        axes = {p.layout.axes for p in members}
        if len(axes) == 1 and [p for p in parameters if p.matches(pattern)] == members:
            line[pattern] = axes.pop()
        else:
            line |= {glob.escape(p.name): p.layout.axes for p in members}
    return line
