"""A recipe as a `torch.optim.Optimizer`."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from talweg.engine import report
from talweg.engine.parameters import Parameter
from talweg.engine.tally import Tally
from talweg.ops.torch import xp
from talweg.recipe import Recipe
from talweg.recipe.recipe import as_recipe
from talweg.rules import Rule
from talweg.torch import checkpoint, internals, loss_scaling, modes, parameters
from talweg.torch.books import Books
from talweg.torch.groups import Groups, plain_settings
from talweg.torch.ledger import Found
from talweg.torch.roster import Roster
from talweg.torch.run import MAIN, Run
from talweg.torch.team import Team, find_ddp, world_size

_Hooks = OrderedDict[int, Callable[..., Any]]


class Optimizer(torch.optim.Optimizer):
    """Runs a recipe on torch parameters, in fused kernels where it can.

    Args:
        params: A model, or its parameters or groups as torch's optimisers take them. Overrides,
            layouts and the default routing go by names, so give the model or named parameters.
        recipe: A recipe or a bare rule. A group may change any argument of its rule.
        layouts: The meaning of each axis, by name pattern, where it is not torch's usual one.
        fused: False makes every parameter take the eager path.
        process_group: Ranks that hold the same parameters and get the same gradients. A matrix
            rule's work and state are divided among them. A DDP model brings its own.
    """

    _request: "Request | None"

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        recipe: Recipe | Rule,
        *,
        layouts: Mapping[str, str] | None = None,
        fused: bool = True,
        process_group: Any = None,
    ) -> None:
        self._groups = Groups(as_recipe(recipe))
        self._layouts, self._fused = dict(layouts or {}), fused
        ddp = find_ddp(params)
        self._process_group = ddp.process_group if ddp and process_group is None else process_group
        self._known: dict[Tensor, Parameter] = {}
        if isinstance(params, nn.Module):
            self._known = parameters.of_model(params)
            params = list(self._known)
        elif isinstance(params, set | frozenset):
            raise TypeError("parameters must come in a fixed order, which a set does not have")
        self._forget()
        super().__init__(params, dict(self._groups.defaults))
        self._prepare()
        first = Tally(lr=self._groups.rate(MAIN, 0))
        self._books = Books(first, self.recipe.guarded)

    @property
    def recipe(self) -> Recipe:
        """The recipe as it was given. `param_groups` has the settings that are now in force."""
        return self._groups.recipe

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip, guard, update and prune. If it raises, nothing has changed."""
        # torch's wrapper costs a small model a tenth of its step, so it runs only where it matters.
        if not (torch.compiler.is_compiling() or internals.is_watched(self)):
            return self._step(closure)
        return self._watched_step() if closure is None else self._watched_step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it in any case

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        modes.refuse_graph_capture()
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.set_grad_enabled(False):
            if "found_inf" not in vars(self):
                self._apply_gradients(overflowed=None)
            else:
                with loss_scaling.unscaled(self) as overflowed:
                    self._apply_gradients(overflowed)
        return loss

    def _apply_gradients(self, overflowed: Tensor | None) -> None:
        request, self._request = self._request, None
        if request is None:
            self._check_plain_step()
        run, clipped_norm = self._prepare(), request.clipped_norm if request else None
        with modes.without_autocast(run.device_types):
            norm = run.step(self._books, bool(request), clipped_norm, overflowed)
        if request:
            request.norm = norm

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """What `GradScaler` asks. A subclass's own `step` would see scaled gradients."""
        allowed = vars(self).get("_takes_the_scale", type(self).step is Optimizer.step)
        return allowed and loss_scaling.can_take_the_scale(self)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, allowed: bool) -> None:
        self._takes_the_scale = allowed

    _watched_step = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(_step))

    def stats(self) -> dict[str, Any]:
        """`step`, `lr`, `grad_norm`, `skipped` and `root_failures`, and the sparsity if any."""
        run = self._prepare()
        sizes = {entry.name: entry.parameter.layout.size for _, entry in run.plan.pruned()}
        return self._books.settle().stats() | report.sparsity_stats(run.kept(), sizes)

    def explain(self) -> report.Explanation:
        """A table of each parameter's rule, layout, blocks, state bytes and execution path."""
        run = self._prepare()
        with torch.no_grad():
            paths = run.paths(self._books.settle().step)
        accelerated = map(xp.on_accelerator, run.params)
        return report.explain(run.plan.entries, paths, accelerated, run.kept(), run.held_bytes())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, got {type(param_group).__name__}")
        table, rule = self._groups.admit(param_group)
        if not isinstance(table["params"], Tensor | set):
            table["params"] = self._without_ties(list(table["params"]))
        super().add_param_group(table)
        for key in self.defaults.keys() - plain_settings(rule).keys():
            table.pop(key)  # a default in place of this group's schedule
        self._groups.add(rule)
        try:
            if self._run:
                self._prepare()
        except Exception:
            self.param_groups.pop()
            self._groups.remove_last()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The whole state. Where it is divided among ranks, all of them must call this."""
        run, tally = self._prepare(), self._books.settle()
        return checkpoint.complete(super().state_dict(), run, self._positions, tally, self._groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from talweg's state, or from that of `torch.optim.Adam` or `AdamW`.

        State that does not fit is refused, and the optimiser stays as it was.
        """
        state_dict = dict(state_dict)
        for hook in self._before_load.values():
            state_dict = hook(self, state_dict) or state_dict
        self._prepare()
        self._books.settle()
        saved = checkpoint.take_apart(state_dict, self.param_groups, self._groups)
        groups = self._groups.copy(saved.base_lr)
        groups.read(saved.tables)
        roster = self._roster
        entries = {at: roster.entry(at, groups) for at in _trained(roster.params, saved.states)}
        sources = [table for table in state_dict["param_groups"] for _ in table["params"]]
        checkpoint.check(saved, entries, sources)
        self._start(groups, roster, saved.states, copy=True)
        for table, new in zip(self.param_groups, saved.tables, strict=True):
            table.update({k: x if k == "params" else copy.deepcopy(x) for k, x in new.items()})
        self._books = Books(saved.tally, self.recipe.guarded)
        for after in self._after_load.values():
            after(self)

    def register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        return _add_hook(self._before_load, hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        return _add_hook(self._after_load, hook, prepend)

    def __getstate__(self) -> dict[str, Any]:
        self._books.settle()
        kept = ("_groups", "_layouts", "_fused", "_process_group", "_known", "_books", "_roster")
        return super().__getstate__() | {key: getattr(self, key) for key in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_run" not in vars(self):
            self._forget()
        super().__setstate__(state)

    def _pruned(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each pruned weight and its mask, by name."""
        run = self._prepare()
        weights = {entry.name: run.params[index] for index, entry in run.plan.pruned()}
        return {name: (x, self.state[x]["mask"]) for name, x in weights.items()}

    def _forget(self) -> None:
        self._roster: Any = None
        self._run: Any = None
        self._request = None
        self._warned: set[str] = set()
        # torch keeps these hooks where only its own `load_state_dict` may read them.
        self._before_load: _Hooks = OrderedDict()
        self._after_load: _Hooks = OrderedDict()

    def _prepare(self) -> Run:
        """The run for the parameters, the settings and the state as they are now."""
        self._groups.read(self.param_groups)
        roster, run = self._roster, self._run
        if roster is None or not roster.lists(self.param_groups):
            known = self._known | (roster.handed_to(self.param_groups) if roster else {})
            roster, run = Roster(self.recipe, self.param_groups, known, self._layouts), None
        if (
            run is None
            or self._structure != self._groups.structure
            or (self._frozen and any(param.grad is not None for param in self._frozen))
            or not run.suits(self.state)
        ):
            if self._run:
                self._books.settle()
            self._start(self._groups, roster, [self.state.get(p, {}) for p in roster.params])
        return self._run

    def _start(
        self, groups: Groups, roster: Roster, found: Sequence[Found], copy: bool = False
    ) -> None:
        """Build a run, and switch to it once nothing more can fail."""
        positions = _trained(roster.params, found)
        params = [roster.params[position] for position in positions]
        with torch.inference_mode(False), torch.no_grad():
            run = Run(
                groups,
                [roster.entry(position, groups) for position in positions],
                params,
                [found[position] for position in positions],
                team=Team.find(self._process_group, params),
                owners=self._run.owners_by_name() if self._run else {},
                fused=self._fused,
                copy=copy,
                warned=self._warned,
            )
        self._groups, self._roster, self._run, self._positions = groups, roster, run, positions
        self._structure = groups.structure
        self._known = roster.handed_to(self.param_groups)
        self.state = defaultdict(dict, zip(params, map(dict, run.ledger.tables), strict=True))
        self._frozen = [param for param in roster.params if param not in self.state]

    def _without_ties(self, members: list[Any]) -> list[Any]:
        """Each tensor once. One that was named twice keeps both names."""
        named = [member for member in members if isinstance(member, tuple)]
        for tensor, parameter in parameters.of_named(named).items():
            if len(parameter.names) > 1:
                self._known.setdefault(tensor, parameter)
        first: dict[int, Any] = {}
        for member in members:
            first.setdefault(id(member[1] if isinstance(member, tuple) else member), member)
        return list(first.values())

    def _check_plain_step(self) -> None:
        recipe = self.recipe
        if recipe.clip and recipe.clip.per_replica and world_size() > 1:
            raise ValueError(
                "Clip(per_replica=True) needs each replica's own gradient, but an optimiser is "
                "given their average. Use talweg.torch.train_step, or clip after the average"
            )
        if recipe.schedule and "scheduler" not in self._warned:
            moved = (g["lr"] != g.get("initial_lr", g["lr"]) for g in self.param_groups)
            if any(moved):
                self._warned.add("scheduler")
                warnings.warn(
                    "a torch scheduler is changing the rate, and the recipe's schedule multiplies "
                    "it again; keep only one of them, unless that is meant",
                    stacklevel=2,
                )


def _add_hook(hooks: _Hooks, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle


class Request:
    """A train step's note to `Optimizer.step`, which answers with the gradient's `norm`."""

    def __init__(self, clipped_norm: Tensor | None) -> None:
        self.clipped_norm = clipped_norm
        self.norm: Any = None


def _trained(params: Sequence[Tensor], found: Sequence[Found]) -> list[int]:
    """A frozen parameter has no state until it gets a gradient."""
    return [i for i, p in enumerate(params) if p.requires_grad or found[i] or p.grad is not None]
