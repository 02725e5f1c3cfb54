"""What follows from an optimiser's `param_groups` and `state`, kept up to date with them.

Those two are the truth, and anyone may change them between steps. Everything here is a cache of
them, apart from the run's counters.
"""

import gc
import operator
from collections.abc import Container, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from talweg.engine.parameters import Hints, Parameter
from talweg.engine.plan import Entry, Plan
from talweg.engine.state import OWN_ARRAYS
from talweg.recipe import Recipe, foreign
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import Collectives, is_distributed
from talweg.torch._groups import STEP, GivenGroup, Group, GroupRules
from talweg.torch._parameter_table import ParameterTable
from talweg.torch._step.batching import Compilation
from talweg.torch._step.executor import Executor
from talweg.torch._step.state import ParameterState, check_table, slots_in
from talweg.torch._step.step_counter import StepCounter
from talweg.torch._step.tensors import is_allocated

States: TypeAlias = MutableMapping[Any, Any]


class Training:
    """The rules, the parameters and the executor for the groups and the state as they are now."""

    def __init__(self, recipe: Recipe, hints: Hints, fused: bool, process_group: Any) -> None:
        self.recipe, self.hints, self.process_group = recipe, hints, process_group
        self.rules, self.parameters = GroupRules(recipe), ParameterTable(recipe, hints)
        self.counter, self.compilation = StepCounter(recipe), Compilation(fused)
        self.diagnose = False
        self.owners: dict[str, int] = {}
        """By name, the rank that holds each state that is divided."""
        self.added: dict[Tensor, Parameter | None] = {}
        """The tensors that have been added since the last look, and what is known of them."""
        self.given: list[GivenGroup] = []
        self.positions: list[int] = []
        """Where each of the executor's parameters is among those of all groups."""
        self._executor: Executor | None = None
        self._structures: object = None
        self._seen: list[Any] = []
        self._frozen: list[Tensor] = []
        self._on_meta: list[Tensor] = []
        self._shapes: dict[int, torch.Size] = {}
        self._masks: dict[int, tuple[int, Tensor]] = {}
        self._stamp: int | None = None
        self._regrouped = False
        self._absent: set[int] = set()

    def read(self, groups: Sequence[Group], state: States) -> None:
        """Take in the groups' settings and members."""
        for given in self.given:
            given.pass_on_changes()
        self.rules.read(groups)
        if not self.parameters.lists(groups):
            self.parameters = self.parameters.updated(groups, self.added)
            self._absent -= {self.parameters.places.get(param) for param in self.added}
            if not self.added:  # the caller's dicts no longer describe the groups
                self.given = []
            self._forget_departed(state)
            self.added, self._regrouped, self._structures = {}, self._stamp is not None, None

    def executor(self, groups: Sequence[Group], state: States) -> Executor:
        self.read(groups, state)
        executor = self._executor
        if (
            executor is None
            or self._structures != self.rules.structures
            or (self._frozen and any(param.grad is not None for param in self._frozen))
            or not executor.still_fits()
            or not self._is_shown_in(executor, state)
        ):
            del executor  # or its state would stay in memory beside the new one's
            return self.rebuild(groups, state)
        return executor

    def waits_for_sharding(self, state: States) -> bool:
        """Whether the state is left for the first step to make: a rank may have no room for it all.

        Each parameter then gets its count alone. An empty `state` would have
        `torch.distributed.checkpoint` take a step to fill it.
        """
        params = self.parameters.params
        if self._executor or self.process_group or any(map(shards.is_sharded, params)):
            return False
        tables = [state.get(param, {}) for param in params]
        if not is_distributed() or any(x.keys() - {"step"} or x.get("step") for x in tables):
            return False
        for position in self.parameters.entries(self.rules, tables):
            state[params[position]] = {"step": torch.zeros((), dtype=torch.int64, device="cpu")}
        return True

    def rebuild(
        self, groups: Sequence[Group], state: States, borrowed: Container[int] = ()
    ) -> Executor:
        """A new executor, which takes over what is in `state` and completes it."""
        self.counter.settle()
        everyone = self.parameters.params
        entries = self.parameters.entries(self.rules, [state.get(param, {}) for param in everyone])
        params = [everyone[position] for position in entries]
        places = [self.parameters.places[param] for param in params]
        tables = [state.get(param, {}) for param in params]
        for param, entry, table in zip(params, entries.values(), tables, strict=True):
            self._reconcile(param, entry, table)
        self.rules.ignored.watch(entries.values(), self.rules.rules)
        self.release()
        with torch.inference_mode(False), torch.no_grad():
            executor = Executor(
                Plan(self.recipe, list(entries.values())),
                params,
                tables,
                self.compilation,
                collectives=Collectives.find(self.process_group, params),
                owners=self.owners,
                borrowed=borrowed,
            )
        state.update(zip(params, tables, strict=True))
        self.owners |= {executor.plan.entries[i].name: x for i, x in executor.owners.items()}
        self._shapes |= {place: x.shape for place, x in zip(places, params, strict=True)}
        rows = zip(places, params, tables, strict=True)
        self._masks = {place: (id(x), own["mask"]) for place, x, own in rows if "mask" in own}
        self._frozen = [x for position, x in enumerate(everyone) if position not in entries]
        self._on_meta = [param for param in params if param.is_meta]
        self._executor, self._structures = executor, self.rules.structures
        self.positions, self._seen = list(entries), _contents(state)
        if not self._regrouped and (stamps := self._other_stamps(groups)):
            self.counter.move_to(max(stamps))  # a wrapper has loaded the state and the groups
            self.stamp(groups)
        return executor

    def include_thawed(self) -> None:
        """Have the next executor take in thawed parameters, without waiting for their gradients."""
        if any(param.requires_grad for param in self._frozen):
            self._structures = None

    def release(self) -> None:
        """Let go of the state's tensors."""
        self._executor, self._seen = None, []

    def check_steppable(self, groups: Sequence[Group]) -> None:
        if any(param.grad is None for param in self._on_meta):
            raise ValueError(
                "the optimiser's parameters are on the meta device, so a step would do nothing. "
                "to_empty and load_state_dict(assign=True) give a model new ones: build the "
                "optimiser after them"
            )
        if self._regrouped and (self._other_stamps(groups) or self._absent & self._present()):
            raise ValueError(
                f"a parameter group is back after missing a step, as when DeepSpeed's ZeRO steps "
                f"one group at a time. The recipe's {self.rules.spanning} needs every group in "
                "every step: leave it to the trainer, or set resting groups' gradients to None"
            )

    def stamp(self, groups: Sequence[Group]) -> None:
        """Note the run's step in the groups, where wrappers save it and an absence shows."""
        if self._regrouped:
            self._absent = set(self.parameters.places.values()) - self._present()
        self._regrouped = False
        if self._stamp is not None or self.rules.spanning:
            self._stamp = step = self.counter.step
            for group in groups:
                group[STEP] = step

    def _forget_departed(self, state: States) -> None:
        """Free the unused state of tensors that have left, and remember those that may return."""
        places, present = self.parameters.places, set(self.parameters.params)
        taken = self._present()
        for param in places.keys() - present:
            if param in state and _is_unused(state[param]):
                del state[param]
                self._shapes.pop(places[param], None)
            if param not in state and (places[param] in taken or places[param] in self._shapes):
                del places[param]  # it was replaced, or else its state was deleted on purpose

    def _present(self) -> set[int]:
        return {self.parameters.places[param] for param in self.parameters.params}

    def _other_stamps(self, groups: Sequence[Group]) -> set[int]:
        return {group[STEP] for group in groups if group.get(STEP, self._stamp) != self._stamp}

    def _is_shown_in(self, executor: Executor, state: States) -> bool:
        """Whether `state` still holds the executor's tensors, whatever others keep beside them."""
        now = _contents(state)
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return True
        tables = [state.get(param, {}) for param in executor.params]
        for entry, table in zip(executor.plan.entries, tables, strict=True):
            foreign.take_over(table, entry.rule, entry.name)
        self._seen = _contents(state) if executor.state.is_shown_in(tables) else []
        return bool(self._seen)

    def _reconcile(self, param: Tensor, entry: Entry, table: ParameterState) -> None:
        """Raise unless the table can serve the entry, and give it back a mask that it has lost."""
        foreign.take_over(table, entry.rule, entry.name)
        place = self.parameters.places[param]
        shape, was = entry.parameter.shape, tuple(self._shapes.get(place, entry.parameter.shape))
        try:
            check_table(entry, table)
        except ValueError:
            if shape == was:
                raise
            if int(table.get("step", 0)):
                raise ValueError(
                    f"{entry.name} had shape {was} and now has {shape}, which its state does not "
                    "fit; delete that from optimizer.state to start it afresh"
                ) from None
            for key in (*slots_in(entry, table), *OWN_ARRAYS):  # they have not been used yet
                table.pop(key, None)
        if entry.pruned and "mask" not in table and place in self._masks:
            # A mask that keeps nothing is chosen again by the next step.
            empty = torch.zeros((), dtype=torch.bool, device="cpu").expand(shape)
            owner, mask = self._masks[place]
            table["mask"] = mask if (owner, was) == (id(param), shape) else empty


def _is_unused(table: ParameterState) -> bool:
    arrays = (x for key, x in table.items() if key != "mask")
    return all(type(x) is Tensor and is_allocated(x) and (x.is_meta or not x.any()) for x in arrays)


def _contents(state: States) -> list[Any]:
    """The keys and all their tables' values, twice as fast as a loop would find them."""
    return [*state, *gc.get_referents(*state.values())]
