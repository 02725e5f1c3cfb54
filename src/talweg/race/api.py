"""The race: a warm-up, tuning if it is asked for, and a run of each entrant for each seed."""

from collections.abc import Iterable, Mapping

import torch

import talweg
from talweg.race import settings
from talweg.race.entrants import Entrant, EntrantSpec, line_up
from talweg.race.loading import load_workload
from talweg.race.progress import Bar
from talweg.race.replicas import join
from talweg.race.results import Result
from talweg.race.runner import Budget, Runner, short_collections
from talweg.race.tuning import Search
from talweg.race.workload import Workload

_MOST_WIDENING = 3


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
    trials: int = 8,
    interleave: bool = False,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Result:
    """Train one model from one seed on the same batches with torch's fused AdamW and each entrant.

    It seeds torch's global generator. On Ctrl-C it returns the runs that have ended, with
    `interrupted` set. Under torchrun, call it on every rank.

    Args:
        entrants: a list, or a dict by name, of rule names, rules, recipes, recipe files and
            torch optimiser classes (or functions from parameters to an optimiser). By default,
            the tuned rules.
        workload: a `Workload`, "text", "pixels" or "file.py:function".
        steps: the length of each run.
        seconds: the training time of each run, instead of `steps`.
        share: gives the other entrants this share of the baseline's time.
        seed: the first seed.
        seeds: how many seeds to run.
        tune: first search each entrant's rate and momentum, on a seed that the race does not use.
        trials: the runs that tuning gives each entrant. While the best setting of any lies on
            the edge of its range all get more, up to three times as many.
        interleave: let the entrants take turns, so that a noisy machine slows them alike. All
            their models are then in memory together.
        device: where to train.
        progress: show a progress bar on standard error.
    """
    budget = Budget(settings.STEPS if steps is seconds is None else steps, seconds, share)
    for name, value, least in (("seed", seed, 0), ("seeds", seeds, 1), ("trials", trials, 1)):
        if not (isinstance(value, int) and least <= value < 2**32):
            raise ValueError(f"{name} must be a whole number in [{least}, 2³²), got {value}")
    field = line_up(entrants)
    if isinstance(workload, str):
        workload = load_workload(workload)
    if not isinstance(workload, Workload):
        raise ValueError(f"workload must be a Workload or the name of one, got {workload!r:.80}")
    with join(device) as replicas, Bar(progress and replicas.rank == 0) as bar, short_collections():
        result = Result(
            {"workload": workload.name, **budget.to_dict(), "seed": seed, "seeds": seeds}
            | {"interleave": interleave, "device": str(replicas.device), "ranks": replicas.size}
            | {"rank": replicas.rank, "threads": torch.get_num_threads()}
            | {"torch": str(torch.__version__), "talweg": talweg.__version__}
        )
        runner = Runner(workload, budget, replicas, interleave, bar.advance)
        bar.expect(len(field) * (seeds + trials * tune))
        try:
            runner.warm_up(field, seed)
            if tune:
                field = _tune(field, runner, seed + seeds, trials, result, bar)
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


def _tune(
    field: list[Entrant], runner: Runner, seed: int, trials: int, result: Result, bar: Bar
) -> list[Entrant]:
    """Each round tries one new setting for every entrant, so all get the same budget."""
    searches = [Search(entrant) for entrant in field]
    for done in range(trials * _MOST_WIDENING):
        if done >= trials:
            if not any(search.on_edge for search in searches):
                break
            bar.expect(len(field))
        proposals = [(search, search.propose()) for search in searches]
        runs = runner.run([search.at(offset) for search, offset in proposals], seed, trial=True)
        for (search, offset), run in zip(proposals, runs, strict=True):
            search.record(offset, run.loss)
            result.trials.append(run)
            bar.announce(run)
    result.on_edge = [search.entrant.name for search in searches if search.on_edge]
    return [search.at(search.best) for search in searches]
