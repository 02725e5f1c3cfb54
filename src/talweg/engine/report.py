"""What `explain()` returns, and the sparsity that `stats()` reports."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from talweg._config import Size, convert
from talweg.engine import rendering, weight_scale
from talweg.engine.plan import Entry
from talweg.engine.rendering import format_bytes as format_bytes
from talweg.engine.rendering import format_shape
from talweg.engine.routing import Route
from talweg.ops import host
from talweg.recipe import AutoRate, Recipe
from talweg.rules import Rule
from talweg.schedules import Constant, Product, Schedule

# Rules have different names for the decays of their averages. The first set that fits is used.
_BETAS = (("betas",), ("beta1", "beta2"), ("beta1", "decay"), ("momentum",), ("beta",), ("beta1",))
_WITHOUT_A_TERMINAL = (120, 24)


@dataclass(frozen=True)
class Row:
    """How one parameter is trained.

    `sparsity` is None if it is not pruned, and `precision` is empty unless its rule has a choice.
    `lr`, `weight_decay` and `betas` are those of the next step, and `base_lr` is that rate before
    any schedule. `reason` explains the role.
    """

    name: str
    shape: tuple[int, ...]
    role: str
    rule: str
    layout: str
    blocks: str
    state_bytes: int
    path: str
    sparsity: float | None
    precision: str = ""
    lr: float = 0.0
    weight_decay: float = 0.0
    betas: tuple[float, ...] = ()
    reason: str = ""
    base_lr: float = 0.0


class Moment(NamedTuple):
    """Where a run stands: its step, each entry's count, and its rule as it is now in force.

    `base_rules` are the rules before a framework's own scheduler changed their rates.
    `weight_scale` is what an `auto_rate` follows, or 0 if that is not known yet.
    """

    recipe: Recipe
    step: int
    counts: Sequence[int]
    rules: Sequence[Rule]
    scale: float = 1.0
    base_rules: Sequence[Rule] = ()
    weight_scale: float = 0.0

    def applied(self, index: int, route: Route) -> dict[str, Any]:
        """The numbers of an entry's next step."""
        rule, run = self.rules[index], {weight_scale.KEY: self.weight_scale}
        auto = weight_scale.factor(self.recipe, route, run) or 1.0
        settings, scale = vars(rule.at(host, self.counts[index])), self.scale * auto
        return {
            "lr": float(self.recipe.rate(host, rule, self.step)) * scale,
            "base_lr": _unscheduled((self.base_rules or self.rules)[index].lr) * scale,
            "weight_decay": float(settings.get("weight_decay", 0)),
            "betas": _betas(settings),
        }


@dataclass(frozen=True, repr=False)
class Explanation:
    """A row for each parameter. It prints as a table, and shows as one in a notebook.

    `workspace_bytes` is what a step reserves for its temporaries. It is 0 where XLA plans them.
    `step` is the number of steps so far, and so the number of the next. `weight_scale` is the rms
    that the recipe's `auto_rate` follows, once it is known.
    """

    rows: tuple[Row, ...]
    workspace_bytes: int = 0
    step: int = 0
    auto_rate: AutoRate | None = None
    weight_scale: float | None = None

    @property
    def state_bytes(self) -> int:
        return sum(row.state_bytes for row in self.rows)

    @property
    def sparsity(self) -> float | None:
        """The share of zeros in the parameters that are pruned, or None if none are."""
        pruned = [(math.prod(r.shape), r.sparsity) for r in self.rows if r.sparsity is not None]
        total = sum(size for size, _ in pruned)
        return sum(size * sparsity for size, sparsity in pruned) / total if total else None

    def table(self, *, fold: bool = True, width: int | None = None) -> str:
        """The text that is printed.

        Args:
            fold: Whether repeated layers share a line.
            width: Columns that reach beyond it go on below. By default it is the terminal's.
        """
        if width is None:
            width = shutil.get_terminal_size(_WITHOUT_A_TERMINAL).columns
        return rendering.text(self, convert(fold, bool, "fold"), convert(width, Size, "width"))

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __contains__(self, text: str) -> bool:
        """Whether this text is in a parameter's name or in the table, folded or not."""
        if any(text in row.name for row in self.rows):
            return True
        return text in self.table() or text in self.table(fold=False, width=sys.maxsize)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return rendering.html(self)


def explain(
    entries: Sequence[Entry],
    paths: Sequence[str],
    accelerated: Iterable[bool],
    kept: Mapping[str, int],
    moment: Moment,
    held: Sequence[int] | None = None,
    workspace: int = 0,
) -> Explanation:
    """The table, given each entry's execution path and the weights that each mask keeps.

    `accelerated` says which entries are on an accelerator. `held` is the state that this process
    has of each entry, in bytes, if that is not all of it.
    """
    held = held or [entry.state_bytes for entry in entries]
    applied = (moment.applied(index, entry.route) for index, entry in enumerate(entries))
    known = zip(entries, paths, accelerated, held, applied, strict=True)
    rows = tuple(_row(*each, kept) for each in known)
    auto_rate, weight_scale = moment.recipe.auto_rate, moment.weight_scale or None
    return Explanation(rows, workspace, moment.step, auto_rate, weight_scale)


def run_stats(run: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that rules keep for the whole run, such as "prodigy d", if there are any."""
    numbers = {key: float(x) for key, x in sorted(run.items()) if key != weight_scale.KEY}
    return {"run": numbers} if numbers else {}


def sparsity_stats(kept: Mapping[str, int], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The share of pruned weights among the tensors that are pruned, and in each of them."""
    if not kept:
        return {}
    return {
        "sparsity": 1 - sum(kept.values()) / sum(sizes[name] for name in kept),
        "sparsity_by_tensor": {name: 1 - kept[name] / sizes[name] for name in kept},
    }


def _row(
    entry: Entry,
    path: str,
    accelerated: bool,
    held: int,
    applied: Mapping[str, Any],
    kept: Mapping[str, int],
) -> Row:
    parameter, size = entry.parameter, entry.parameter.layout.size
    stacks = entry.stacks if entry.view else ()
    return Row(
        name=entry.name,
        shape=parameter.shape,
        role=parameter.role,
        rule=entry.rule.title,
        layout=parameter.layout.axes,
        blocks=" + ".join(f"{shape[0]} of {format_shape(shape[1:])}" for shape in stacks),
        state_bytes=held,
        path=path,
        sparsity=1 - kept.get(entry.name, size) / size if entry.pruned else None,
        precision=entry.rule.precision_for(entry.dtype, accelerated),
        reason=parameter.reason,
        **applied,
    )


def _unscheduled(rate: float | Schedule) -> float:
    """A rate with each schedule in it taken as 1: that of `3e-4 * Cosine(...)` is 3e-4."""
    if isinstance(rate, Product):
        return math.prod(map(_unscheduled, rate.factors))
    if isinstance(rate, Constant):
        return float(rate.at(host, 0))
    return 1.0 if isinstance(rate, Schedule) else float(rate)


def _betas(settings: Mapping[str, Any]) -> tuple[float, ...]:
    keys = next((keys for keys in _BETAS if settings.keys() >= set(keys)), ())
    values = (settings[key] for key in keys)
    flat = (beta for x in values for beta in (x if isinstance(x, tuple) else [x]))
    return tuple(float(beta) for beta in flat if beta is not None)
