"""Tunes every entrant with the same number of runs, in rounds of one run each."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

import talweg as tw
from talweg.race.entrants import Entrant, RecipeEntrant, Tunable
from talweg.race.hyperparameters import Hyperparameters
from talweg.race.progress import Bar
from talweg.race.proposals import within_bounds
from talweg.race.results import Result, Run
from talweg.race.runner import Runner
from talweg.race.search import Search, open_storage
from talweg.race.tables import counted
from talweg.race.trainer import Trainer

_POLL_SECONDS = 0.5


@dataclass
class Tuner:
    """Tunes the entrants. Under torchrun the first rank holds the searches, and directs the others.

    Attributes:
        seed: The seed of every trial.
        trials: How many runs each entrant gets, from all the workers together.
        study: The file that keeps the searches.
    """

    runner: Runner
    seed: int
    trials: int
    study: Path | None
    bar: Bar
    _has_waited: bool = False

    def tune(self, field: Sequence[Entrant], result: Result) -> list[Entrant]:
        """The field at its best settings. The trials go into `result`, even on Ctrl-C."""
        tunable = {x.name: x for x in field if isinstance(x, Tunable) and any(x.hyperparameters)}
        replicas, searches = self.runner.replicas, {}
        auto_rate, problem = self._auto_rate(field[0]), self._fingerprint(field[0])
        with ExitStack() as cleanup:
            if replicas.rank == 0:
                storage = cleanup.enter_context(open_storage(self.study))
                for name, entrant in tunable.items():
                    key = f"{name} {_digest(problem, entrant.describe())}"
                    seeds = _seeds(entrant, auto_rate)
                    searches[name] = search = Search(storage, name, key, seeds, self.trials)
                    cleanup.callback(search.abandon)
                cleanup.callback(_note, searches, result)
            self.bar.expect(sum(self.trials - len(search.trials) for search in searches.values()))
            if stored := sum(len(search.trials) for search in searches.values()):
                self.bar.say(f"Going on from {counted(stored, 'trial')} in {self.study}.")
            while not replicas.first(all(search.done for search in searches.values())):
                self._round(field[0], tunable, searches)
            best = replicas.first({name: search.best for name, search in searches.items()})
        result.trials, result.on_edge = replicas.first((result.trials, result.on_edge))
        return [tunable[x.name].tuned(best[x.name]) if x.name in best else x for x in field]

    def _round(
        self, baseline: Entrant, tunable: dict[str, Tunable], searches: dict[str, Search]
    ) -> None:
        replicas = self.runner.replicas
        asked = {name: setting for name, search in searches.items() if (setting := search.ask())}
        asked = replicas.first(asked)
        if not asked:
            self.bar.advance("waiting for other workers' trials", 0)
            if not self._has_waited:
                self.bar.say(f"Waiting for the last trials of other workers on {self.study}.")
            self._has_waited = True
            time.sleep(_POLL_SECONDS)
            replicas.largest()  # which stops at Ctrl-C
            return
        entrants: list[Entrant] = []
        refused = []
        for name, setting in asked.items():
            try:
                entrants.append(tunable[name].tuned(setting))
            except ValueError as error:
                refused.append(
                    Run(name, self.seed, "failed", error=str(error), **setting._asdict())
                )
        if self.runner.budget.share and baseline.name not in asked:
            entrants.insert(0, baseline)  # whose time sets the others'
        for run in chain(refused, self.runner.run(entrants, self.seed, trial=True)):
            if run.name in asked and run.name in searches:
                searches[run.name].tell(run)
                self.bar.announce(run)

    def _auto_rate(self, baseline: Entrant) -> float:
        """The rate that `auto` would choose for the trials."""
        torch.manual_seed(self.seed)
        recipe = tw.auto(self.runner.expected_steps(baseline))
        with warnings.catch_warnings(action="ignore"):  # they concern an optimiser that never runs
            optimizer = tw.torch.Optimizer(self.runner.workload.model(), recipe, fused=False)
            return float(f"{optimizer.explain().rows[0].base_lr:.3g}")

    def _fingerprint(self, baseline: Entrant) -> str:
        """What a trial's loss depends on besides its entrant, so that no stale trial is reused.

        The losses of a first step and a validation stand for the model's code and its data.
        """
        runner = self.runner
        trainer = Trainer(baseline, runner.workload, self.seed, runner.replicas)
        losses = [f"{loss:.4g}" for loss in (trainer.step(0.0), trainer.measure().loss)]
        device = runner.replicas.device.type
        where = device, runner.replicas.size
        return _digest(runner.workload.name, runner.budget, self.seed, where, trainer.model, losses)


def _seeds(entrant: Tunable, auto_rate: float) -> list[Hyperparameters]:
    """The entrant as it was entered, then at `auto`'s rate, then at its rule's defaults."""
    own = entrant.hyperparameters
    if own.lr and isinstance(entrant, RecipeEntrant) and entrant.recipe.auto_rate:
        return [own._replace(lr=own.lr * x) for x in (1, 2, 0.5)]  # its lr is a factor on that
    pairs = zip(own, within_bounds(entrant.defaults), strict=True)
    defaults = Hyperparameters(*(x if x is None or y is None else y for x, y in pairs))
    at_auto = own._replace(lr=auto_rate) if own.lr else own
    return [own, at_auto, own if entrant.defaults == own else defaults]


def _note(searches: dict[str, Search], result: Result) -> None:
    result.trials = [trial for search in searches.values() for trial in search.trials]
    result.on_edge = [name for name, search in searches.items() if search.on_edge]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
