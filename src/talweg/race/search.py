"""One entrant's search, kept as an Optuna study that other workers may share."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import optuna
import psutil
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from talweg.race.hyperparameters import Hyperparameters
from talweg.race.proposals import propose
from talweg.race.results import Run

_KEPT = ("seed", "status", "loss", "steps", "seconds", "error", *Hyperparameters._fields)


@contextmanager
def open_storage(path: Path | None) -> Iterator[BaseStorage]:
    """Optuna's journal in this file, or its memory. It is silent meanwhile."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield _journal(path) if path else InMemoryStorage()
    finally:
        optuna.logging.set_verbosity(verbosity)


class Search:
    """Hands out `budget` settings among all the workers: first the `seeds`, then proposals.

    Args:
        name: The entrant's.
        key: Tells this search from any other in the storage.
    """

    def __init__(
        self,
        storage: BaseStorage,
        name: str,
        key: str,
        seeds: Sequence[Hyperparameters],
        budget: int,
    ) -> None:
        self._name, self._seeds, self._budget = name, list(dict.fromkeys(seeds)), budget
        self._study = optuna.create_study(storage=storage, study_name=key, load_if_exists=True)
        self._trial: optuna.Trial | None = None

    @property
    def trials(self) -> list[Run]:
        """Those that have ended, here or elsewhere."""
        return [Run(self._name, **trial.user_attrs["run"]) for trial in self._ended]

    @property
    def done(self) -> bool:
        return len(self._ended) == self._budget

    @property
    def best(self) -> Hyperparameters:
        """Of equals the first; but if all diverged, the lowest rate."""
        if not (ended := self._ended):
            return self._seeds[0]
        if all(_loss(trial) == math.inf for trial in ended):
            return min(map(_setting, ended), key=lambda setting: setting.lr or 0)
        return _setting(min(ended, key=_loss))

    @property
    def on_edge(self) -> bool:
        """Whether no higher rate than the best one has been tried, or no lower."""
        rates = [lr for trial in self._ended if (lr := _setting(trial).lr)]
        return bool(rates) and self.best.lr in (min(rates), max(rates))

    def ask(self) -> Hyperparameters | None:
        """The next setting to run, or None if the rest of the budget is with other workers."""
        if len(self._claimed()) >= self._budget:
            return None
        self._trial = trial = self._study.ask()
        trial.set_user_attr("worker", [socket.gethostname(), os.getpid()])
        earlier = [other for other in self._claimed() if other.number < trial.number]
        if len(earlier) >= self._budget:  # another worker was quicker
            self.abandon()
            return None
        setting = self._choose(earlier, trial.number)
        for key, value in setting._asdict().items():
            if value is not None:
                trial.suggest_float(key, value, value)  # where Optuna's own tools look for it
        trial.set_user_attr("setting", list(setting))
        return setting

    def tell(self, run: Run) -> None:
        """Record the run of the setting that was last asked for."""
        assert self._trial
        self._trial.set_user_attr("run", {key: getattr(run, key) for key in _KEPT})
        self._study.tell(self._trial, math.inf if run.loss is None else run.loss)
        self._trial = None

    def abandon(self) -> None:
        """Give back a trial that will not end, so that it can be run again."""
        if self._trial:
            self._study.tell(self._trial, state=TrialState.FAIL, skip_if_finished=True)
        self._trial = None

    @property
    def _ended(self) -> list[FrozenTrial]:
        return self._study.get_trials(False, [TrialState.COMPLETE])[: self._budget]

    def _claimed(self) -> list[FrozenTrial]:
        """The trials that have ended, or are in the hands of a worker that seems to be alive."""
        trials = self._study.get_trials(False, [TrialState.COMPLETE, TrialState.RUNNING])
        longest = max((x.duration for x in trials if x.duration), default=timedelta(minutes=10))
        patience = 5 * longest + timedelta(minutes=1)
        return [x for x in trials if x.state == TrialState.COMPLETE or _is_alive(x, patience)]

    def _choose(self, earlier: Sequence[FrozenTrial], number: int) -> Hyperparameters:
        """Workers that are choosing at this moment take the untried seeds in their order."""
        chosen = [trial for trial in earlier if "setting" in trial.user_attrs]
        untried = [seed for seed in self._seeds if seed not in map(_setting, chosen)]
        if untried := untried[len(earlier) - len(chosen) :]:
            return untried[0]
        tried = [(_setting(x), _loss(x)) for x in chosen if x.state == TrialState.COMPLETE]
        pending = [_setting(x) for x in chosen if x.state == TrialState.RUNNING]
        return propose(tried, pending if chosen else self._seeds, seed=number)


def _journal(path: Path) -> JournalStorage:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(10)
        if start and start != b'{"op_code"':
            raise ValueError(f"{path} is not a stored search, and a search would write to it")
    return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))


def _is_alive(trial: FrozenTrial, patience: timedelta) -> bool:
    """A worker on this machine can be looked for. One on another is trusted for a while."""
    host, process = trial.user_attrs.get("worker", (None, None))
    if host == socket.gethostname() and not psutil.pid_exists(process):
        return False
    return trial.datetime_start is not None and datetime.now() - trial.datetime_start < patience


def _setting(trial: FrozenTrial) -> Hyperparameters:
    return Hyperparameters(*trial.user_attrs["setting"])


def _loss(trial: FrozenTrial) -> float:
    return math.inf if trial.value is None else trial.value
