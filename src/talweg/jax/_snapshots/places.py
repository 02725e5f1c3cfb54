"""Finds where an optax state keeps what, as indices into the list of its leaves."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np

from talweg.engine.counters import Counters
from talweg.jax import _state, _upgrade
from talweg.jax._names import in_order, name_of
from talweg.jax._state import PrunerState, State
from talweg.jax._tree import PyTree
from talweg.layout import View
from talweg.snapshot import native

Path: TypeAlias = tuple[Any, ...]

_STEP_COUNTS = ("count", "gradient_step")
_WRAPPERS = re.compile(r"Schedule|Inject\w*Hyperparams|ApplyIfFinite|MultiSteps")
"""The classes of optax's states that keep a step count, and nothing else that a run needs."""


@dataclass
class Holding:
    """What a state holds for one parameter.

    Attributes:
        kind: What it is, if its optimiser is one of optax's own.
        arrays: The leaf of each array, by key.
        statistics: The keys of those that do not have a value for each weight.
    """

    rule: str = ""
    view: View | None = None
    kind: native.Native | None = None
    arrays: dict[str, int] = field(default_factory=dict)
    statistics: set[str] = field(default_factory=set)


class Places:
    """Reads a state of any nesting. Its own optimisers may each serve some of the parameters.

    Attributes:
        holdings: By the name of the parameter.
        counts: For each leaf that counts updates, the names of its parameters, in its order.
        counters: Those of each of talweg's optimisers, and then of its pruners.
        run: The slots of the run, by key.
        steps: The counts that schedules and wrappers keep.
        accumulating: How many gradients each `MultiSteps` has gathered for its next step.
        pruner_counts: The counts of talweg's pruners, which follow the step.
        unknown: Any other leaves, by their paths.
    """

    def __init__(self, state: PyTree, names: list[str]) -> None:
        leaves, structure = jax.tree.flatten(state)
        self._shapes, self._names = list(map(np.shape, leaves)), names
        self.holdings: dict[str, Holding] = {}
        self.counts: dict[int, list[str]] = {}
        self.counters: list[Counters] = []
        self.run: dict[str, int] = {}
        self.steps: list[int] = []
        self.accumulating: list[int] = []
        self.unknown: dict[str, int] = {}
        self.pruner_counts: list[int] = []
        self.has_talweg = False
        self._pruners: list[State] = []
        self._step_paths: dict[int, Path] = {}
        self._accumulators: list[Path] = []
        indices = structure.unflatten(range(len(leaves)))
        if not any(map(_is_of_an_optimizer, jax.tree.leaves(indices, _is_of_an_optimizer))):
            raise not_a_state(f"a {type(state).__name__}")
        self._visit((), indices, owner="")
        for leaf, path in self._step_paths.items():  # outside MultiSteps, they count micro-steps
            if all(path[: len(inner)] == inner for inner in self._accumulators):
                self.steps.append(leaf)
            else:
                self.unknown[jax.tree_util.keystr(path)] = leaf
        if not self.holdings:
            kind = native.STATELESS
            self.holdings = {name: Holding(kind.rule, kind=kind) for name in names}
        for pruner in self._pruners:
            self._add_pruner(pruner)

    def _visit(self, path: Path, node: Any, owner: str) -> None:
        """`owner` is the class of the innermost of optax's states that holds the node."""
        kind = type(node).__name__ if _is_of_an_optimizer(node) else ""
        if isinstance(node, State):
            self._add_optimizer(node)
        elif isinstance(node, PrunerState):
            self._pruners.append(node.pruning)
        elif isinstance(node, tuple) and _upgrade.is_format1(node):
            raise ValueError("this state is of format 1: pass it through talweg.jax.upgrade")
        elif kind in native.OPTAX:
            self._add_native(node)
        elif isinstance(node, int):
            self._add_other(path, node, owner)
        else:
            self._accumulators += [path] if kind == "MultiStepsState" else []
            for key, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
                self._visit(path + key, child, kind or owner)

    def _add_optimizer(self, state: State) -> None:
        self.has_talweg = True
        held, counts = _state.held(state), _leaf(state.counts)
        # A parameter without slots leaves no trace, so only the number of counts tells of it.
        names = self._names if self._shapes[counts] == (len(self._names),) else in_order(held)
        if self._shapes[counts] != (len(names),) or held.keys() - {*self._names}:
            raise _other_parameters(next(iter(held.keys() - {*self._names}), None))
        self.counts[counts] = names
        for name in names:
            found = held.get(name, _state.Held())
            rule, view, *_ = found.routing.treatment
            statistics = {key for table in state.statistics.get(name, {}).values() for key in table}
            self._claim(name, Holding(rule, view, None, found.arrays, statistics))
        self.counters.append(Counters(*map(_leaf, state.counters)))
        self.run |= {key: _leaf(x) for key, x in state.run.items()}

    def _add_pruner(self, state: State) -> None:
        for name, found in _state.held(state).items():
            self.holdings.setdefault(name, Holding(kind=native.STATELESS)).arrays |= found.arrays
        self.counters.append(Counters(*map(_leaf, state.counters)))
        self.pruner_counts.append(_leaf(state.counts))

    def _add_native(self, node: Any) -> None:
        kind = native.OPTAX[type(node).__name__]
        found: dict[str, Holding] = {}
        for key, attribute in kind.slots.items():
            for path, leaf in jax.tree.leaves_with_path(getattr(node, attribute)):
                holding = found.setdefault(name_of(path), Holding(kind.rule, kind=kind))
                holding.arrays[key] = leaf
        for name, holding in found.items():
            self._claim(name, holding)
        if kind.counts:
            self.counts[_leaf(node.count)] = list(found)

    def _add_other(self, path: Path, leaf: int, owner: str) -> None:
        fields = (getattr(key, "name", None) for key in reversed(path))
        last = next((x for x in fields if x != "value"), None)
        if not _WRAPPERS.search(owner):
            self.unknown[jax.tree_util.keystr(path)] = leaf
        elif last in _STEP_COUNTS:
            self._step_paths[leaf] = path
        elif last == "mini_step":
            self.accumulating.append(leaf)

    def _claim(self, name: str, holding: Holding) -> None:
        if name not in self._names:
            raise _other_parameters(name)
        if self.holdings.setdefault(name, holding) is not holding:
            raise ValueError(
                f"two optimisers in this state keep slots for {name}, and a snapshot has one"
            )


def not_a_state(found: str) -> TypeError:
    return TypeError(
        "a snapshot serves the state of talweg's optimiser and of optax's adam, adamw and sgd, and "
        f"this is {found}. Pass that state alone, such as a TrainState's opt_state, in the classes "
        "that tx.init gave it"
    )


def _is_of_an_optimizer(node: object) -> bool:
    return isinstance(node, tuple) and type(node).__module__.startswith(("optax.", "talweg."))


def _leaf(boxed: Any) -> int:
    return jax.tree.leaves(boxed)[0]


def _other_parameters(name: str | None) -> ValueError:
    cause = f"it has {name}, which params lacks" if name else "it has another number of them"
    return ValueError(f"the optimiser's state is not for these parameters: {cause}")
