"""Who runs in a race: talweg's rules and recipes, and torch optimiser classes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import torch

from talweg._config import suggest
from talweg.race import settings
from talweg.race.loading import load_object
from talweg.race.steppers import Stepper, TalwegStepper, TorchStepper
from talweg.recipe import Recipe, load
from talweg.recipe.recipe import as_recipe
from talweg.rules import Rule

BASELINE = "torch-adamw"
RECIPE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

Factory: TypeAlias = Callable[..., torch.optim.Optimizer]
EntrantSpec: TypeAlias = str | Path | Rule | Recipe | Factory


@dataclass(frozen=True)
class RecipeEntrant:
    """A recipe. One that is not `as_written` follows the race's schedule."""

    name: str
    recipe: Recipe
    as_written: bool = False

    @property
    def lr(self) -> float | None:
        return _number(self.recipe.rule.lr)

    @property
    def momentum(self) -> float | None:
        return _momentum(vars(self.recipe.rule))

    def tuned(self, scale: float, momentum: float | None) -> Self:
        """With every rate multiplied by `scale`, and another momentum."""
        rule = _scaled(self.recipe.rule, scale)
        rule = replace(rule, **_set_momentum(vars(rule), momentum))
        overrides = dict(self.recipe.overrides or {})
        overrides |= {key: _scaled(x, scale) for key, x in self.recipe.replacements.items()}
        for key, table in self.recipe.tables.items():
            if "lr" in table:
                overrides[key] = {**table, "lr": table["lr"] * scale}
        return replace(self, recipe=replace(self.recipe, rule=rule, overrides=overrides))

    def recipe_for(self, steps: int) -> Recipe:
        """The recipe that repeats a run of this length."""
        if self.as_written:
            return self.recipe
        return replace(self.recipe, schedule=settings.schedule(steps))

    def stepper(self, model: torch.nn.Module, loss: Callable[..., torch.Tensor]) -> Stepper:
        return TalwegStepper(model, loss, self.recipe)


class Baseline(RecipeEntrant):
    """An AdamW recipe, run by torch's own fused optimiser."""

    def stepper(self, model: torch.nn.Module, loss: Callable[..., torch.Tensor]) -> Stepper:
        arguments = {k: vars(self.recipe.rule)[k] for k in ("lr", "betas", "eps", "weight_decay")}
        factory = functools.partial(torch.optim.AdamW, fused=True, **arguments)
        return TorchStepper(model, loss, factory)


@dataclass(frozen=True)
class ClassEntrant:
    """A torch optimiser class with its arguments bound, or a function that builds one."""

    name: str
    factory: functools.partial[torch.optim.Optimizer]
    as_written = False

    @property
    def lr(self) -> float | None:
        return _number(_defaults(self.factory).get("lr"))

    @property
    def momentum(self) -> float | None:
        return _momentum(_defaults(self.factory))

    def tuned(self, scale: float, momentum: float | None) -> Self:
        arguments = _set_momentum(_defaults(self.factory), momentum)
        if self.lr is not None:
            arguments["lr"] = self.lr * scale
        return replace(self, factory=functools.partial(self.factory, **arguments))

    def recipe_for(self, steps: int) -> None:
        """A class has no recipe."""

    def stepper(self, model: torch.nn.Module, loss: Callable[..., torch.Tensor]) -> Stepper:
        return TorchStepper(model, loss, self.factory)


Entrant: TypeAlias = RecipeEntrant | ClassEntrant


def line_up(entries: Iterable[EntrantSpec] | Mapping[str, EntrantSpec] | None) -> list[Entrant]:
    """The baseline, then the entries (by default the tuned rules), each under its own name."""
    if entries is None:
        entries = list(settings.TUNED)
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        entries = [entries]
    if isinstance(entries, Mapping):
        entrants = [replace(_entrant(entry), name=name) for name, entry in entries.items()]
    else:
        entrants = [_entrant(entry) for entry in entries if entry not in ("baseline", BASELINE)]
    named: dict[str, Entrant] = {BASELINE: Baseline(BASELINE, _clipped(settings.BASELINE))}
    for entrant in entrants:
        name, count = entrant.name, 1
        while name in named:
            count += 1
            name = f"{entrant.name} #{count}"
        named[name] = replace(entrant, name=name)
    return list(named.values())


def _entrant(entry: EntrantSpec) -> Entrant:
    if isinstance(entry, str | Path):
        return _named(str(entry))
    if isinstance(entry, Recipe):
        return RecipeEntrant(entry.rule.name, entry, as_written=True)
    if isinstance(entry, Rule):
        return RecipeEntrant(entry.name, _clipped(entry))
    maker = entry.func if isinstance(entry, functools.partial) else entry
    if isinstance(maker, type) and issubclass(maker, torch.optim.Optimizer):
        return ClassEntrant(f"{maker.__module__.partition('.')[0]}.{maker.__name__}", _bind(entry))
    if inspect.isfunction(maker):
        return ClassEntrant(maker.__name__, _bind(entry))
    raise ValueError(f"{entry!r:.80} is not a rule, a recipe or a torch.optim.Optimizer class")


def _named(text: str) -> Entrant:
    known = settings.UNTUNED | settings.TUNED
    if (name := text.lower()) in known or name in Rule._members:
        return RecipeEntrant(name, _clipped(known.get(name) or Rule._members[name]()))
    if name.endswith(RECIPE_SUFFIXES) or Path(text).is_file():
        return RecipeEntrant(Path(text).name, load(text), as_written=True)
    if ":" in text or "." in text:
        return replace(_entrant(load_object(text)), name=text.rpartition("/")[2])
    raise ValueError(
        f"{text!r} is not a rule, a recipe file or an optimiser class; "
        + suggest(text, Rule._members | known)
    )


def _clipped(entry: Rule | Recipe) -> Recipe:
    return replace(as_recipe(entry), clip=settings.CLIP)


def _bind(factory: Factory) -> functools.partial[torch.optim.Optimizer]:
    """With no weight decay, like the other entrants, and with a rate if it has none of its own."""
    bound = functools.partial(factory)
    defaults = _defaults(bound)
    arguments = {"weight_decay": 0.0} if "weight_decay" in defaults else {}
    if defaults.get("lr") is inspect.Parameter.empty:
        arguments["lr"] = 1e-3
    return functools.partial(bound, **arguments | bound.keywords)


def _scaled(rule: Rule, scale: float) -> Rule:
    return rule if scale == 1 else replace(rule, lr=rule.lr * scale)


def _defaults(factory: Factory) -> dict[str, Any]:
    return {key: p.default for key, p in inspect.signature(factory).parameters.items()}


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _momentum_key(arguments: Mapping[str, Any]) -> str | None:
    return next((key for key in ("betas", "momentum", "beta", "beta1") if key in arguments), None)


def _momentum(arguments: Mapping[str, Any]) -> float | None:
    """The momentum among an optimiser's arguments, if it has one that is a plain number."""
    value = arguments.get(_momentum_key(arguments) or "")
    return _number(value[0] if isinstance(value, tuple | list) else value)


def _set_momentum(arguments: Mapping[str, Any], momentum: float | None) -> dict[str, Any]:
    """The change to an optimiser's arguments that gives it this momentum."""
    key = _momentum_key(arguments)
    if key is None or momentum is None:
        return {}
    return {key: (momentum, *arguments[key][1:]) if key == "betas" else momentum}
