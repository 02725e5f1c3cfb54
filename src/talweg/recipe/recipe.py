"""The recipe: everything that happens between a gradient and the next weights."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from talweg._config import (
    Config,
    Range,
    Size,
    WrongType,
    as_table,
    check_keys,
    convert,
    hints,
    suggest,
)
from talweg.averaging import Average
from talweg.clipping import Clip
from talweg.ops import Array, Ops
from talweg.pruning import Prune
from talweg.recipe import files
from talweg.recipe.auto_rate import AutoRate
from talweg.recipe.needs import needs_of
from talweg.recipe.overrides import StateDtype, Table, checked, with_companions
from talweg.recipe.presets import Preset
from talweg.rules import SGD, Rule
from talweg.rules.base import keeps_average
from talweg.schedules.base import Schedule, evaluate

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Recipe(Config):
    """An update rule with its schedule, clipping and pruning, which runs in any framework.

    It is immutable, and checks its arguments when it is built. A bare rule serves wherever a recipe
    does. A step clips the gradients, skips if it must, updates, and then prunes.

    Args:
        rule: How gradients become steps. A matrix rule passes vectors, scalars, embeddings and the
            output head to AdamW at the same rate.
        schedule: A factor on the rate of every rule, overrides included: rate = lr ×
            schedule(step).
        clip: Limits the global norm of the gradients.
        prune: Keeps a share of the weights at exactly zero.
        overrides: Other rules or settings for some parameters. A key is a role, as in
            "role:vector", or a shell-style pattern on names, in which "." and "/" are alike. A
            value is a rule or a table of settings. The first rule that matches replaces the main
            one. Then each table that matches changes that rule's arguments. A table may also set an
            `lr_scale` or a `state_dtype`, or `split` a fused matrix into a number of parts or into
            given sizes.
        skip_nonfinite: Skip, and count, a step whose gradient norm is NaN or infinite. None means
            on if there is a `clip`, where the norm is measured anyway.
        kahan: Carry what rounding takes from the steps of bfloat16 and float16 weights into the
            next step. The remainder is kept as `state_dtype` says: four, two or one byte a weight.
        lazy: Under a sparse gradient, touch only the rows present. The other rows' state and weight
            decay stand still, so the result is not the dense one.
        layer_decay: The rate's factor for each layer below the last: with 0.9, the layer two below
            the head has 0.81 of the rate.
        auto_rate: Sets the rate from the initial weights, with the rule's `lr` as a factor on it.
        state_dtype: How momenta and second moments are kept between steps: "float32", "bfloat16" or
            "int8". The arithmetic stays in float32, and so does the state of a parameter with fewer
            than 4,096 weights.
        wide_slots: The names of slots, such as "v", that stay in float32 whatever `state_dtype` is.
        average: Keeps an average of the weights, to evaluate and to ship.

    Examples:
        >>> recipe = tw.Recipe(
        ...     tw.Muon(lr=0.02, weight_decay=0.1),
        ...     schedule=tw.schedules.Cosine(steps=10_000, warmup=500),
        ...     clip=tw.Clip(norm=1.0),
        ...     overrides={"role:vector": {"weight_decay": 0}},
        ... )
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> [(row.name, row.rule) for row in tw.torch.Optimizer(model, recipe).explain()]
        [('0.weight', 'Muon'), ('0.bias', 'AdamW'), ('2.weight', 'AdamW'), ('2.bias', 'AdamW')]
    """

    rule: Rule
    schedule: Schedule | None = None
    clip: Clip | None = None
    prune: Prune | None = None
    overrides: Mapping[str, Mapping[str, object] | Rule] | None = None
    skip_nonfinite: bool | None = None
    _: KW_ONLY
    kahan: bool = False
    lazy: bool = False
    layer_decay: Annotated[float, Range(0, 1, "(]")] | None = None
    auto_rate: AutoRate | None = None
    state_dtype: StateDtype = "float32"
    wide_slots: tuple[str, ...] = ()
    average: Average | None = None

    def _check(self) -> None:
        object.__setattr__(self, "overrides", checked(self.rule, self.overrides or {}))
        if self.auto_rate:
            self.auto_rate.check_factor(self.rule.lr, "the recipe's rule")
        lowest = min(self.schedule._samples()) if self.schedule else 0
        if lowest < 0:
            raise ValueError(f"Recipe: schedule must stay at least 0, but it reaches {lowest:g}")
        rules = with_companions([self.rule, *self.replacements.values()])
        if self.wide_slots:
            names = {name for rule in rules for name in rule.slots((2, 3, 5))} | {"carry"}
            for name in sorted(set(self.wide_slots) - names):
                choices = suggest(name, sorted(names))
                raise ValueError(f"Recipe: wide_slots: no rule has a slot {name!r}; {choices}")
        if self.lazy and self.average:
            raise ValueError("Recipe: lazy=True cannot serve an average, which moves every row")
        for rule in rules:
            if self.lazy and (rule.run_slots() or needs_of(rule).totals):
                raise ValueError(
                    f"Recipe: lazy=True cannot serve {rule.title}, which needs all the weights in "
                    "every step"
                )
            if self.average and keeps_average(rule):
                raise ValueError(f"Recipe: {rule.title} has an average of its own; drop `average`")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        """The settings, with the overrides in their order, since the first match wins."""
        tables = {pattern: frozenset(x.items()) for pattern, x in self.tables.items()}
        in_order = tuple({**(self.overrides or {}), **tables}.items())
        return tuple(in_order if x == "overrides" else getattr(self, x) for x in hints(type(self)))

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """Build a recipe from plain data, such as what `to_dict` gives or a recipe file holds.

        Args:
            table: The recipe's arguments. A rule or a schedule is its name, or a table of its
                "name" and its arguments. In place of "rule" there may be a "preset" in the same
                form.

        Examples:
            >>> tw.Recipe.from_dict({"rule": {"name": "lion", "lr": 3e-4}}).rule
            Lion(lr=0.0003, betas=(0.9, 0.99), weight_decay=0.0)
        """
        table = as_table(table, hints(cls))
        version = convert(table.pop("version", FORMAT_VERSION), Size, "version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"the recipe has format version {version}, and this talweg reads up to version "
                f"{FORMAT_VERSION}: upgrade talweg"
            )
        check_keys("Recipe", table, [*hints(cls), "preset", "version"])
        if "preset" in table:
            chosen = convert(table.pop("preset"), Preset, "preset")
            for key, part in chosen.parts().items():
                if table.setdefault(key, part) is not part:
                    raise ValueError(f"{key}: the preset {chosen.name} sets this already")
        return super().from_dict(table)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every setting to a file that `talweg.load` reads.

        Args:
            path: A .yaml, .json or .toml file. One that exists is replaced in one move.
        """
        with _naming(path):
            files.write(Path(path), {"version": FORMAT_VERSION, **self.to_dict()})

    @property
    def replacements(self) -> dict[str, Rule]:
        """The overrides that are rules."""
        return {key: x for key, x in (self.overrides or {}).items() if isinstance(x, Rule)}

    @property
    def tables(self) -> dict[str, Table]:
        """The overrides that change settings."""
        return {key: x for key, x in (self.overrides or {}).items() if not isinstance(x, Rule)}

    @property
    def guarded(self) -> bool:
        """Whether non-finite steps are skipped."""
        return self.clip is not None if self.skip_nonfinite is None else self.skip_nonfinite

    @property
    def averages(self) -> bool:
        """Whether there are averaged weights to evaluate: its `average`, or a rule's own."""
        rules = with_companions([self.rule, *self.replacements.values()])
        return self.average is not None or any(map(keeps_average, rules))

    def rate(self, xp: Ops, rule: Rule, step: Array) -> Array:
        """The rate of one of this recipe's rules at `step`."""
        lr = evaluate(xp, rule.lr, step)
        return lr if self.schedule is None else lr * self.schedule.at(xp, step)


