"""The least time, with a whole schedule fitted to it, in which an entrant reaches a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from talweg.race.contention import ContentionMeter
from talweg.race.entrants import Entrant
from talweg.race.replicas import Replicas
from talweg.race.results import Run
from talweg.race.trainer import Trainer
from talweg.race.workload import Workload

RUNG = 1.07
"""The ratio between the lengths of run that are tried."""

_RUNGS = range(-40, 11)  # from a fifteenth of the baseline's steps to twice as many
_TURNS = 100


@dataclass(frozen=True)
class Outcome:
    """Of one entrant with one seed.

    Attributes:
        target: The baseline's final loss after its `steps`.
        losses: The entrant's final loss for each length of run that was tried.
        cost: The time of one of its steps over that of one of the baseline's.
    """

    seed: int
    steps: int
    target: float
    losses: dict[int, float]
    cost: float
    contention: float

    @property
    def least_steps(self) -> int | None:
        """Of a run that reached the target. Nothing is interpolated."""
        return min((n for n, loss in self.losses.items() if loss <= self.target), default=None)

    @property
    def speed_up(self) -> float:
        """It is 0 if no run reached the target."""
        return self.steps / (self.least_steps * self.cost) if self.least_steps else 0.0


def measure(
    workload: Workload,
    field: tuple[Entrant, Entrant],
    steps: int,
    seed: int,
    replicas: Replicas,
    earlier: Outcome | None,
) -> Outcome:
    """Search for the shortest run of the entrant that does as well as `steps` of the baseline.

    The first run takes turns with the baseline's, so that a noisy machine slows both alike, and it
    gives the cost of a step for all the others. The search starts where an `earlier` one ended.
    """
    baseline, entrant = field
    known = earlier and earlier.least_steps
    start = round(math.log(known / steps if known else 0.5, RUNG))

    def length(rung: int) -> int:
        return max(round(steps * RUNG**rung), 1)

    def train(*runs: tuple[Entrant, int]) -> list[Run]:
        return train_in_turns(workload, runs, seed, replicas)

    meter = ContentionMeter(replicas.device)
    theirs, ours = train((baseline, steps), (entrant, length(start)))
    contention, losses = meter.contention(), {length(start): _loss(ours)}
    if theirs.loss is None:
        raise ValueError(f"the baseline {theirs.status} on {workload.name} with seed {seed}")

    def reaches(rung: int) -> bool:
        if length(rung) not in losses:
            losses[length(rung)] = _loss(*train((entrant, length(rung))))
        return losses[length(rung)] <= theirs.loss

    find_lowest(reaches, start, stride=1 if known else 2)
    cost = (ours.seconds / ours.steps) / (theirs.seconds / theirs.steps)
    return Outcome(seed, steps, theirs.loss, dict(sorted(losses.items())), cost, contention)


def find_lowest(reaches: Callable[[int], bool], start: int, stride: int) -> int | None:
    """A rung that reaches where the next one down does not: by doubling strides, then bisection."""
    low, high, rung = _RUNGS.start - 1, _RUNGS.stop, start
    while high - low > 1:
        if reaches(rung):
            high, rung = rung, rung - stride
        else:
            low, rung = rung, rung + stride
        stride *= 2
        if low >= _RUNGS.start and high < _RUNGS.stop:
            rung = (low + high) // 2
        rung = min(max(rung, low + 1), high - 1)
    return high if high < _RUNGS.stop else None


def train_in_turns(
    workload: Workload, runs: tuple[tuple[Entrant, int], ...], seed: int, replicas: Replicas
) -> list[Run]:
    trainers = [
        (Trainer(x.for_length(steps), workload, seed, replicas), steps) for x, steps in runs
    ]
    untrained = trainers[0][0].measure()
    for turn in range(1, _TURNS + 1):
        for trainer, steps in trainers:
            while trainer.run.status == "running" and trainer.run.steps < steps * turn / _TURNS:
                trainer.step(trainer.entrant.rate_factor(trainer.run.steps, steps))
    for trainer, _ in trainers:
        trainer.run.curve += [untrained, trainer.measure()]
    return [trainer.finish() for trainer, _ in trainers]


def _loss(run: Run) -> float:
    return math.inf if run.loss is None else run.loss
