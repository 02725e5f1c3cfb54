"""Trains every entrant once, from one seed, within the budget."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from talweg._config import Config, Positive, Size
from talweg.race.contention import ContentionMeter
from talweg.race.entrants import Entrant
from talweg.race.loading import describe
from talweg.race.replicas import Replicas
from talweg.race.results import Point, Run
from talweg.race.trainer import Trainer, new_run
from talweg.race.workload import NotTorch, Workload

_TURNS = 40
_VALIDATE_EVERY = 5
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Budget(Config):
    """How long runs are: `seconds` if given, or else `steps`.

    With a `share`, that holds for the baseline, and the others get this share of its time.
    """

    steps: Size | None = None
    seconds: Positive | None = None
    share: Positive | None = None

    def _check(self) -> None:
        if (self.steps is None) == (self.seconds is None):
            raise ValueError("give either steps or seconds, not both")

    def read(self, run: Run, baseline: Run) -> tuple[int, int, int]:
        """What `run` has spent, what its next step will cost, and what it may spend in all.

        The unit is steps or microseconds.
        """
        share = None if run is baseline else self.share
        if self.steps and not share:
            return run.steps, 1, self.steps
        seconds = self.steps * _pace(baseline) if self.steps else self.seconds
        assert seconds is not None
        spent, cost, allowed = run.seconds, _pace(run), seconds * (share or 1)
        return round(spent * 1e6), round(cost * 1e6), round(allowed * 1e6)


@dataclass
class Runner:
    """Carries out the runs. Each is cut into turns, so that entrants can take them in rotation."""

    workload: Workload
    budget: Budget
    replicas: Replicas
    interleave: bool
    on_turn: Callable[[str, float], None]
    _first_step_seconds: dict[str, float] = field(default_factory=dict)
    _step_seconds: dict[str, float] = field(default_factory=dict)
    _untrained: dict[int, Point] = field(default_factory=dict)

    def warm_up(self, entrants: Sequence[Entrant], seed: int) -> None:
        """Warm the process up, then give each entrant a few steps on a model that is thrown away.

        They find what cannot run before any time is spent, and they pay for compilation. A second
        step may need a kernel that the first did not; that counts as a cost of the first.
        """
        try:
            self._warm_up_process(entrants[0], seed)
        except NotTorch:
            raise
        except Exception as error:
            raise ValueError(f"the workload cannot run: {describe(error)}") from error
        for entrant in entrants:
            self.on_turn(f"preparing {entrant.name}", 0)
            try:
                self._try_out(entrant, seed)
            except Exception as error:
                raise ValueError(f"{entrant.name} cannot run: {describe(error)}") from error

    def run(self, entrants: Sequence[Entrant], seed: int, *, trial: bool = False) -> Iterator[Run]:
        """The runs, as they end. The baseline comes first. A trial is validated only at its end."""
        baseline = None
        for group in [entrants] if self.interleave else [[entrant] for entrant in entrants]:
            _sweep()
            runs = self._run_together(group, seed, baseline, trial)
            baseline = baseline or next(iter(runs), None)
            yield from runs

    def expected_steps(self, entrant: Entrant) -> int:
        """The length of its runs. Against the clock, that is an estimate from the warm-up."""
        (baseline, its_pace), *_ = self._step_seconds.items()
        steps, share = self.budget.steps, None if entrant.name == baseline else self.budget.share
        if steps and not share:
            return steps
        seconds = (self.budget.seconds or (steps or 0) * its_pace) * (share or 1)
        return max(round(seconds / max(self._step_seconds[entrant.name], 1e-6)), 1)

    def _run_together(
        self, entrants: Sequence[Entrant], seed: int, baseline: Run | None, trial: bool
    ) -> list[Run]:
        """Run these entrants in turns. Without a `baseline`, the first of them is the baseline."""
        runs, trainers = [], []
        for entrant in entrants:
            runs.append(new_run(entrant, seed))
            with self._failing(runs[-1]):  # an optimiser may refuse a setting of the search's
                trainers.append(self._start(entrant, seed))
                runs[-1] = trainers[-1].run
        meter = ContentionMeter(self.replicas.device)
        for turn in range(1, _TURNS + 1):
            for trainer in trainers:
                with self._failing(trainer.run):
                    self._take_turn(trainer, baseline or runs[0], turn, trial)
                self.on_turn(
                    f"tuning {trainer.run.name}" if trial else trainer.run.name, 1 / _TURNS
                )
        (contention,) = self.replicas.largest(meter.contention())
        for trainer in trainers:
            trainer.run.contention = contention
            if trainer.finish().status == "finished" and not trial:
                trainer.draw_samples()
        return runs

    @contextmanager
    def _failing(self, run: Run) -> Iterator[None]:
        """A context in which an error marks this run as failed, and lets the race go on."""
        try:
            yield
        except Exception as error:
            if self.replicas.size > 1:
                raise  # the other ranks cannot know, and would wait for this one
            run.status, run.error = "failed", describe(error)

    def _warm_up_process(self, baseline: Entrant, seed: int) -> None:
        self.workload.check_fresh()
        trainer = Trainer(baseline, self.workload, seed, self.replicas)
        self._untrained[seed] = trainer.measure()
        for _ in range(_WARM_UP_STEPS):
            trainer.step(0.0)
        trainer.draw_samples()

    def _try_out(self, entrant: Entrant, seed: int) -> None:
        _sweep()
        trainer = Trainer(entrant, self.workload, seed, self.replicas)
        totals, clock = [], []
        for _ in range(_WARM_UP_STEPS):
            trainer.step(0.0)
            totals.append(trainer.overhead_seconds)
            clock.append(trainer.run.seconds)
        self._step_seconds[entrant.name] = min(after - before for before, after in pairwise(clock))
        ordinary = min(after - before for before, after in pairwise(totals))
        self._first_step_seconds[entrant.name] = totals[-1] - ordinary * (len(totals) - 1)

    def _start(self, entrant: Entrant, seed: int) -> Trainer:
        entrant = entrant.for_length(self.expected_steps(entrant))
        trainer = Trainer(entrant, self.workload, seed, self.replicas)
        if seed not in self._untrained:
            self._untrained[seed] = trainer.measure()
        trainer.run.curve.append(self._untrained[seed])
        trainer.run.first_step_seconds = self._first_step_seconds[entrant.name]
        return trainer

    def _take_turn(self, trainer: Trainer, baseline: Run, turn: int, trial: bool) -> None:
        run = trainer.run
        while run.status == "running":
            spent, cost, allowed = self.budget.read(run, baseline)
            if run.steps and (spent + cost) * _TURNS > allowed * turn:
                break
            trainer.step(trainer.entrant.rate_factor(spent, allowed))
        due = turn == _TURNS if trial else _validation_due(run, baseline, turn)
        if due and run.status == "running" and run.steps > run.curve[-1].step:
            run.curve.append(trainer.measure())


@contextmanager
def short_collections() -> Iterator[None]:
    """Hide what exists from Python's collector, whose full pass would stall someone's clock."""
    hidden_before = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not hidden_before:
            gc.unfreeze()


def _sweep() -> None:
    """Free the last models off the clock, and hide whatever has been imported for them."""
    gc.collect()
    gc.freeze()


def _validation_due(run: Run, baseline: Run, turn: int) -> bool:
    """Now and then, and at every turn in which the run may pass the baseline's final loss."""
    if turn % _VALIDATE_EVERY == 0:
        return True
    if baseline.status == "running":
        return run is not baseline  # they take turns, so that loss is not known yet
    return baseline.loss is not None and run.may_have_reached(baseline.loss)


def _pace(run: Run) -> float:
    return run.seconds / max(run.steps, 1)
