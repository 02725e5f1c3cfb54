"""What a race found."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from itertools import takewhile
from typing import Any, Literal

import numpy as np

from talweg.race.verdict import Verdict, judge
from talweg.recipe import Recipe

_UPTURN = 0.02


@dataclass(frozen=True)
class Point:
    """A validation, after `step` steps and `seconds` of training."""

    step: int
    seconds: float
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass
class Run:
    """One entrant's training from one seed, as the race recorded it.

    Args:
        name: The entrant's name.
        seed: The seed of the model's weights and of the batches.
        status: How the run ended: "finished", "diverged", or "failed" with an `error`.
        loss: The final validation loss, or None if the run did not finish.
        steps: How many steps it took.
        seconds: Its training time, without fetching batches, validating and compiling.
        seconds_to_baseline: When it reached the baseline's final loss, or None if it never did.
        lr: Its learning rate, or None if that is not a plain number.
        momentum: Its momentum or β1, if it has one.
        optimizer_ms: The mean time of the optimiser's part of a step, in milliseconds.
        first_step_seconds: What building the optimiser and its first step cost, with compilation.
        state_bytes: The size of the optimiser's state.
        sparsity: The share of zeros in the pruned tensors, if the recipe prunes.
        paths: The ways in which talweg ran the update, such as "fused: Numba".
        error: What made the run fail, if it did.
        recipe: The recipe that it ran, or None for a torch optimiser class.
        curve: Its validations, each with a `step`, `seconds`, a `loss` and `metrics`.
        samples: The images that the workload drew from the trained model, if it draws any.
        beta2: Its β2, if it has one.
        weight_decay: Its weight decay, if it has one.
        contention: How many of the processors that it needed were taken by other work.

    Examples:
        >>> run = tw.race.race(["adamw"], tiny_task(), steps=5, progress=False).runs[-1]
        >>> run.name, run.status, run.steps, run.loss == run.curve[-1].loss
        ('adamw', 'finished', 5, True)
    """

    name: str
    seed: int
    status: Literal["running", "finished", "diverged", "failed"] = "running"
    loss: float | None = None
    steps: int = 0
    seconds: float = 0.0
    seconds_to_baseline: float | None = None
    lr: float | None = None
    momentum: float | None = None
    optimizer_ms: float = 0.0
    first_step_seconds: float = 0.0
    state_bytes: int = 0
    sparsity: float | None = None
    paths: list[str] = field(default_factory=list)
    error: str | None = None
    recipe: Recipe | None = None
    curve: list[Point] = field(default_factory=list, repr=False)
    samples: np.ndarray | None = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    beta2: float | None = None
    weight_decay: float | None = None
    contention: float = 0.0

    @property
    def upturn(self) -> Point | None:
        """The lowest validation, if the run ended clearly above it."""
        if self.loss is None or not self.curve:
            return None
        lowest = min(self.curve, key=lambda point: point.loss)
        return lowest if self.loss - lowest.loss > _UPTURN * abs(lowest.loss) else None

    def seconds_to(self, target: float | None) -> float | None:
        """The time of the first validation that reached `target` with no later one above it.

        Nothing is interpolated. Losses are compared as they are printed, so that rounding alone
        does not part two runs of the same maths.

        Args:
            target: A validation loss.
        """
        if target is None or self.loss is None:
            return None
        limit = float(format_loss(target))
        reached = takewhile(lambda p: float(format_loss(p.loss)) <= limit, self.curve[:0:-1])
        return min((point.seconds for point in reached), default=None)

    def may_have_reached(self, target: float) -> bool:
        """Whether twice its latest pace would have taken the loss down to `target` by now."""
        if len(self.curve) < 2:
            return False
        before, last = self.curve[-2:]
        pace = (before.loss - last.loss) / (last.step - before.step)
        return 0 < last.loss - target <= 2 * pace * (self.steps - last.step)


def format_loss(loss: float) -> str:
    return f"{loss:#.4g}".rstrip(".")


@dataclass(frozen=True)
class Spread:
    """A figure over the seeds. A run that lacks it counts as infinite."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread":
        numbers = [math.inf if value is None else value for value in values]
        return cls(statistics.median(numbers), min(numbers), max(numbers))


