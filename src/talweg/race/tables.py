"""The result of a race, as text."""

import math
from collections.abc import Callable, Iterator
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from talweg.engine.report import format_bytes
from talweg.race.results import Result, Run, Spread, Standing, format_loss


def report(result: Result) -> None:
    """Print the table of a race, with its notes and its verdict, as `talweg race` does.

    Args:
        result: What `race` returned.

    Examples:
        >>> tw.race.report(tw.race.race(["adamw"], tiny_task(), steps=5, progress=False))
        custom: 5 steps; ...
        torch-adamw ...
        adamw ...
        The baseline is torch's fused AdamW.
    """
    console = Console(markup=False, highlight=False, emoji=False)
    if result.runs:
        table = _table(result)
        # A figure that is cut short is worse than a line that is too long.
        roomy = console.options.update_width(10_000)
        console.width = max(console.width, console.measure(table, options=roomy).maximum)
        console.print(describe_race(result), style="bold", soft_wrap=True)
        console.print(table, "")
    for note in _notes(result):
        console.print(note, soft_wrap=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_race(result: Result) -> str:
    settings = result.settings
    length = (
        counted(settings["steps"], "step") if settings["steps"] else f"{settings['seconds']:g} s"
    )
    if settings["share"]:
        length += f" of the baseline, {settings['share']:.1%} of its time for the others"
    seeds = len({run.seed for run in result.runs})
    parts = [length, f"median and range of {seeds} seeds" if seeds > 1 else ""]
    parts.append(f"{settings['ranks']} ranks" if settings["ranks"] > 1 else "")
    threads = counted(settings["threads"], "CPU thread")
    parts.append(threads if settings["device"] == "cpu" else settings["device"])
    return f"{settings['workload']}: " + "; ".join(filter(None, parts))


def describe_setting(run: Run) -> str:
    rate = "its own rate" if run.lr is None else f"lr {run.lr:.3g}"
    others = {"momentum": run.momentum, "β2": run.beta2, "decay": run.weight_decay or None}
    return ", ".join([rate, *(f"{key} {x:g}" for key, x in others.items() if x is not None)])


def _table(result: Result) -> Table:
    rows = [_cells(result, standing) for standing in result.standings]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="left" if column == "entrant" else "right")
    verdict = result.verdict
    winners = () if verdict.outcome == "busy" else verdict.leaders
    for row in rows:
        style = "bold green" if row["entrant"] in winners else None
        table.add_row(*(row.get(column, "") for column in columns), style=style)
    return table


def _cells(result: Result, standing: Standing) -> dict[str, str]:
    runs = result.runs_of(standing.name)
    finished = [run for run in runs if run.status == "finished"]
    mishap = next((run.status for run in runs if run.status != "finished"), "")

    def spread(figure: Spread, show: Callable[[float], str], missing: str = "") -> str:
        middle, low, high = (
            show(x) if x < math.inf else missing for x in (figure.median, figure.low, figure.high)
        )
        span = f"{low}–{high}" if figure.high < math.inf else f"at best {low}"
        return f"{middle}\n{span}" if len(runs) > 1 and figure.low < math.inf else middle

    cells = {
        "entrant": standing.name,
        "final\nloss": spread(standing.loss, format_loss, mishap),
        "steps": f"{median(run.steps for run in runs):.0f}",
        "time": _seconds(standing.seconds.median),
        "time to\nbaseline's\nloss": _seconds(standing.seconds_to_baseline.median),
        "share of\nbaseline's\ntime": spread(standing.share_to_baseline, "{:.2f}".format, "–"),
        "optimiser\nms/step": f"{median(run.optimizer_ms for run in runs):.2f}",
        "state": format_bytes(max(run.state_bytes for run in runs)),
        "first\nstep": f"{runs[0].first_step_seconds:.2f} s",
    }
    if len({run.steps for run in result.runs}) == 1 and result.settings["steps"] == runs[0].steps:
        del cells["steps"]  # the title has it
    if any(run.sparsity is not None for run in result.runs):
        cells["sparsity"] = f"{median(run.sparsity or 0 for run in runs):.1%}"
    for key in finished[0].curve[-1].metrics if finished else ():
        value = median(run.curve[-1].metrics[key] for run in finished)
        cells[key.replace("_", "\n")] = f"{value:.4g}"
    return cells


def _seconds(seconds: float) -> str:
    return f"{seconds:.{1 if seconds >= 1 else 2}f} s" if seconds < math.inf else "not reached"


def _notes(result: Result) -> Iterator[str]:
    for name in dict.fromkeys(trial.name for trial in result.trials):
        trials = [trial for trial in result.trials if trial.name == name]
        best = min(trials, key=lambda trial: math.inf if trial.loss is None else trial.loss)
        found = "none finished" if best.loss is None else describe_setting(best)
        edge = "; this is still on the edge of its range" if name in result.on_edge else ""
        yield f"{name}, best of {counted(len(trials), 'trial')}: {found}{edge}."
        if failed := [trial for trial in trials if trial.status == "failed"]:
            yield f"{counted(len(failed), 'trial')} of {name} failed: {failed[0].error}"
    if result.trials and (untuned := _untuned(result)):
        yield f"Not tuned, for want of settings: {', '.join(untuned)}."
    for run in result.runs:
        if run.status != "finished":
            reason = f": {run.error}" if run.error else "."
            yield f"{run.name} {run.status} by step {run.steps} with seed {run.seed}{reason}"
    for name, run in {run.name: run for run in result.runs if run.upturn}.items():
        assert run.upturn and run.loss is not None
        yield (
            f"{name}'s validation loss turned upwards, from {format_loss(run.upturn.loss)} at step "
            f"{run.upturn.step} to {format_loss(run.loss)}: it overfits, or its rate is too high."
        )
    for name, paths in {run.name: run.paths for run in result.runs}.items():
        if paths and not any(path.startswith("fused") for path in paths):
            yield f"{name} ran without a fused kernel: {'; '.join(paths)}."
    if result.interrupted:
        yield "Interrupted" + (
            ": these runs had ended." if result.runs else " before any run ended."
        )
    elif result.ranking:
        yield f"{_verdict(result)} The baseline is torch's fused AdamW."
    elif any(run.status == "finished" for run in result.runs):
        yield "No winner: no entrant finished most of its seeds."
    else:
        yield "No run finished."


def _untuned(result: Result) -> list[str]:
    tuned = {trial.name for trial in result.trials}
    return [standing.name for standing in result.standings if standing.name not in tuned]


def _verdict(result: Result) -> str:
    verdict = result.verdict
    first, *others = verdict.leaders
    if verdict.outcome == "busy":
        worst = max(result.runs, key=lambda run: run.contention)
        return (
            f"No winner, because the machine was busy: other work took {worst.contention:.1f} of "
            f"the cores that {worst.name} needed, which slows entrants unevenly. "
            "Race again when it is idle."
        )
    if verdict.outcome == "too close":
        return f"It is too close to call: the seeds of {first} overlap with {' and '.join(others)}."
    if verdict.outcome == "clear":
        return f"Winner: {first}."
    if len(result.runs_of(first)) > 1:
        return f"Winner: {first}. But that is only a hint, since it did not finish every seed."
    return f"Winner: {first}. But one seed is only a hint: --seeds 3 tells more."
