"""The command line. Only `race` loads torch."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import yaml
from rich.console import Console
from rich.padding import Padding
from typer import Argument, Option

import talweg as tw
from talweg._config import Config, hints
from talweg._extras import needs
from talweg._outputs import Claims
from talweg.schedules import Schedule

_INTERRUPTED = 130
_LENGTHS = ("steps", "end", "warmup", "boundaries")

app = typer.Typer(add_completion=False, rich_markup_mode="markdown")


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. Bad input gets one line."""
    try:
        return app(arguments or ["--help"], prog_name="talweg", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
    except ValueError as error:
        message, status = str(error), 1
    print("talweg:", *message.split(), file=sys.stderr)
    return status


def _print_version(wanted: bool) -> None:
    if wanted:
        print("talweg", tw.__version__)
        raise typer.Exit


@app.callback()
def _talweg(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One training recipe, run natively in PyTorch, JAX and Keras."""


@app.command("race")
def _race(
    entrants: Annotated[
        list[str] | None,
        Argument(
            help="Rule names, recipe files, or torch optimiser classes (`torch.optim.RMSprop`, "
            "`pkg.mod:Class`). By default: adamw, shampoo, soap, muon.",
        ),
    ] = None,
    workload: Annotated[str, Option(help="`text`, `pixels` or `FILE.py:FUNCTION`.")] = "text",
    data: Annotated[Path | None, Option(help="Your own file or folder to train on.")] = None,
    steps: Annotated[int | None, Option(help="Steps per run.", show_default="120")] = None,
    seconds: Annotated[float | None, Option(help="Time per run, instead of steps.")] = None,
    share: Annotated[
        float | None, Option(help="Give the others this share of the baseline's time, as 0.667.")
    ] = None,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    seeds: Annotated[int, Option(help="How many seeds to run.")] = 1,
    tune: Annotated[bool, Option("--tune", help="First search rate and momentum.")] = False,
    trials: Annotated[int, Option(help="Runs that tuning gives each entrant.")] = 8,
    interleave: Annotated[
        bool, Option("--interleave", help="Take turns, so that a noisy machine slows all alike.")
    ] = False,
    device: Annotated[str, Option(help="A torch device, such as `cuda`.")] = "cpu",
    json: Annotated[Path | None, Option(help="Write every figure to this file.")] = None,
    plot: Annotated[Path | None, Option(help="The plot's file.", show_default="race.png")] = None,
    save: Annotated[
        Path | None, Option(help="The winning recipe's file.", show_default="race-winner.yaml")
    ] = None,
) -> int:
    """Find which optimiser trains fastest on this machine, against torch's fused AdamW."""
    from talweg.race import race, report
    from talweg.race.loading import load_workload
    from talweg.race.outputs import Outputs

    task = load_workload(workload, data)
    named = [Path(x.rpartition(":")[0] if ".py:" in x else x) for x in [workload, *(entrants or [])]]
    inputs = [path for path in [*named, *task.files, data] if path and os.path.isfile(path)]  # noqa: PTH113
    outputs = Outputs(inputs, plot=plot, recipe=save, json=json, samples=bool(task.samples))
    result = race(
        entrants or None,
        task,
        steps=steps,
        seconds=seconds,
        share=share,
        seed=seed,
        seeds=seeds,
        tune=tune,
        trials=trials,
        interleave=interleave,
        device=device,
    )
    if result.settings["ranks"] == 1 or os.environ.get("RANK") == "0":
        report(result)
        for line in outputs.write(result):
            print(line, flush=True)
    return _INTERRUPTED if result.interrupted else 0


@app.command("show")
def _show(
    file: Annotated[Path, Argument(help="A recipe in YAML, JSON or TOML.")],
    steps: Annotated[
        int | None, Option(min=1, max=2**53, help="Steps to plot. By default, as far as it changes.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="The plot's file.", show_default="NAME-schedules.png")
    ] = None,
) -> None:
    """Print a recipe with every default filled in, and plot its schedules."""
    recipe = tw.load(file)
    plot = Claims([file]).picture(plot or Path(f"{file.stem}-schedules.png"), "the plot")
    print(yaml.safe_dump(recipe.to_dict(), sort_keys=False), end="")
    _plot_schedules(recipe, steps or _horizon(recipe) or 10_000, file.name, plot)
    print(f"# Plot: {plot}")


@app.command("list")
def _list() -> None:
    """List the rules, schedules and presets, with their arguments."""
    from talweg.recipe.presets import PRESETS

    console = Console(markup=False, highlight=False, emoji=False)
    families = {"Rules": tw.Rule._members, "Schedules": Schedule._members, "Presets": PRESETS}
    for title, members in families.items():
        console.print(title, style="bold underline")
        for name, member in sorted(members.items()):
            console.print(Padding.indent(name, 2), style="bold")
            summary = (inspect.getdoc(member) or "").partition("\n\n")[0]
            console.print(Padding.indent(" ".join(summary.split()), 6), style="dim")
            console.print(Padding.indent(", ".join(_arguments(member)), 6))
        console.print()


def _arguments(member: Callable[..., Any]) -> Iterator[str]:
    """Each argument, with its default if it has one."""
    built = isinstance(member, type) and issubclass(member, Config)
    fields = {field.name: field for field in dataclasses.fields(member)} if built else {}
    for key, parameter in inspect.signature(member.__init__ if built else member).parameters.items():
        default = parameter.default
        if key in fields and callable(factory := fields[key].default_factory):
            default = factory()
        if key != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            yield key if default is parameter.empty else f"{key}={default!r}"


def _schedules(setting: object, name: str = "") -> Iterator[tuple[str, Schedule]]:
    """The outermost schedules within a setting, each with the path to it."""
    if isinstance(setting, Schedule):
        yield name, setting
    elif isinstance(setting, Config):
        for key in hints(type(setting)):
            yield from _schedules(getattr(setting, key), f"{name}.{key}".lstrip("."))
    elif isinstance(setting, tuple | Mapping):
        for index, item in setting.items() if isinstance(setting, Mapping) else enumerate(setting):
            yield from _schedules(item, f"{name}[{index}]")


def _horizon(recipe: tw.Recipe) -> int:
    """The step by which all of the recipe's schedules have shown their shape."""

    def reach(schedule: Schedule) -> int:
        parts = getattr(schedule, "factors", ()) + getattr(schedule, "schedules", ())
        longest = max(map(reach, parts), default=0)
        if boundaries := getattr(schedule, "boundaries", ()):
            return boundaries[-1] + (parts and reach(parts[-1]) or boundaries[-1] // 4 + 1)
        if length := getattr(schedule, "end", 0) or getattr(schedule, "steps", 0):
            return length
        return longest or 10 * getattr(schedule, "warmup", 0)

    return max((reach(schedule) for _, schedule in _schedules(recipe)), default=0)


def _plot_schedules(recipe: tw.Recipe, steps: int, title: str, path: Path) -> None:
    """One panel for the rates as they are applied, and one for each other schedule."""
    with needs("race"):
        from matplotlib.figure import Figure

    factor = recipe.schedule or tw.schedules.Constant()
    rules = {"rule": recipe.rule, **(recipe.overrides or {})}
    panels = {"learning rate": {f"{k} ({r.name})": factor * r.lr for k, r in rules.items()}}
    for name, schedule in _schedules(recipe):
        if name != "schedule" and not name.endswith(".lr"):
            panels[name] = {name: schedule}
    if recipe.prune and isinstance(sparsity := recipe.prune.sparsity, float):
        panels["prune.sparsity"] = {"": tw.schedules.Constant(sparsity)}

    at = np.unique(np.linspace(0, steps, 4001).astype(np.int64))
    figure = Figure(figsize=(7, 1 + 1.9 * len(panels)), dpi=150, layout="constrained")
    figure.suptitle(title, parse_math=False)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, curves) in zip(column, panels.items(), strict=True):
        for label, schedule in curves.items():
            axes.plot(at, schedule(at), label=label.replace("$", r"\$"))
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    column[0].legend(frameon=False)
    column[-1].set(xlabel="step", xlim=(0, steps))
    figure.savefig(path)
