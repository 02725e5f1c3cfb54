"""The result of a race, as pictures."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from talweg.race.results import Result, Run, format_loss
from talweg.race.tables import describe_race

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#B8A900"]
_DASHES = ["-", "--", "-."]
_BASELINE_COLOUR = "#333333"


def plot(result: Result, path: str | Path) -> None:
    """Draw validation loss against time and against steps. All seeds but the median are faint.

    Args:
        result: What `race` returned.
        path: The picture's file, whose suffix chooses the format, such as .png or .svg.

    Examples:
        >>> result = tw.race.race(["adamw"], tiny_task(), steps=5, progress=False)
        >>> tw.race.plot(result, "race.png")
    """
    if not result.runs:
        raise ValueError("there is nothing to plot: no run has ended")
    figure = Figure(figsize=(10, 4.2), dpi=150, layout="constrained")
    figure.suptitle(describe_race(result), parse_math=False)
    by_time, by_step = figure.subplots(1, 2, sharey=True)
    for axes, along in ((by_time, "seconds"), (by_step, "step")):
        _draw(axes, result, along)
    by_time.set(xlabel="training time (s)", ylabel="validation loss")
    by_step.set(xlabel="steps")
    _frame(by_time, result.runs)
    _legend(figure, [line for line in by_time.lines if line.get_marker() == "o"])
    figure.savefig(path)


def plot_samples(result: Result, path: str | Path) -> None:
    """Draw a row of samples from each entrant's model.

    Args:
        result: What `race` returned for a workload that has `samples`.
        path: The picture's file, whose suffix chooses the format, such as .png or .svg.

    Examples:
        >>> task = replace(tiny_task(), samples=lambda model: np.zeros((1, 8, 8, 3), "uint8"))
        >>> result = tw.race.race(["adamw"], task, steps=5, progress=False)
        >>> tw.race.plot_samples(result, "samples.png")
    """
    rows = {run.name: run.samples for run in result.runs if run.samples is not None}
    if not rows:
        raise ValueError("there are no samples to draw: the workload has no `samples`")
    count = max(map(len, rows.values()))
    figure = Figure(figsize=(count + 1.5, len(rows) + 0.5), dpi=150, layout="constrained")
    figure.suptitle("Samples from each entrant's model")
    grid = figure.subplots(len(rows), count, squeeze=False)
    for cells, (name, images) in zip(grid, rows.items(), strict=True):
        for axes, image in zip(cells, images, strict=False):
            axes.imshow(image, interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
        cells[0].set_ylabel(name, rotation=0, ha="right", va="center", parse_math=False)
    figure.savefig(path)


def _draw(axes: Axes, result: Result, along: str) -> None:
    for index, standing in enumerate(result.standings):
        lap, place = divmod(max(index - 1, 0), len(_COLOURS))
        colour = _COLOURS[place] if index else _BASELINE_COLOUR
        runs = result.runs_of(standing.name)
        runs.sort(key=lambda run: math.inf if run.loss is None else run.loss)
        middle = runs[len(runs) // 2]
        outcome = middle.status if middle.loss is None else format_loss(standing.loss.median)
        label = f"{middle.name}: {outcome}"
        for run in runs:
            look = {"label": label, "marker": "o", "markersize": 4, "markevery": [-1]}
            axes.plot(
                [getattr(point, along) for point in run.curve],
                [point.loss for point in run.curve],
                color=colour,
                linestyle=_DASHES[lap % len(_DASHES)],
                **(look if run is middle else {"alpha": 0.25, "linewidth": 1}),
            )
    if (target := result.standings[0].loss.median) < math.inf:
        axes.axhline(target, color=_BASELINE_COLOUR, linestyle=":", linewidth=1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _legend(figure: Figure, lines: list[Line2D]) -> None:
    """Add the legend. Its labels are set afterwards, or matplotlib would hide any like "_name"."""
    legend = figure.legend(lines, ["-"] * len(lines), loc="outside right center", frameon=False)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def _frame(axes: Axes, runs: list[Run]) -> None:
    """Zoom in on the finish, leaving out the steep start and the runs that did not finish."""
    finished = [run for run in runs if run.loss is not None]
    if not finished:
        return
    losses = np.array([point.loss for run in finished for point in run.curve[1:]])
    losses = losses[np.isfinite(losses)]
    low = losses.min()
    high = max(np.quantile(losses, 0.9), *(run.curve[-1].loss for run in finished))
    if margin := 0.06 * (high - low):
        axes.set_ylim(low - margin, high + margin)
    axes.set_xlim(0, 1.05 * max(run.seconds for run in finished))
