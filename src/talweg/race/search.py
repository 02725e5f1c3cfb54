"""One entrant's search, kept as an Optuna study that other workers may share."""

import math
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import optuna
import psutil
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from talweg.race.hyperparameters import Hyperparameters
from talweg.race.proposals import propose
from talweg.race.results import Run

_JOURNAL_START = b'{"op_code"'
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

    A trial that fails may have met a passing fault. It counts here, and not for any other search.

    Args:
        storage: Where Optuna keeps the study.
        name: The entrant's name.
        key: Tells this search from any other in the storage.
        seeds: The settings to try first.
        budget: How many trials there are to be in all.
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
        self._failed: set[int] = set()

    @property
    def trials(self) -> list[Run]:
        """Those that have ended, here or elsewhere."""
        return [Run(self._name, **trial.user_attrs["run"]) for trial in self._ended]

    @property
    def done(self) -> bool:
        return len(self._ended) == self._budget

    @property
    def best(self) -> Hyperparameters:
        """The setting with the lowest loss, and the first such if there is a tie.

        If no trial finished, it is the lowest rate that diverged, or else the first seed.
        """
        ran = [trial for trial in self._ended if trial.number not in self._failed]
        if any(_loss(trial) < math.inf for trial in ran):
            return _setting(min(ran, key=_loss))
        return min(map(_setting, ran), key=lambda x: x.lr or 0, default=self._seeds[0])

    @property
    def on_edge(self) -> bool:
        """Whether no higher rate than the best one has been tried, or no lower."""
        rates = [lr for trial in self._ended if (lr := _setting(trial).lr)]
        finished = any(_loss(trial) < math.inf for trial in self._ended)
        return finished and bool(rates) and self.best.lr in (min(rates), max(rates))

    def ask(self) -> Hyperparameters | None:
        """The next setting to run, or None if the rest of the budget is with other workers."""
        if len(self._claimed()) >= self._budget:
            return None
        self._trial = trial = self._study.ask()
        trial.set_user_attr("worker", [socket.gethostname(), *_identity(psutil.Process())])
        trial.set_user_attr("started", time.time())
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
        if run.status == "failed":
            self._failed.add(self._trial.number)
            self._study.tell(self._trial, state=TrialState.FAIL)
        else:
            self._study.tell(self._trial, math.inf if run.loss is None else run.loss)
        self._trial = None

    def abandon(self) -> None:
        """Give back a trial that will not end, so that it can be run again."""
        if self._trial:
            self._study.tell(self._trial, state=TrialState.FAIL, skip_if_finished=True)
        self._trial = None

    @property
    def _ended(self) -> list[FrozenTrial]:
        return list(filter(self._has_ended, self._study.get_trials(False)))[: self._budget]

    def _has_ended(self, trial: FrozenTrial) -> bool:
        return trial.state == TrialState.COMPLETE or trial.number in self._failed

    def _claimed(self) -> list[FrozenTrial]:
        """The trials that have ended, or are in the hands of a worker that seems to be alive."""
        durations = [x.duration.total_seconds() for x in self._ended if x.duration]
        patience = 5 * max(durations, default=600) + 60
        trials = self._study.get_trials(False)
        return [trial for trial in trials if self._has_ended(trial) or _is_alive(trial, patience)]

    def _choose(self, earlier: Sequence[FrozenTrial], number: int) -> Hyperparameters:
        """The next untried seed, or else a proposal.

        Workers that are choosing at the same moment take the untried seeds in their order.
        """
        chosen = [trial for trial in earlier if "setting" in trial.user_attrs]
        untried = [seed for seed in self._seeds if seed not in map(_setting, chosen)]
        if untried := untried[len(earlier) - len(chosen) :]:
            return untried[0]
        tried = [(_setting(x), _loss(x)) for x in chosen if self._has_ended(x)]
        pending = [_setting(x) for x in chosen if not self._has_ended(x)]
        return propose(tried, pending if chosen else self._seeds, seed=number)


def _journal(path: Path) -> JournalStorage:
    if not path.parent.is_dir():
        raise ValueError(f"cannot keep the search in {path}: there is no folder {path.parent}")
    lock = JournalFileOpenLock(str(path))
    lock.acquire()
    try:
        with path.open("a+b") as file:
            file.seek(0)
            if not _JOURNAL_START.startswith(file.read(len(_JOURNAL_START))):
                raise ValueError(f"{path} is not a stored search, and a search would write to it")
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)  # a worker may have died in mid-line
    finally:
        lock.release()
    try:
        return JournalStorage(JournalFileBackend(str(path), lock))
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); delete it to search afresh") from error


def _is_alive(trial: FrozenTrial, patience: float) -> bool:
    """Whether a trial's worker still seems to be running it.

    One on this machine is looked for among the processes. None is trusted for more than `patience`
    seconds.
    """
    if trial.state != TrialState.RUNNING:
        return False
    if "started" not in trial.user_attrs:  # it was asked for a moment ago, or its worker died then
        return trial.datetime_start is not None and _seconds_since(trial.datetime_start) < 10
    host, process, *_ = worker = trial.user_attrs["worker"]
    try:
        if host == socket.gethostname() and worker[1:] != _identity(psutil.Process(process)):
            return False
    except psutil.NoSuchProcess:
        return False
    return time.time() - trial.user_attrs["started"] < patience


def _identity(process: psutil.Process) -> list[float]:
    """A process's id and start time. The id alone comes again in a restarted container."""
    return [process.pid, round(process.create_time())]


def _seconds_since(moment: datetime) -> float:
    return abs((datetime.now() - moment).total_seconds())


def _setting(trial: FrozenTrial) -> Hyperparameters:
    return Hyperparameters(*trial.user_attrs["setting"])


def _loss(trial: FrozenTrial) -> float:
    return math.inf if trial.value is None else trial.value
