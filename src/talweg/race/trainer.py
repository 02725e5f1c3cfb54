"""One entrant's training run, and its clock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from talweg.race.entrants import Entrant
from talweg.race.hyperparameters import Hyperparameters, number
from talweg.race.replicas import Replicas
from talweg.race.results import Point, Run
from talweg.race.steppers import now
from talweg.race.workload import Workload


def new_run(entrant: Entrant, seed: int) -> Run:
    setting = Hyperparameters.of(entrant.arguments)
    setting = setting._replace(lr=number(entrant.arguments.get("lr")))  # None if it is scheduled
    return Run(entrant.name, seed, **setting._asdict())


class Trainer:
    """Fills in a `Run`. The clock counts the optimiser's creation and the training steps only."""

    def __init__(self, entrant: Entrant, workload: Workload, seed: int, replicas: Replicas) -> None:
        self.entrant, self._workload, self._replicas = entrant, workload, replicas
        self.run = new_run(entrant, seed)
        torch.manual_seed(seed)
        self.model = workload.model().to(replicas.device)
        self._batches = workload.stream(seed)
        wrapped = replicas.wrap(self.model)
        started = now(replicas.device)
        self._stepper = entrant.stepper(wrapped, workload.loss)
        self._build_seconds = now(replicas.device) - started
        self._set_mode("train")

    @property
    def overhead_seconds(self) -> float:
        """The time spent so far on building the optimiser and stepping it."""
        return self._build_seconds + self._stepper.optimizer_seconds

    def step(self, rate_factor: float | None) -> float:
        """Train on the next batch, and return its loss."""
        run, device = self.run, self._replicas.device
        # Shuffling and dropout then depend on nothing that another entrant has done in between.
        torch.manual_seed(hash((run.seed, run.steps)) % 2**32)
        batch, weight = self._replicas.share(next(self._batches))
        if rate_factor is not None:
            self._stepper.scale_rates(rate_factor)
        started = now(device)
        loss = self._stepper(batch, weight)
        # talweg allocates its state when it is built, and torch in its first step.
        elapsed = now(device) - started + (0 if run.steps else self._build_seconds)
        seconds, worst = self._replicas.largest(elapsed, float(loss))
        run.steps += 1
        run.seconds += seconds
        if not math.isfinite(worst):
            run.status = "diverged"
        return worst

    def measure(self) -> Point:
        """Validate the model as it stands."""
        torch.manual_seed(0)
        with self._evaluating():
            (loss,) = self._replicas.largest(self._workload.validate(self.model))
            metrics = self._workload.metrics(self.model, loss) if self._workload.metrics else {}
        return Point(
            self.run.steps, self.run.seconds, loss, {k: float(metrics[k]) for k in metrics}
        )

    def draw_samples(self) -> None:
        if self._workload.samples:
            with self._evaluating():
                self.run.samples = self._workload.samples(self.model)

    def finish(self) -> Run:
        """Close the run. One that ends with twice the loss that it began with has diverged too."""
        run = self.run
        first, last = run.curve[0].loss, run.curve[-1].loss
        if run.status == "running":
            sound = math.isfinite(last) and last - first <= abs(first)
            run.status, run.loss = ("finished", last) if sound else ("diverged", None)
        run.optimizer_ms = 1000 * self._stepper.optimizer_seconds / max(run.steps, 1)
        run.recipe = self.entrant.recipe_for(run.steps)
        vars(run).update(self._stepper.facts())
        return run

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._set_mode("eval")
        with torch.no_grad(), self._stepper.averaged():
            yield
        self._set_mode("train")

    def _set_mode(self, mode: Literal["train", "eval"]) -> None:
        """Switch the model to this mode, and any optimiser that has modes too.

        Schedule-free optimisers do: in "eval" they put an average of the weights in the model.
        """
        for part in (self.model, *self._stepper.optimizers):
            if switch := getattr(part, mode, None):
                switch()
