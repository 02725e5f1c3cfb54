"""`talweg show`."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from talweg._config import Config
from talweg._extras import needs
from talweg.cli.outputs import PICTURE_SUFFIXES, Outputs
from talweg.recipe import Recipe, load
from talweg.schedules import Constant, Join, PiecewiseConstant, Product, Schedule

_DEFAULT_STEPS = 10_000


def show(
    file: Annotated[Path, Argument(help="A recipe in YAML, JSON or TOML.", readable=False)],
    steps: Annotated[
        int | None,
        Option(min=1, max=2**53, help="Steps to plot. By default, as far as it changes."),
    ] = None,
    plot: Annotated[
        Path | None, Option(help="The plot's file.", show_default="NAME-schedules.png")
    ] = None,
) -> None:
    """Print a recipe with every default filled in, and plot its schedules."""
    from talweg.recipe.formats import yaml  # the other commands work without PyYAML

    recipe = load(file)
    plot = plot or Path(f"{file.stem}-schedules.png")
    plot = Outputs([file]).claim(plot, "the plot", PICTURE_SUFFIXES)
    print(yaml.dump(recipe.to_dict()), end="")
    _plot(panels(recipe), steps or horizon(recipe), file.name, plot)
    print(f"# Plot: {plot}")


def panels(recipe: Recipe) -> dict[str, dict[str, Schedule]]:
    """The curves of each panel: the rates as they are applied, then each other schedule."""
    factor = recipe.schedule or Constant()
    rules = {"rule": recipe.rule, **recipe.replacements}
    rates: dict[str, Schedule] = {f"{key} ({r.name})": factor * r.lr for key, r in rules.items()}
    for pattern, table in recipe.tables.items():
        if table.keys() & {"lr", "lr_scale"}:
            rates[pattern] = factor * table.get("lr", recipe.rule.lr) * table.get("lr_scale", 1.0)
    others = {
        k: s for k, s in _schedules(recipe) if k != "schedule" and not k.endswith((".lr", "[lr]"))
    }
    if recipe.prune and isinstance(sparsity := recipe.prune.sparsity, float):
        others["prune.sparsity"] = Constant(sparsity)
    title = "learning rate" + ", as a factor on auto's" * bool(recipe.auto_rate)
    return {title: rates} | {key: {key: schedule} for key, schedule in others.items()}


def horizon(recipe: Recipe) -> int:
    """The step by which all of the recipe's schedules have shown their shape."""
    return (
        max((_reach(schedule) for _, schedule in _schedules(recipe)), default=0) or _DEFAULT_STEPS
    )


def _reach(schedule: Schedule) -> int:
    """How far one schedule is worth plotting, or 0 if it has no length of its own."""
    if isinstance(schedule, Product):
        return max(map(_reach, schedule.factors), default=0)
    if isinstance(schedule, Join | PiecewiseConstant):
        start = max(schedule.boundaries, default=0)
        last = _reach(schedule.schedules[-1]) if isinstance(schedule, Join) else 0
        return start + (last or -(-start // 4))
    settings = vars(schedule)
    return settings.get("end") or settings.get("steps") or 10 * settings.get("warmup", 0)


def _schedules(setting: object, name: str = "") -> Iterator[tuple[str, Schedule]]:
    """The outermost schedules within a setting, each with the path to it."""
    if isinstance(setting, Schedule):
        yield name, setting
    elif isinstance(setting, Config):
        for key in (field.name for field in fields(setting)):
            yield from _schedules(getattr(setting, key), f"{name}.{key}".lstrip("."))
    elif isinstance(setting, tuple | Mapping):
        for index, item in setting.items() if isinstance(setting, Mapping) else enumerate(setting):
            yield from _schedules(item, f"{name}[{index}]")


def _plot(panels: dict[str, dict[str, Schedule]], steps: int, title: str, path: Path) -> None:
    with needs("race"):
        from matplotlib.figure import Figure

    at = np.unique(np.linspace(0, steps, 4001).astype(np.int64))
    figure = Figure(figsize=(7, 1 + 1.9 * len(panels)), dpi=150, layout="constrained")
    figure.suptitle(title, parse_math=False)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, curves) in zip(column, panels.items(), strict=True):
        lines = [axes.plot(at, schedule(at))[0] for schedule in curves.values()]
        if axes is column[0]:
            axes.legend(lines, [label.replace("$", r"\$") for label in curves], frameon=False)
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set(xlabel="step", xlim=(0, steps))
    figure.savefig(path)
