"""`make league`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks.league import report, speed_up
from benchmarks.league.fitted import fitted
from talweg.cli.outputs import PICTURE_SUFFIXES, Outputs
from talweg.race.baselines import BASELINES
from talweg.race.entrants import line_up
from talweg.race.loading import load_workload
from talweg.race.replicas import join
from talweg.race.runner import Budget, Runner, short_collections


def league(
    workloads: Annotated[
        list[str] | None,
        Argument(help=f"By default {', '.join(BASELINES)}."),
    ] = None,
    entrant: Annotated[str, Option(help="As for `talweg race`.")] = "auto",
    seeds: Annotated[int, Option(min=1)] = 3,
    device: str = "cpu",
    plot: Path = Path("league.png"),
    figures: Annotated[Path | None, Option("--json", help="Write every run's loss here.")] = None,
) -> None:
    """Measure how much sooner an entrant reaches tuned AdamW's loss on each workload."""
    if unknown := set(workloads or ()) - BASELINES.keys():
        raise ValueError(f"{unknown.pop()} is not one of the workloads: {', '.join(BASELINES)}")
    outputs = Outputs([Path(entrant)])
    plot = outputs.claim(plot, "the plot", PICTURE_SUFFIXES)
    figures = figures and outputs.claim(figures, "the JSON")
    found: dict[str, list[speed_up.Outcome]] = {}
    with join(device) as replicas, short_collections():
        for name in workloads or BASELINES:
            tuned = BASELINES[name]
            workload = load_workload(name)
            baseline, rival = line_up({entrant: entrant}, tuned.adamw)
            rival = fitted(rival)
            runner = Runner(workload, Budget(tuned.steps), replicas, False, lambda *_: None)
            runner.warm_up([baseline, rival], seed=0)
            outcome, found[name] = None, []
            for seed in range(seeds):
                outcome = speed_up.measure(
                    workload, (baseline, rival), tuned.steps, seed, replicas, outcome
                )
                found[name].append(outcome)
                print(f"{name}, seed {seed}: {outcome.speed_up:.2f}×", file=sys.stderr, flush=True)
    report.print_table(found, entrant)
    report.plot(found, entrant, plot)
    print(f"Plot: {plot}")
    if figures:
        plain = {name: list(map(asdict, outcomes)) for name, outcomes in found.items()}
        figures.write_text(json.dumps(plain, indent=2) + "\n")


if __name__ == "__main__":
    try:
        typer.run(league)
    except (ValueError, OSError) as error:
        sys.exit(f"league: {error}")
