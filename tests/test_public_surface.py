"""Every call that release 0.1.0 accepted is still accepted, and means the same."""

import json
from pathlib import Path

import public_surface
import pytest
from public_surface import MODULES, REQUIRED, arguments, find

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "surface.json").read_text())
# The one default that has changed: a search of four numbers needs more runs than one of two did.
next(x for x in RELEASED["talweg.race:race"] if x[0] == "trials")[2] = "24"
RELEASED["commands"]["race"]["--trials"][-1] = "24"
BY_PLACE = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def breaks(then, now):
    """How a call that fitted the arguments `then` would fail, or change its meaning, `now`."""
    places = [argument for argument in now if argument[1] in BY_PLACE]
    names = {argument[0]: argument for argument in now if argument[1] in BY_NAME}
    served = []
    for place, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR"):
            if kind not in [argument[1] for argument in now]:
                yield f"*{name} is gone"
            continue
        at_place = places[place] if place < len(places) else None
        heir = names.get(name) if kind in BY_NAME else at_place
        served.append(heir)
        if heir is None:
            yield f"{name} is gone"
        elif kind in BY_PLACE and heir is not at_place:
            yield f"{name} has moved"
        elif default not in (REQUIRED, heir[2]):
            yield f"{name} has another default"
    for name, kind, default in (argument for argument in now if argument not in served):
        if default == REQUIRED and not kind.startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_takes_the_calls_that_it_took(module):
    released = {name: then for name, then in RELEASED.items() if name.startswith(f"{module}:")}
    assert released
    broken = {}
    for name, then in released.items():
        found = find(name)
        if then is not None and (problems := list(breaks(then, arguments(found) or []))):
            broken[name] = problems
    assert not broken


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_released_command_takes_the_flags_that_it_took(command):
    then, now = RELEASED["commands"][command], public_surface.commands()[command]
    assert {flag: now.get(flag) for flag in then} == then
    old, new = ([key for key in flags if not key.startswith("-")] for flags in (then, now))
    assert new[: len(old)] == old
    assert not [flag for flag, (*_, required, _) in now.items() if required and flag not in then]


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, new=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=3, *, c=2: None, "b has another default"),
        (lambda a, b=1, *, c=2, new: None, "new is new and required"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, problem):
    def released(a, b=1, *, c=2):
        pass

    released.__module__ = changed.__module__ = "talweg"
    assert list(breaks(arguments(released), arguments(changed))) == ([problem] if problem else [])
