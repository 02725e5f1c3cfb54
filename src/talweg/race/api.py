"""The race: a warm-up, tuning if it is asked for, and a run of each entrant for each seed."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

import talweg
from talweg._extras import needs
from talweg.race import settings
from talweg.race.entrants import Entrant, EntrantSpec, line_up
from talweg.race.loading import load_workload
from talweg.race.progress import Bar
from talweg.race.replicas import join
from talweg.race.results import Result
from talweg.race.runner import Budget, Runner, short_collections
from talweg.race.workload import Workload

_TUNING_SEED = 1000  # after the first, so that a stored search serves any usual number of seeds


def race(
    entrants: Iterable[EntrantSpec] | Mapping[str, EntrantSpec] | None = None,
    workload: Workload | str = "text",
    *,
    steps: int | None = None,
    seconds: float | None = None,
    share: float | None = None,
    seed: int = 0,
    seeds: int = 1,
    tune: bool = False,
    trials: int = 24,
    study: str | Path | None = None,
    interleave: bool = False,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Result:
    """Train one model from one seed on the same batches with torch's fused AdamW and each entrant.

    It seeds torch's global generator. On Ctrl-C it returns the runs that have ended, with
    `interrupted` set. Under torchrun, call it on every rank.

    Args:
        entrants: A list, or a dict by name, of rule names, rules, recipes, recipe files and torch
            optimiser classes (or functions from parameters to an optimiser). By default, "auto" and
            the tuned rules.
        workload: What to train: a `Workload`, the name of a built-in one, or "file.py:function".
        steps: The length of each run. It is 100 unless this or `seconds` is given.
        seconds: The training time of each run, instead of `steps`.
        share: Give the other entrants this share of the time that the baseline took.
        seed: The first seed.
        seeds: How many seeds to run each entrant with.
        tune: First search each entrant's rate, momentum, β2 and weight decay, on a seed that the
            race does not use. "auto" has none of these, and runs as it is.
        trials: How many runs tuning gives each entrant.
        study: A file that keeps the trials, so that the search resumes and workers can share it.
        interleave: Let the entrants take turns, so that a noisy machine slows them alike. All their
            models are then in memory together.
        device: The torch device to train on.
        progress: Show a progress bar on standard error.

    Examples:
        >>> entrants = {"ours": tw.AdamW(lr=0.01), "theirs": torch.optim.RMSprop}
        >>> result = tw.race.race(entrants, tiny_task(), steps=5, progress=False)
        >>> [run.name for run in result.runs]
        ['torch-adamw', 'ours', 'theirs']
    """
    budget = Budget(settings.STEPS if steps is seconds is None else steps, seconds, share)
    for name, value, least in (("seed", seed, 0), ("seeds", seeds, 1), ("trials", trials, 1)):
        if not (isinstance(value, int) and least <= value < 2**32):
            raise ValueError(f"{name} must be a whole number in [{least}, 2³²), got {value}")
    if study and not tune:
        raise ValueError("a study keeps the trials of tuning, so give tune (--tune) with it")
    if isinstance(workload, str):
        workload = load_workload(workload)
    if not isinstance(workload, Workload):
        raise ValueError(f"workload must be a Workload or the name of one, got {workload!r:.80}")
    field = line_up(entrants, workload.baseline or settings.BASELINE)
    with join(device) as replicas, Bar(progress and replicas.rank == 0) as bar, short_collections():
        result = Result(
            {"workload": workload.name, **budget.to_dict(), "seed": seed, "seeds": seeds}
            | {"interleave": interleave, "device": str(replicas.device), "ranks": replicas.size}
            | {"rank": replicas.rank, "threads": torch.get_num_threads()}
            | {"torch": str(torch.__version__), "talweg": talweg.__version__}
        )
        runner = Runner(workload, budget, replicas, interleave, bar.advance)
        bar.expect(len(field) * seeds)
        try:
            runner.warm_up(field, seed)
            if tune:
                with needs("race"):  # Optuna takes a second to import
                    from talweg.race.tuning import Tuner
                path = Path(study).expanduser() if study else None
                tuner = Tuner(runner, seed + max(seeds, _TUNING_SEED), trials, path, bar)
                field = tuner.tune(field, result)
            for each in range(seed, seed + seeds):
                _race(field, runner, each, result, bar)
        except KeyboardInterrupt:
            result.interrupted = True
    return result


def _race(field: list[Entrant], runner: Runner, seed: int, result: Result, bar: Bar) -> None:
    baseline = None
    for run in runner.run(field, seed):
        baseline = baseline or run
        run.seconds_to_baseline = run.seconds_to(baseline.loss)
        result.runs.append(run)
        bar.announce(run)
