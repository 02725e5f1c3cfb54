"""The league's table and its plot."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.league.speed_up import Outcome
from benchmarks.timing import show
from talweg.race.results import format_loss
from talweg.race.verdict import BUSY

League = Mapping[str, Sequence[Outcome]]
"""The outcome of each seed, by workload."""

_MEAN = "geometric mean"


def speed_ups(league: League) -> dict[str, float]:
    """The median of each workload, and their geometric mean, which is 0 if any of them is."""
    medians = {name: statistics.median(x.speed_up for x in seeds) for name, seeds in league.items()}
    mean = statistics.geometric_mean(medians.values()) if all(medians.values()) else 0.0
    return medians | {_MEAN: mean}


def print_table(league: League, entrant: str) -> None:
    found = speed_ups(league)
    columns = "Workload", "AdamW's loss", "AdamW's steps", f"{entrant}'s steps", "Cost of a step"
    rows = [[name, *_cells(seeds), _speed_up(found[name], seeds)] for name, seeds in league.items()]
    rows.append([_MEAN, "", "", "", "", _times(found[_MEAN])])
    show(f"{entrant} over tuned AdamW: medians of the seeds", [*columns, "Speed-up"], rows)
    if busy := [name for name, seeds in league.items() if any(x.contention >= BUSY for x in seeds)]:
        print(f"The machine was busy during {', '.join(busy)}, so the cost of a step may be off.")


def plot(league: League, entrant: str, path: Path) -> None:
    """A bar for each median, and a dot for each seed."""
    found = speed_ups(league)
    figure = Figure(figsize=(7, 1.1 + 0.36 * len(found)), dpi=150, layout="constrained")
    axes = figure.subplots()
    colours = ["#56B4E9"] * len(league) + ["#0072B2"]
    axes.barh(list(found), list(found.values()), 0.62, color=colours)
    for row, (name, median) in enumerate(found.items()):
        seeds = [outcome.speed_up for outcome in league.get(name, ())]
        axes.plot(seeds, [row] * len(seeds), "o", color="#333333", markersize=3)
        end = max([median, *seeds]), row
        axes.annotate(_times(median), end, (8, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="#333333", linestyle=":", linewidth=1)
    axes.set_title(f"How much sooner {entrant} reaches tuned AdamW's loss", parse_math=False)
    axes.set_xlabel("speed-up on the clock: the median, and each seed")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _cells(seeds: Sequence[Outcome]) -> list[str]:
    steps = statistics.median(x.least_steps or float("inf") for x in seeds)
    return [
        format_loss(statistics.median(x.target for x in seeds)),
        str(seeds[0].steps),
        f"{steps:.0f}".replace("inf", "–"),
        f"{statistics.median(x.cost for x in seeds):.2f}×",
    ]


def _speed_up(median: float, seeds: Iterable[Outcome]) -> str:
    each = sorted(outcome.speed_up for outcome in seeds)
    return _times(median) + (f" ({each[0]:.2f}–{each[-1]:.2f})" if each[1:] else "")


def _times(speed_up: float) -> str:
    return f"{speed_up:.2f}×" if speed_up else "not reached"