def load(path: str | os.PathLike[str]) -> Recipe:
    """Read a recipe from a file. The file never runs code.

    Args:
        path: A .yaml, .json or .toml file.

    Raises:
        ValueError: If there is a fault in the contents. It names the file and the key.

    Examples:
        >>> tw.Recipe(tw.AdamW(lr=3e-4), clip=tw.Clip(1.0)).save("run.yaml")
        >>> tw.load("run.yaml").rule.lr
        0.0003
    """
    with _naming(path):
        return Recipe.from_dict(files.read(Path(path)))


def auto(steps: int, *, version: int = 1) -> Recipe:
    """A recipe for training from scratch that takes nothing but the length of the run.

    It is Muon with a rate that follows the size of the initial weights, and a momentum and a
    schedule that follow `steps`. The optimiser's `explain()` shows what it chose. Its steps are far
    too large for fine-tuning.

    Args:
        steps: How many updates the run will have. The rate is 0 after them.
        version: The version of these choices. A version's numbers never change, and the default
            will stay 1.

    Examples:
        >>> tw.auto(steps=1000).schedule
        WarmupStableDecay(steps=1000, warmup=50, decay=500, final=0.0)
    """
    return preset("auto", steps=steps, version=version)


def preset(name: str, /, **arguments: Any) -> Recipe:
    """The recipe that reproduces another library's optimiser, from that library's own arguments.

    Args:
        name: A name like "torch.adamw", "optax.lion" or "keras.rmsprop", or an import path such as
            "torch.optim.AdamW". `talweg list` has them all.
        **arguments: That optimiser's arguments, under its own names and with its own defaults.

    Raises:
        ValueError: If an argument cannot be honoured.

    Examples:
        >>> rule = tw.preset("optax.adamw", learning_rate=3e-4, b2=0.95).rule
        >>> rule.lr, rule.betas, rule.weight_decay
        (0.0003, (0.9, 0.95), 0.0001)
    """
    arguments.pop("name", None)  # Keras' `get_config` includes the optimiser's own
    return Recipe(**Preset.from_dict({"name": name, **arguments}).parts())


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = WrongType if isinstance(error, WrongType) else ValueError
        raise kind(f"{os.fspath(path)}: {error}") from None


def pruning_alone(prune: Prune) -> Recipe:
    """A recipe that only prunes: given minus another optimiser's updates, it passes them on."""
    return Recipe(SGD(lr=1.0), prune=prune)


def as_recipe(recipe: Recipe | Rule) -> Recipe:
    """A bare rule serves wherever a recipe does."""
    if isinstance(recipe, Rule):
        return Recipe(recipe)
    if not isinstance(recipe, Recipe):
        raise WrongType(f"expected a Recipe or a rule such as talweg.AdamW(), got {recipe!r}")
    return recipe
