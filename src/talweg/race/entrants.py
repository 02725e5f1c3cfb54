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
from talweg.race.hyperparameters import Hyperparameters
from talweg.race.loading import load_object
from talweg.race.steppers import Loss, Stepper, TalwegStepper, TorchStepper
from talweg.recipe import Recipe, auto, load
from talweg.recipe.recipe import as_recipe
from talweg.rules import AdamW, Rule, Wrapper
from talweg.rules.base import settings_of
from talweg.rules.naming import named_rule

BASELINE = "torch-adamw"
AUTO = "auto"
RECIPE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

Factory: TypeAlias = Callable[..., torch.optim.Optimizer]
EntrantSpec: TypeAlias = str | Path | Rule | Recipe | Factory


@dataclass(frozen=True)
class Entrant:
    """An optimiser under the name that it races by."""

    name: str

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments of its optimiser or of its main rule, by name."""
        return {}

    def for_length(self, steps: int) -> "Entrant":
        """This entrant, set up for a run of about this many steps."""
        return self

    def rate_factor(self, spent: int, allowed: int) -> float | None:
        """The factor on its rate once `spent` of the `allowed` steps or time have passed.

        None leaves the rate to the optimiser.
        """
        return settings.schedule(allowed)(spent)

    def recipe_for(self, steps: int) -> Recipe | None:
        """The recipe that repeats a run of this length, if a recipe can."""
        return None

    def stepper(self, model: torch.nn.Module, loss: Loss) -> Stepper:
        raise NotImplementedError


@dataclass(frozen=True)
class Tunable(Entrant):
    """An entrant whose hyper-parameters a search may change."""

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters.of(self.arguments)

    @property
    def defaults(self) -> Hyperparameters:
        """The default hyper-parameters of its rule or its class."""
        raise NotImplementedError

    def tuned(self, setting: Hyperparameters) -> Self:
        raise NotImplementedError

    def describe(self) -> str:
        """All its settings, in words that are the same in any process."""
        raise NotImplementedError


@dataclass(frozen=True)
class RecipeEntrant(Tunable):
    """A recipe. One that is not `as_written` follows the race's schedule."""

    recipe: Recipe
    as_written: bool = False

    @property
    def arguments(self) -> Mapping[str, Any]:
        return settings_of(self.recipe.rule)

    @property
    def defaults(self) -> Hyperparameters:
        rule = self.recipe.rule
        while isinstance(rule, Wrapper):
            rule = rule.rule
        return Hyperparameters.of(_defaults(type(rule)))

    def tuned(self, setting: Hyperparameters) -> Self:
        """The overrides' rates change by the same factor as the main rule's."""
        rule = self.recipe.rule.with_checked_settings(**setting.changes_to(self.arguments))
        before = self.hyperparameters.lr
        scale = setting.lr / before if setting.lr and before else 1
        overrides = dict(self.recipe.overrides or {})
        overrides |= {key: _scaled(x, scale) for key, x in self.recipe.replacements.items()}
        for key, table in self.recipe.tables.items():
            if "lr" in table:
                overrides[key] = {**table, "lr": table["lr"] * scale}
        return replace(self, recipe=replace(self.recipe, rule=rule, overrides=overrides))

    def describe(self) -> str:
        return repr((self.recipe.to_dict(), self.as_written))

    def rate_factor(self, spent: int, allowed: int) -> float | None:
        return None if self.as_written else super().rate_factor(spent, allowed)

    def recipe_for(self, steps: int) -> Recipe:
        if self.as_written:
            return self.recipe
        return replace(self.recipe, schedule=settings.schedule(steps))

    def stepper(self, model: torch.nn.Module, loss: Loss) -> Stepper:
        return TalwegStepper(model, loss, self.recipe)


@dataclass(frozen=True)
class AutoEntrant(Entrant):
    """`talweg.auto` for a run of `steps`, with its schedule fitted to the run's real length."""

    steps: int = settings.STEPS

    def for_length(self, steps: int) -> Self:
        return replace(self, steps=steps)

    def rate_factor(self, spent: int, allowed: int) -> float | None:
        schedule = auto(allowed).schedule
        return schedule(spent) if schedule else None

    def recipe_for(self, steps: int) -> Recipe:
        return auto(max(steps, 1))

    def stepper(self, model: torch.nn.Module, loss: Loss) -> Stepper:
        return TalwegStepper(model, loss, replace(auto(self.steps), schedule=None))


class Baseline(RecipeEntrant):
    """An AdamW recipe, run by torch's own fused optimiser."""

    def stepper(self, model: torch.nn.Module, loss: Loss) -> Stepper:
        arguments = {k: self.arguments[k] for k in ("lr", "betas", "eps", "weight_decay")}
        factory = functools.partial(torch.optim.AdamW, fused=True, **arguments)
        return TorchStepper(model, loss, factory)


@dataclass(frozen=True)
class ClassEntrant(Tunable):
    """A torch optimiser class with its arguments bound, or a function that builds one."""

    factory: functools.partial[torch.optim.Optimizer]

    @property
    def arguments(self) -> Mapping[str, Any]:
        return _defaults(self.factory)

    @property
    def defaults(self) -> Hyperparameters:
        return Hyperparameters.of(_defaults(self.factory.func))

    def tuned(self, setting: Hyperparameters) -> Self:
        changes = setting.changes_to(self.arguments)
        return replace(self, factory=functools.partial(self.factory, **changes))

    def describe(self) -> str:
        maker = self.factory.func
        return repr((maker.__module__, maker.__qualname__, self.arguments))

    def stepper(self, model: torch.nn.Module, loss: Loss) -> Stepper:
        return TorchStepper(model, loss, self.factory)


def line_up(
    entries: Iterable[EntrantSpec] | Mapping[str, EntrantSpec] | None,
    adamw: AdamW = settings.BASELINE,
) -> list[Entrant]:
    """The baseline, then the entries (by default auto and the tuned rules), each under its name.

    `adamw` has the settings of the baseline, and of the entry "adamw".
    """
    known = settings.UNTUNED | settings.TUNED | {"adamw": adamw}
    if entries is None:
        entries = [AUTO, *settings.TUNED]
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        entries = [entries]
    if isinstance(entries, Mapping):
        entrants = [replace(_entrant(entry, known), name=name) for name, entry in entries.items()]
    else:
        entrants = [_entrant(x, known) for x in entries if x not in ("baseline", BASELINE)]
    named: dict[str, Entrant] = {BASELINE: Baseline(BASELINE, _clipped(adamw))}
    for entrant in entrants:
        name, count = entrant.name, 1
        while name in named:
            count += 1
            name = f"{entrant.name} #{count}"
        named[name] = replace(entrant, name=name)
    return list(named.values())


def _entrant(entry: EntrantSpec, known: Mapping[str, Rule]) -> Entrant:
    if isinstance(entry, str | Path):
        return _named(str(entry), known)
    if isinstance(entry, Recipe):
        return RecipeEntrant(AUTO if entry.auto_rate else entry.rule.name, entry, as_written=True)
    if isinstance(entry, Rule):
        return RecipeEntrant(entry.name, _clipped(entry))
    maker = entry.func if isinstance(entry, functools.partial) else entry
    if isinstance(maker, type) and issubclass(maker, torch.optim.Optimizer):
        return ClassEntrant(f"{maker.__module__.partition('.')[0]}.{maker.__name__}", _bind(entry))
    if inspect.isfunction(maker):
        return ClassEntrant(maker.__name__, _bind(entry))
    raise ValueError(f"{entry!r:.80} is not a rule, a recipe or a torch.optim.Optimizer class")


def _named(text: str, known: Mapping[str, Rule]) -> Entrant:
    if (name := text.lower()) == AUTO and name not in Rule._members:
        return AutoEntrant(name)
    if rule := named_rule(name, known):
        return RecipeEntrant(name, _clipped(rule))
    if name.endswith(RECIPE_SUFFIXES) or Path(text).is_file():
        return RecipeEntrant(Path(text).name, load(text), as_written=True)
    if ":" in text or "." in text:
        return replace(_entrant(load_object(text), known), name=text.rpartition("/")[2])
    raise ValueError(
        f"{text!r} is not a rule, a recipe file or an optimiser class; "
        + suggest(text, [AUTO, *Rule._members])
    )


def _clipped(entry: Rule | Recipe) -> Recipe:
    return replace(as_recipe(entry), clip=settings.CLIP)


def _bind(factory: Factory) -> functools.partial[torch.optim.Optimizer]:
    """Bind a weight decay of 0, as other entrants have, and a rate if there is no default one."""
    bound = functools.partial(factory)
    defaults = _defaults(bound)
    arguments = {"weight_decay": 0.0} if "weight_decay" in defaults else {}
    if defaults.get("lr") is inspect.Parameter.empty:
        arguments["lr"] = 1e-3
    return functools.partial(bound, **arguments | bound.keywords)


def _scaled(rule: Rule, scale: float) -> Rule:
    return rule if scale == 1 else rule.with_checked_settings(lr=rule.lr * scale)


def _defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    return {key: p.default for key, p in inspect.signature(factory).parameters.items()}
