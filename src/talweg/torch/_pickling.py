"""A whole optimiser as plain data and public classes, and the way in for pickles of format 1."""

import sys
from dataclasses import astuple
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import distributed

from talweg.engine import format1_roles
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints, Parameter
from talweg.engine.state import FORMAT_VERSION
from talweg.engine.validation import check_version
from talweg.layout import Layout
from talweg.torch._distributed.collectives import is_distributed
from talweg.torch._groups import GroupRules, own_schedules
from talweg.torch._parameter_table import ParameterTable
from talweg.torch._step.step_counter import StepCounter
from talweg.torch._training import Training


def to_record(training: Training, in_backward: bool) -> dict[str, Any]:
    """All that `param_groups` and `state` do not hold. A process group is noted by its ranks."""
    group = training.process_group
    return {
        "version": FORMAT_VERSION,
        "recipe": training.recipe,
        "hints": astuple(training.hints),
        "fused": training.compilation.fused,
        "diagnostics": training.diagnose,
        "in_backward": in_backward,
        "base_lr": training.rules.base_lr,
        "counters": training.counter.settle()._asdict(),
        "run": training.counter.run,
        "parameters": list(map(astuple, training.parameters.described)),
        "routing": training.parameters.routing(),
        "places": list(training.parameters.places.items()),
        "owners": training.owners,
        "ranks": group and _ranks(group),
    }


def from_record(record: dict[str, Any], process_group: Any = None) -> Training:
    """The inverse of `to_record`.

    Without a `process_group`, the run rejoins the default one if that has the ranks that it had.
    """
    check_version(record["version"], "the pickled optimiser")
    ranks, recipe, damage = record["ranks"], record["recipe"], None
    if ranks and process_group is None:
        if is_distributed() and _ranks(distributed.group.WORLD) == ranks:
            process_group = distributed.group.WORLD
        elif set(record["owners"].values()) - {ranks[1].index(ranks[0])}:
            damage = f"this pickle has only rank {ranks[0]}'s share of state that was divided"
    training = Training(recipe, Hints(*record["hints"]), record["fused"], process_group)
    training.rules, training.owners = GroupRules(recipe, record["base_lr"]), dict(record["owners"])
    training.counter = StepCounter(recipe, Counters(**record["counters"]), record["run"], damage)
    training.diagnose = record["diagnostics"]
    described = [
        Parameter(names, Layout(*layout), *rest) for names, layout, *rest in record["parameters"]
    ]
    training.parameters = ParameterTable(
        recipe, training.hints, described, dict(record["places"]), record["routing"]
    )
    return training


def record_of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Take the private objects of format 1 out of an optimiser's pickled attributes."""
    groups, roster, books = (state.pop(key) for key in ("_groups", "_roster", "_books"))
    for group, rule in zip(state["param_groups"], groups.rules, strict=False):
        group.update(own_schedules(rule, groups.recipe.rule))
    del state["_known"], state["_process_group"]  # one with a process group could not be pickled
    return {
        "version": 1,
        "recipe": groups.recipe,
        "hints": astuple(Hints.of(state.pop("_layouts"), None)),
        "fused": state.pop("_fused"),
        "diagnostics": False,
        "base_lr": groups.base_lr,
        "counters": dict(zip(Counters._fields, books, strict=True)),
        "run": {},
        "parameters": list(map(astuple, roster.described)),
        "routing": {
            place: (parameter.role, parameter.layout.axes, ())
            for place, parameter in enumerate(format1_roles.with_head(roster.described))
        },
        "places": [(param, place) for place, param in enumerate(roster.params)],
        "owners": {},
        "ranks": None,
    }


def offer_modules_of_format_1(**public: type) -> None:
    """Let pickle find the names that format 1 used: each class in a module of its own name."""
    private = {"Groups": SimpleNamespace, "Roster": SimpleNamespace, "Books": lambda x, _: x}
    for name, value in (public | private).items():
        module = sys.modules[f"talweg.torch.{name.lower()}"] = ModuleType(
            f"talweg.torch.{name.lower()}"
        )
        setattr(module, name, value)


def _ranks(group: Any) -> tuple[int, list[int]]:
    return distributed.get_rank(), distributed.get_process_group_ranks(group)
