"""A recipe as a `torch.optim.Optimizer`: groups, hooks and saving, and no arithmetic."""

import copy
import operator
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from talweg._config import convert
from talweg._warnings import warn
from talweg.engine import averages, report
from talweg.engine.diagnostics import Diagnostics, not_asked_for
from talweg.engine.parameters import Hints, Parameter, listed
from talweg.recipe import Recipe
from talweg.recipe.recipe import as_recipe
from talweg.rules import Rule
from talweg.torch import (
    _checkpoint,
    _internals,
    _loss_scaling,
    _modes,
    _parameters,
    _pickling,
    _reports,
    _saved_routing,
)
from talweg.torch._distributed import shards
from talweg.torch._distributed.collectives import find_ddp, world_size
from talweg.torch._groups import GivenGroup
from talweg.torch._in_backward import refusals, tied_heads
from talweg.torch._in_backward.hooks import BackwardHooks
from talweg.torch._step import tensors
from talweg.torch._step.executor import Executor
from talweg.torch._step.step_counter import StepCounter
from talweg.torch._training import Training

_Hooks = OrderedDict[int, Callable[..., Any]]
_GRAD = operator.attrgetter("grad")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a recipe, in fused kernels where it can.

    Args:
        params: A model, or its parameters or groups as torch's optimisers take them. Give the model
            if you can: overrides go by names, and the layers' types say what each parameter is.
        recipe: A recipe or a bare rule. A group may change any argument of its rule.
        groups: If `params` is a model, the groups to train, as torch's optimisers take them.
        layouts: What each axis of a parameter means, by name pattern, where talweg does not find it
            by itself. `{"bank": "bio"}` says a batch of matrices, their inputs and their outputs.
        roles: What a matrix is, by name pattern: "hidden", "embedding", "head" or "vector".
        diagnostics: Measure what `diagnostics()` gives, and have the warning of a skipped step name
            the parameter whose gradient was not finite.
        in_backward: Update the parameters during `backward()` and free their gradients, which saves
            memory. `step()` does the rest. It rules out clipping, a `GradScaler` and other ranks.
        fused: If False, every parameter is updated by ordinary torch operations, and no kernel is
            compiled.
        process_group: Ranks that hold the same parameters and get the same gradients. A matrix
            rule's work and state are divided among them. A DDP model brings its own.

    Examples:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = tw.torch.Optimizer(model, tw.AdamW(lr=0.01))
        >>> for batch in torch.randn(3, 16, 4):
        ...     optimizer.zero_grad()
        ...     model(batch).square().mean().backward()
        ...     optimizer.step()
        >>> optimizer.stats()
        {'step': 3, 'lr': 0.01, 'grad_norm': None, 'skipped': 0, 'root_failures': 0}
    """

    _request: "Request | None"
    _backward_hooks: BackwardHooks | None
    _tied_heads: list[nn.Linear]
    _model: Callable[[], nn.Module | None]

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        recipe: Recipe | Rule,
        *,
        groups: Iterable[dict[str, Any]] | None = None,
        layouts: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        diagnostics: bool = False,
        in_backward: bool = False,
        fused: bool = True,
        process_group: Any = None,
    ) -> None:
        ddp = find_ddp(params)
        process_group = ddp.process_group if ddp and process_group is None else process_group
        self._start(Training(as_recipe(recipe), Hints.of(layouts, roles), fused, process_group))
        self._training.diagnose = convert(diagnostics, bool, "diagnostics")
        if convert(in_backward, bool, "in_backward"):  # before any state is made or divided
            refusals.check_recipe(self.recipe)
            refusals.check_alone(process_group, ())
        if isinstance(params, nn.Module):
            self._tied_heads, self._model = tied_heads.find(params), weakref.ref(params)
            self._training.added = dict(_parameters.of_model(params))
            params = list(self._training.added) if groups is None else groups
        elif groups is not None:
            raise TypeError("groups= goes with a model: Optimizer(model, recipe, groups=groups)")
        if isinstance(params, set | frozenset):
            raise TypeError("parameters must come in a fixed order, which a set does not have")
        super().__init__(params, dict(self._training.rules.defaults))
        _warn_of_ungrouped(self._training.added, self.param_groups)
        self._executor_if_sure()
        self._training.stamp(self.param_groups)
        self.in_backward = in_backward

    @property
    def recipe(self) -> Recipe:
        """The recipe as it was given. `param_groups` has the settings that are now in force."""
        return self._training.recipe

    @property
    def in_backward(self) -> bool:
        """Whether `backward()` updates the parameters. It may be set between steps."""
        return self._backward_hooks is not None

    @in_backward.setter
    def in_backward(self, wanted: bool) -> None:
        if convert(wanted, bool, "in_backward") == self.in_backward:
            return
        if hooks := self._backward_hooks:
            hooks.close("turning it off")
            hooks.remove()
            self._backward_hooks = None
            return
        refusals.check_recipe(self.recipe)
        params = (param for group in self.param_groups for param in group["params"])
        refusals.check_alone(self._training.process_group, params)
        self._backward_hooks = BackwardHooks(self, self._tied_heads)

    def accumulating(self) -> AbstractContextManager[None]:
        """A context in which `backward()` only adds to the gradients, even with `in_backward`."""
        return self._backward_hooks.accumulating() if self._backward_hooks else nullcontext()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A context in which the parameters hold their averages, to be evaluated or exported.

        The weights always come back as they were. The optimiser refuses to step, save or load in
        between. In a distributed run, every rank must enter it.
        """
        if not self.recipe.averages:
            raise averages.none_kept()
        if (counter := self._training.counter).is_swapped:
            yield
            return
        counter.check_whole()
        self._close_step("averaged()")
        executor = self._executor()
        counter.settle()
        if self._model() is None and any(map(shards.is_sharded, executor.params)):
            warn(
                "FSDP2 keeps gathered weights after a forward pass, and would go on using those. "
                "Build the optimiser from the model, or call reshard() on each sharded module "
                "before averaged() and again before its end"
            )
        self._drop_copies_of_weights()
        with executor.averaged():
            counter.is_swapped = True
            try:
                yield
            finally:
                counter.is_swapped = False
                self._drop_copies_of_weights()

    def _drop_copies_of_weights(self) -> None:
        torch.clear_autocast_cache()
        if (model := self._model()) is not None:
            shards.reshard(model)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as any torch optimiser does.

        Args:
            set_to_none: Drop them in place of filling them with zeros. A parameter whose gradient
                is None stands still in a step, with its state.
        """
        if self._backward_hooks and not self._training.counter.damage:
            self._close_step("zero_grad()")
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step: clip the gradients, skip if they are not finite, update, and prune.

        Which of these happen is up to the recipe. If it raises, nothing has changed, unless the
        error says "partly applied" or `in_backward` is on.

        Args:
            closure: A function that computes the gradients. It is called once, before the step, and
                its result is returned.
        """
        # torch's wrapper costs a small model a tenth of its step, so it runs only where it matters.
        if not (torch.compiler.is_compiling() or _internals.is_watched(self)):
            return self._step(closure)
        return self._watched_step() if closure is None else self._watched_step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it in any case

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        _modes.refuse_graph_capture()
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.set_grad_enabled(False):
            if self._backward_hooks:
                self._finish_backward(self._backward_hooks)
            elif "found_inf" not in vars(self):
                self._apply_gradients(overflowed=None)
            else:
                with _loss_scaling.unscaled(self) as overflowed:
                    self._apply_gradients(overflowed)
        return loss

    _watched_step = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(_step))

    def _apply_gradients(self, overflowed: Tensor | None) -> None:
        request, self._request, training = self._request, None, self._training
        if request is None:
            self._check_plain_step()
        executor = self._executor()
        training.check_steppable(self.param_groups)
        try:
            norm = executor.step(
                map(_GRAD, executor.params),
                training.rules.rule,
                training.counter,
                measure=request is not None,
                diagnose=training.diagnose,
                clipped_norm=request.clipped_norm if request else None,
                overflowed=overflowed,
            )
        finally:
            training.stamp(self.param_groups)
        if request:
            request.norm = norm

    def _finish_backward(self, hooks: BackwardHooks) -> None:
        if "found_inf" in vars(self):
            hooks.refuse(refusals.SCALER)
        if self._request is None:
            self._check_plain_step()
        norm = hooks.finish()
        if self._request:
            self._request.norm = norm

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a `GradScaler` may leave it to `step` to unscale the gradients.

        It may not if a subclass has its own `step`, which would then see scaled gradients.
        """
        if self._backward_hooks and refusals.is_scaler_asking():
            self._backward_hooks.refuse(refusals.SCALER)
        allowed = vars(self).get("_takes_the_scale", type(self).step is Optimizer.step)
        return allowed and _loss_scaling.can_take_the_scale(self)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, allowed: bool) -> None:
        self._takes_the_scale = allowed

    def stats(self) -> dict[str, Any]:
        """The run's figures so far, as Python numbers.

        - `step` is the number of steps that were applied, and `skipped` of those that were not.
        - `lr` is the last step's rate, with the schedule applied.
        - `grad_norm` is the last norm before clipping, or None if nothing measured it.
        - `root_failures` counts the inverse roots and eigenbases that needed a fallback.
        - `sparsity` and `sparsity_by_tensor` are there if the recipe prunes.
        - `run` has the numbers that a rule keeps for the whole run, such as Prodigy's rate.
        """
        return _reports.stats(self._training, self._executor())

    def diagnostics(self) -> Diagnostics:
        """By name, each parameter's `grad_rms`, `update_rms` and `weight_rms` in the last step."""
        if not self._training.diagnose:
            raise not_asked_for("talweg.torch.Optimizer")
        counter = self._training.counter
        counter.settle()
        return counter.measurements.read() if counter.measurements else {}

    def explain(self) -> report.Explanation:
        """A table of each parameter's role, rule, numbers, blocks, state and execution path."""
        return _reports.explain(self._training, self._executor(), self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start to train more parameters, such as layers that have just been unfrozen.

        Args:
            param_group: A dict of the "params", and of any arguments of the rule that differ for
                them.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, got {type(param_group).__name__}")
        self._close_step("add_param_group()")
        training = self._training
        group = training.rules.admit(param_group, len(self.param_groups))
        ties: dict[Tensor, Parameter] = {}
        if not isinstance(group["params"], Tensor | set):
            group["params"], ties = _without_ties(list(group["params"]))
        changed = {k: x for k, x in self.defaults.items() if x != training.rules.defaults.get(k, x)}
        group |= {k: x for k, x in changed.items() if k in group and k not in param_group}
        unset = self.defaults.keys() & self.recipe.rule.setting_types().keys() - group.keys()
        super().add_param_group(group)
        for key in unset:
            group.pop(key)  # a default in place of this group's schedule
        for param in group["params"]:
            training.added.setdefault(param, ties.get(param))
        table = training.parameters
        try:
            if table.described:  # otherwise more groups may follow, from the constructor
                self._executor_if_sure()
        except Exception:
            self.param_groups.pop()
            training.parameters, training.added = table, {}
            raise
        training.given.append(GivenGroup(param_group, group, self.recipe.rule.setting_types()))
        if self._backward_hooks:
            self._backward_hooks.follow_groups()

    def state_dict(self) -> dict[str, Any]:
        """The whole state. Where it is divided among ranks, all of them must call this."""
        self._training.counter.check_whole()
        self._close_step("state_dict()")
        # Accelerate saves and loads the optimiser before it shards the model. Any other caller may
        # want a template to load into, which needs every array.
        prepared = "accelerate" in dict(_modes.callers(2))
        executor = self._executor_if_sure() if prepared else self._executor()
        self._training.counter.settle()
        present, state = set(self._training.parameters.params), self.state
        # torch would fail on the state of a parameter that has left the groups.
        self.state = {k: x for k, x in state.items() if k in present or not isinstance(k, Tensor)}  # type: ignore[assignment]
        try:
            return _checkpoint.complete(super().state_dict(), self._training, executor)
        finally:
            self.state = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from saved state. If that does not fit, it is refused and nothing changes.

        Args:
            state_dict: What `state_dict()` gave, in talweg or in `torch.optim.Adam` or `AdamW`.
        """
        state_dict, training = dict(state_dict), self._training
        if training.counter.is_swapped:
            raise averages.while_swapped("load")
        for hook in self._before_load.values():
            state_dict = hook(self, state_dict) or state_dict
        training.read(self.param_groups, self.state)
        training.counter.settle()
        saved = _checkpoint.take_apart(state_dict, self.param_groups, training.rules)
        rules = training.rules.anew(saved.base_lr)
        rules.read(saved.groups)
        sources = [group for group in state_dict["param_groups"] for _ in group["params"]]
        table = _saved_routing.as_saved(
            training.parameters, rules, saved.described or (), saved.tables
        )
        entries = table.entries(rules, saved.tables)
        _checkpoint.check(saved, self.recipe, entries, sources)
        for position, entry in entries.items():
            _checkpoint.place_others(saved.tables[position], entry, table.params[position])
        _saved_routing.warn_of_differences(table, rules)

        for group, new in zip(self.param_groups, saved.groups, strict=True):
            group.update({k: x if k == "params" else copy.deepcopy(x) for k, x in new.items()})
        training.rules, training.parameters = rules, table
        training.counter = StepCounter(self.recipe, saved.counters, saved.run)
        training.stamp(self.param_groups)
        training.release()
        if self._backward_hooks:
            self._backward_hooks.reset()
        positions = {key for group in state_dict["param_groups"] for key in group["params"]}
        others = {key: x for key, x in state_dict["state"].items() if key not in positions}
        borrowed = self._replace_state(saved.tables, others)
        if not training.waits_for_sharding(self.state):
            training.rebuild(self.param_groups, self.state, borrowed)
        for after in self._after_load.values():
            after(self)

    def _replace_state(self, tables: list[dict[str, Any]], others: dict[Any, Any]) -> set[int]:
        """Put saved state in place of ours, and return the ids of the tensors to be copied.

        A tensor that is ours already, as when Accelerate saves and loads at once, stays.
        """
        borrowed, params = set(), self._training.parameters.params
        for param, table in zip(params, tables, strict=True):
            for key, x in table.items():
                live = self.state.get(param, {}).get(key)
                if type(x) is type(live) is Tensor and tensors.same_memory(x, live):
                    table[key] = live
                else:
                    borrowed.add(id(x))
        self.state.clear()
        self.state.update(
            others | {x: table for x, table in zip(params, tables, strict=True) if table}
        )
        return borrowed

    def register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Have a function called before state is loaded, as in any torch optimiser.

        Args:
            hook: Called as `hook(optimizer, state_dict)`. It may return another dict to load.
            prepend: Call it before the hooks that are already registered.
        """
        return _add_hook(self._before_load, hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Have a function called after state is loaded, as in any torch optimiser.

        Args:
            hook: Called as `hook(optimizer)`.
            prepend: Call it before the hooks that are already registered.
        """
        return _add_hook(self._after_load, hook, prepend)

    def __getstate__(self) -> dict[str, Any]:
        self._training.counter.check_whole()
        self._close_step("a copy or a pickle")
        self._training.read(self.param_groups, self.state)
        record = _pickling.to_record(self._training, self.in_backward)
        state = defaultdict(dict, {key: _checkpoint.compact(x) for key, x in self.state.items()})
        return super().__getstate__() | {"state": state, "talweg": record}

    def __setstate__(self, state: dict[str, Any], process_group: Any = None) -> None:
        state = dict(state)
        record = (
            _pickling.record_of_format_1(state) if "_books" in state else state.pop("talweg", None)
        )
        super().__setstate__(state)
        if record:
            self._start(_pickling.from_record(record, process_group))
            self._training.read(self.param_groups, self.state)
            self._training.stamp(self.param_groups)
            if record.get("in_backward"):  # its first backward pass checks the circumstances
                self._backward_hooks = BackwardHooks(self, ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy stays in the process group, which cannot be copied."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)
        Optimizer.__setstate__(twin, state, self._training.process_group)
        return twin

    def _start(self, training: Training) -> None:
        self._training, self._request = training, None
        self._backward_hooks, self._tied_heads, self._model = None, [], lambda: None
        # torch keeps these hooks where only its own `load_state_dict` may read them.
        self._before_load: _Hooks = OrderedDict()
        self._after_load: _Hooks = OrderedDict()

    def _close_step(self, caller: str) -> None:
        if self._backward_hooks:
            self._backward_hooks.close(caller)

    def _executor(self) -> Executor:
        return self._training.executor(self.param_groups, self.state)

    def _executor_if_sure(self) -> Executor | None:
        """The executor, or None if the parameters may yet be sharded and so get no state now."""
        self._training.read(self.param_groups, self.state)
        return None if self._training.waits_for_sharding(self.state) else self._executor()

    def _pruned(self) -> dict[str, Tensor]:
        return self._executor().pruned

    def _check_plain_step(self) -> None:
        recipe, warned = self.recipe, self._training.compilation.warned
        if recipe.clip and recipe.clip.per_replica and world_size() > 1:
            raise ValueError(
                "Clip(per_replica=True) needs each replica's own gradient, but an optimiser is "
                "given their average. Use talweg.torch.train_step, or clip after the average"
            )
        if recipe.schedule and "scheduler" not in warned:
            moved = (g["lr"] != g.get("initial_lr", g["lr"]) for g in self.param_groups)
            if any(moved):
                warned.add("scheduler")
                warnings.warn(
                    "a torch scheduler is changing the rate, and the recipe's schedule multiplies "
                    "it again; keep only one of them, unless that is meant",
                    stacklevel=2,
                )


class Request:
    """How a train step asks `Optimizer.step` to measure the gradient's norm, which lands in `norm`.

    If the train step has clipped each replica's gradient itself, it sets `clipped_norm` to the norm
    of their unclipped average, and the optimiser does not clip again.
    """

    def __init__(self) -> None:
        self.clipped_norm: Tensor | None = None
        self.norm: Any = None


def _warn_of_ungrouped(known: Mapping[Tensor, Parameter | None], groups: list[Any]) -> None:
    grouped = {param for group in groups for param in group["params"]}
    if left := [p.name for x, p in known.items() if p and x.requires_grad and x not in grouped]:
        warnings.warn(f"no group has {listed(left)}, which will not be trained", stacklevel=3)


def _without_ties(members: list[Any]) -> tuple[list[Any], dict[Tensor, Parameter]]:
    """Each tensor once, and the descriptions of those that were named twice."""
    described = _parameters.of_named(member for member in members if isinstance(member, tuple))
    first: dict[int, Any] = {}
    for member in members:
        first.setdefault(id(member[1] if isinstance(member, tuple) else member), member)
    return list(first.values()), {x: found for x, found in described.items() if found.names[1:]}


def _add_hook(hooks: _Hooks, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle
