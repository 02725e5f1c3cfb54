"""Finds where an optax state keeps what, as indices into the list of its leaves."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from talweg.engine.counters import Counters
from talweg.jax import _state, _upgrade
from talweg.jax._names import in_order, name_of
from talweg.jax._state import PrunerState, State
from talweg.jax._tree import PyTree
from talweg.layout import View
from talweg.snapshot import native

_STEP_COUNTS = ("count", "gradient_step")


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
        unknown: The paths of any other arrays.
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
        self.unknown: list[str] = []
        self.pruner_counts: list[int] = []
        self.has_talweg = False
        indices = structure.unflatten(range(len(leaves)))
        nodes = jax.tree.leaves_with_path(indices, is_leaf=_is_known)
        for path, node in (pair for pair in nodes if not isinstance(pair[1], PrunerState)):
            if isinstance(node, State):
                self._add_optimizer(node)
            elif _upgrade.is_format1(node):
                raise ValueError("this state is of format 1: pass it through talweg.jax.upgrade")
            elif _is_known(node):
                self._add_native(node)
            else:
                self._add_other(path, node)
        if not self.holdings:
            kind = native.STATELESS
            self.holdings = {name: Holding(kind.rule, kind=kind) for name in names}
        for _, node in (pair for pair in nodes if isinstance(pair[1], PrunerState)):
            self._add_pruner(node.pruning)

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

    def _add_other(self, path: tuple[Any, ...], leaf: int) -> None:
        fields = [getattr(key, "name", None) for key in path]
        last = next((x for x in reversed(fields) if x != "value"), None)
        if last in _STEP_COUNTS:
            self.steps.append(leaf)
        elif last == "mini_step":
            self.accumulating.append(leaf)
        elif self._shapes[leaf] and "acc_grads" not in fields:
            self.unknown.append(jax.tree_util.keystr(path))

    def _claim(self, name: str, holding: Holding) -> None:
        if name not in self._names:
            raise _other_parameters(name)
        if self.holdings.setdefault(name, holding) is not holding:
            raise ValueError(
                f"two optimisers in this state keep slots for {name}, and a snapshot has one"
            )


def _is_known(node: object) -> bool:
    is_optax = type(node).__module__.startswith("optax.") and type(node).__name__ in native.OPTAX
    is_ours = isinstance(node, State | PrunerState)
    return is_optax or is_ours or (isinstance(node, tuple) and _upgrade.is_format1(node))


def _leaf(boxed: Any) -> int:
    return jax.tree.leaves(boxed)[0]


def _other_parameters(name: str | None) -> ValueError:
    cause = f"it has {name}, which params lacks" if name else "it has another number of them"
    return ValueError(f"the optimiser's state is not for these parameters: {cause}")
