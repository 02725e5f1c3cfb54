"""What `explain()` returns, and the sparsity that `stats()` reports."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from talweg.engine.plan import Entry
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.rules import Rule

_DESCRIPTION = ("parameter", "shape", "role", "rule", "precision", "layout", "blocks")
_BETAS = ("betas", "momentum", "beta", "beta1")


@dataclass(frozen=True)
class Row:
    """How one parameter is trained.

    `sparsity` is None if it is not pruned, and `precision` is empty unless its rule has a choice.
    `lr`, `weight_decay` and `betas` are those of the next step, and `reason` explains the role.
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


class Moment(NamedTuple):
    """Where a run stands: its step, each entry's count, and its rule as it is now in force."""

    recipe: Recipe
    step: int
    counts: Sequence[int]
    rules: Sequence[Rule]
    scale: float = 1.0

    def applied(self, index: int) -> dict[str, Any]:
        """The numbers of an entry's next step."""
        rule = self.rules[index]
        settings = vars(rule.at(host, self.counts[index]))
        betas = next((settings[key] for key in _BETAS if key in settings), ())
        return {
            "lr": float(self.recipe.rate(host, rule, self.step)) * self.scale,
            "weight_decay": float(settings.get("weight_decay", 0)),
            "betas": tuple(map(float, betas if isinstance(betas, tuple) else [betas])),
        }


@dataclass(frozen=True, repr=False)
class Explanation:
    """A row for each parameter. It prints as a table.

    `workspace_bytes` is what a step reserves for its temporaries. It is 0 where XLA plans them.
    """

    rows: tuple[Row, ...]
    workspace_bytes: int = 0

    @property
    def state_bytes(self) -> int:
        return sum(row.state_bytes for row in self.rows)

    @property
    def sparsity(self) -> float | None:
        """Over the parameters that are pruned, if any are."""
        pruned = [(math.prod(r.shape), r.sparsity) for r in self.rows if r.sparsity is not None]
        total = sum(size for size, _ in pruned)
        return sum(size * sparsity for size, sparsity in pruned) / total if total else None

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def __repr__(self) -> str:
        table = [[*_DESCRIPTION, "state", "sparsity", "path"]]
        for row in self.rows:
            sparsity = "" if row.sparsity is None else f"{row.sparsity:.1%}"
            start = [row.name, _times(row.shape) or "()", row.role, row.rule, row.precision]
            end = [format_bytes(row.state_bytes), sparsity, row.path]
            table.append([*start, row.layout, row.blocks, *end])
        overall = "" if self.sparsity is None else f"{self.sparsity:.1%}"
        blanks = [""] * (len(_DESCRIPTION) - 1)
        table.append(["total", *blanks, format_bytes(self.state_bytes), overall, ""])
        if self.workspace_bytes:
            table.append(["workspace", *blanks, format_bytes(self.workspace_bytes), "", ""])
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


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
    rows = zip(entries, paths, accelerated, held, strict=True)
    return Explanation(
        tuple(_row(*row, kept, moment.applied(i)) for i, row in enumerate(rows)), workspace
    )


def sparsity_stats(kept: Mapping[str, int], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The share of pruned weights among the tensors that are pruned, and in each of them."""
    if not kept:
        return {}
    return {
        "sparsity": 1 - sum(kept.values()) / sum(sizes[name] for name in kept),
        "sparsity_by_tensor": {name: 1 - kept[name] / sizes[name] for name in kept},
    }


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _row(
    entry: Entry,
    path: str,
    accelerated: bool,
    held: int,
    kept: Mapping[str, int],
    applied: Mapping[str, Any],
) -> Row:
    parameter, size = entry.parameter, entry.parameter.layout.size
    stacks = entry.stacks if entry.view else ()
    return Row(
        name=entry.name,
        shape=parameter.shape,
        role=parameter.role,
        rule=type(entry.rule).__name__,
        layout=parameter.layout.axes,
        blocks=" + ".join(f"{shape[0]} of {_times(shape[1:])}" for shape in stacks),
        state_bytes=held,
        path=path,
        sparsity=1 - kept.get(entry.name, size) / size if entry.pruned else None,
        precision=entry.rule.precision_for(entry.dtype, accelerated),
        reason=parameter.reason,
        **applied,
    )


def _times(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