@dataclass(frozen=True)
class Standing:
    """One entrant's figures over all seeds.

    Each figure has a `median`, a `low` and a `high`. A run that lacks it counts as infinite.

    Args:
        name: The entrant's name.
        loss: Its final validation loss.
        seconds: Its training time.
        share: That time as a share of the baseline's time with the same seed.
        seconds_to_baseline: The time that it took to reach the baseline's final loss.
        share_to_baseline: That time as a share of the baseline's time with the same seed.

    Examples:
        >>> result = tw.race.race(["adamw"], tiny_task(), steps=5, seeds=2, progress=False)
        >>> baseline = result.standings[0]
        >>> baseline.share.median, baseline.loss.low < baseline.loss.high
        (1.0, True)
    """

    name: str
    loss: Spread
    seconds: Spread
    share: Spread
    seconds_to_baseline: Spread
    share_to_baseline: Spread


@dataclass
class Result:
    """What `race` returns: every run, and the standings and the verdict that follow from them.

    Args:
        settings: How the race was set up, such as its workload, length, seeds and device.
        runs: The runs in the order that they ended, the baseline's first.
        trials: The runs that tuning made, if there was any.
        on_edge: The entrants whose best rate was the highest or the lowest that they tried.
        interrupted: Whether Ctrl-C ended the race early.

    Examples:
        >>> result = tw.race.race(["adamw"], tiny_task(), steps=5, progress=False)
        >>> [standing.name for standing in result.standings]
        ['torch-adamw', 'adamw']
        >>> result.best.recipe.save("winner.yaml")
    """

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    trials: list[Run] = field(default_factory=list)
    on_edge: list[str] = field(default_factory=list)
    interrupted: bool = False

    def runs_of(self, name: str) -> list[Run]:
        """One entrant's runs, one for each seed.

        Args:
            name: The entrant's name.
        """
        return [run for run in self.runs if run.name == name]

    @property
    def timed(self) -> bool:
        """Whether the race was against the clock, and not over equal steps."""
        return bool(self.settings["seconds"] or self.settings["share"])

    @property
    def verdict(self) -> Verdict:
        """Who won, and how sure that is."""
        return judge(self)

    @property
    def standings(self) -> list[Standing]:
        """Each entrant's figures over all seeds, in the order of entry."""
        return [self._standing(name) for name in dict.fromkeys(run.name for run in self.runs)]

    @property
    def ranking(self) -> list[Standing]:
        """Those who finished, best first.

        In a race of equal steps, the best is first to the baseline's loss. In one against the
        clock, it has the lowest loss.
        """
        return sorted(
            (standing for standing in self.standings if standing.loss.median < math.inf),
            key=lambda s: (0 if self.timed else s.share_to_baseline.median, s.loss.median),
        )

    @property
    def best(self) -> Run | None:
        """A run of the best entrant that has a recipe, which torch optimiser classes do not."""
        runs = (run for standing in self.ranking for run in self.runs_of(standing.name))
        return next((run for run in runs if run.recipe and run.status == "finished"), None)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the samples, as strict JSON allows: None for what is not finite."""
        winner = None if self.interrupted else next((s.name for s in self.ranking), None)
        found = {"standings": self.standings, "winner": winner, "verdict": self.verdict}
        return _plain({"runs": self.runs} | found | vars(self))

    def _standing(self, name: str) -> Standing:
        runs = self.runs_of(name)
        whole = {run.seed: run.seconds or math.inf for run in self.runs_of(self.runs[0].name)}
        reached = [(run.seconds_to_baseline, whole[run.seed]) for run in runs]
        return Standing(
            name,
            loss=Spread.of(run.loss for run in runs),
            seconds=Spread.of(run.seconds for run in runs),
            share=Spread.of(run.seconds / whole[run.seed] for run in runs),
            seconds_to_baseline=Spread.of(seconds for seconds, _ in reached),
            share_to_baseline=Spread.of(None if s is None else s / total for s, total in reached),
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Recipe):
        return value.to_dict()
    if is_dataclass(value):
        value = {key: x for key, x in vars(value).items() if key != "samples"}
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
