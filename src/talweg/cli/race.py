"""`talweg race`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_INTERRUPTED = 130


def race(
    entrants: Annotated[
        list[str] | None,
        Argument(
            help="`auto`, rule names, recipe files, or torch optimiser classes "
            "(`torch.optim.RMSprop`, `FILE.py:CLASS`). "
            "By default: auto, adamw, shampoo, soap, muon.",
        ),
    ] = None,
    workload: Annotated[
        str,
        Option(
            help="`text`, `pixels`, `llama`, `conv`, `recurrent`, `regression` or "
            "`FILE.py:FUNCTION`."
        ),
    ] = "text",
    data: Annotated[
        Path | None, Option(help="Your own file or folder to train on.", readable=False)
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Steps per run.")] = None,
    seconds: Annotated[float | None, Option(help="Time per run, instead of steps.")] = None,
    share: Annotated[
        float | None, Option(help="Give the others this share of the baseline's time, as 0.667.")
    ] = None,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    seeds: Annotated[int, Option(help="How many seeds to run.")] = 1,
    tune: Annotated[
        bool, Option("--tune", help="First search rate, momentum, β2 and decay.")
    ] = False,
    trials: Annotated[int, Option(help="Runs that tuning gives each entrant.")] = 24,
    study: Annotated[
        Path | None,
        Option(help="The file that keeps the search.", show_default="race-study.log"),
    ] = None,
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
    import talweg.race
    from talweg.cli.race_files import RaceFiles, inputs_of
    from talweg.race.loading import load_workload

    data = data and data.expanduser()
    task = load_workload(workload, data)
    inputs = inputs_of([workload, *(entrants or [])], task, data)
    study = study or (Path("race-study.log") if tune else None)
    samples = bool(task.samples)
    files = RaceFiles(inputs, json=json, plot=plot, recipe=save, study=study, samples=samples)
    result = talweg.race.race(
        entrants or None,
        task,
        steps=steps,
        seconds=seconds,
        share=share,
        seed=seed,
        seeds=seeds,
        tune=tune,
        trials=trials,
        study=files.study,
        interleave=interleave,
        device=device,
    )
    if result.settings["rank"] == 0:
        try:
            written = list(files.write(result))  # first, in case nobody reads the output any more
        finally:
            talweg.race.report(result)
        for line in written:
            print(line, flush=True)
    if result.interrupted:
        return _INTERRUPTED
    return 0 if any(run.status == "finished" for run in result.runs) else 1
