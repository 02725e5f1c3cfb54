"""The race's search, and its storage."""

import functools
import itertools
import math
import re
import signal
from dataclasses import replace

import psutil
import pytest
import torch
from race_helpers import TASK, loss, model

import talweg as tw
from talweg.race import Run, report
from talweg.race.entrants import line_up
from talweg.race.hyperparameters import Hyperparameters
from talweg.race.search import Search, open_storage

race = functools.partial(tw.race.race, progress=False, steps=8, tune=True)

SEEDS = [Hyperparameters(0.01, 0.9, 0.999, 0.0), Hyperparameters(0.03, 0.9, 0.999, 0.0)]


def tried(result):
    return [(x.name, x.lr, x.momentum, x.beta2, x.weight_decay, x.loss) for x in result.trials]


def ended(setting, loss):
    return Run("x", 0, "finished" if loss else "diverged", loss, **setting._asdict())


def test_all_get_the_same_budget_and_race_their_best_on_another_seed(capsys):
    result = race([torch.optim.SGD, "auto"], TASK, trials=6)
    for run in result.runs[:2]:
        own = [trial for trial in result.trials if trial.name == run.name]
        best = min(own, key=lambda trial: trial.loss or math.inf)
        assert len(own) == 6 and best.loss < own[0].loss and best.seed != run.seed
        assert all(getattr(run, key) == getattr(best, key) for key in Hyperparameters._fields)
    assert result.runs[2].recipe == tw.auto(8) and len(result.trials) == 12
    report(result)
    assert "Not tuned, for want of settings: auto." in capsys.readouterr().out


def test_a_search_starts_as_entered_then_at_autos_rate_then_at_the_defaults():
    trials = race(["muon"], TASK, trials=3).trials[3:]
    torch.manual_seed(trials[0].seed)
    hidden = torch.cat([layer.weight.flatten() for layer in model()[0:3:2]])
    auto_rate = pytest.approx(14 * hidden.square().mean().sqrt().item() / math.sqrt(8), rel=5e-3)
    expected = [(0.03, 0.78), (auto_rate, 0.78), (tw.Muon.lr, tw.Muon.momentum)]
    assert [(trial.lr, trial.momentum) for trial in trials] == expected


@pytest.mark.parametrize(
    "best", [Hyperparameters(3.0, 0.97, 0.95, 1e-3), Hyperparameters(2e-5, 0.5, 0.99, 100.0)]
)
def test_the_search_finds_a_distant_optimum_through_divergence(best):
    def miss(x):
        ratios = x.lr / best.lr, (1 - x.momentum) / (1 - best.momentum)
        rest = (1 - x.beta2) / (1 - best.beta2), (x.lr * x.weight_decay + 1e-4) / 3e-3
        return sum(math.log(r) ** 2 for r in ratios) + sum(math.log(r) ** 2 for r in rest) / 10

    with open_storage(None) as storage:
        search = Search(storage, "x", "key", SEEDS, budget=24)
        while setting := search.ask():
            search.tell(ended(setting, 1 + miss(setting) if setting.lr < 20 * best.lr else None))
        assert 0.5 < search.best.lr / best.lr < 2 and miss(search.best) < miss(SEEDS[0]) / 30
        assert search.done and not search.on_edge


def test_an_interrupted_search_resumes_and_ends_as_an_unbroken_one(tmp_path):
    calls = itertools.count()

    def interrupting(net, batch):
        if next(calls) == 70:
            signal.raise_signal(signal.SIGINT)
        return loss(net, batch)

    study, task = tmp_path / "study.log", replace(TASK, loss=interrupting)
    first = race(["sgd"], task, trials=3, study=study)
    assert first.interrupted and 0 < len(first.trials) < 6 and not first.runs
    before = next(calls)
    resumed, spent = race(["sgd"], task, trials=3, study=study), next(calls) - before
    before = next(calls)
    unbroken = race(["sgd"], task, trials=3)
    assert tried(resumed) == tried(unbroken)
    assert next(calls) - before - spent == len(first.trials) * (8 + len(TASK.validation))


def test_a_stored_search_is_not_used_for_another_problem(tmp_path):
    def losses(task, **options):
        return [x.loss for x in race([], task, trials=1, **options).trials]

    study, other = tmp_path / "study.log", replace(TASK, loss=lambda *x: 2 * loss(*x))
    first = losses(TASK, study=study)
    assert losses(other, study=study) == losses(other) != first
    assert losses(TASK, study=study, steps=9) == losses(TASK, steps=9) != first


def test_workers_share_a_budget_and_take_over_from_one_that_died(tmp_path, monkeypatch):
    with open_storage(tmp_path / "log") as one, open_storage(tmp_path / "log") as other:
        a, b, doomed = (Search(x, "x", "key", SEEDS, budget=3) for x in (one, other, other))
        with monkeypatch.context() as patch:  # an earlier process that had this one's number
            patch.setattr(psutil.Process, "create_time", lambda _: 1.0)
            assert doomed.ask() == SEEDS[0]
        assert [a.ask(), b.ask()] == SEEDS
        a.tell(ended(SEEDS[0], 2.0))
        third = a.ask()
        assert third not in SEEDS
        b.tell(ended(SEEDS[1], 1.0))
        assert b.ask() is None and not b.done
        a.tell(ended(third, 3.0))
        assert b.done and b.best == SEEDS[1] and len(b.trials) == 3


def test_trials_that_failed_are_reported_and_run_again_later(tmp_path, capsys):
    def batches(seed):
        yield from itertools.islice(TASK.batches(seed), 5)
        assert not broken, "bad shard"

    task, options = replace(TASK, batches=batches), {"trials": 3, "study": tmp_path / "log"}
    broken = True
    report(first := race([], task, **options))
    assert "3 trials of torch-adamw failed: AssertionError: bad shard" in capsys.readouterr().out
    assert first.runs[0].lr == first.trials[0].lr
    broken = False
    assert tried(race([], task, **options)) == tried(race([], task, trials=3))


def test_a_setting_that_an_optimiser_refuses_is_one_failed_trial():
    def picky(parameters, lr=0.01):
        if lr > 0.1:
            raise ValueError("too high")
        return torch.optim.Adam(parameters, lr)

    result = race([picky], TASK, trials=3, interleave=True)
    assert [trial.status for trial in result.trials[3:5]] == ["finished", "failed"]
    assert "too high (test_race_tuning.py, line" in result.trials[4].error
    assert result.runs[1].status == "finished"


def test_a_search_outlives_a_line_that_was_cut_short(tmp_path):
    race([], TASK, trials=2, study=(study := tmp_path / "log"))
    study.write_bytes(study.read_bytes()[:-30].replace(b'"started"', b'"begun"'))
    study.write_bytes(re.sub(rb"\d{4}(-\d\d-\d\dT)", rb"2000\1", study.read_bytes()))  # long ago
    assert tried(race([], TASK, trials=3, study=study)) == tried(race([], TASK, trials=3))


def test_the_rate_of_a_recipe_under_auto_is_searched_as_a_factor():
    assert [x.lr for x in race([tw.auto(8)], TASK, trials=3).trials[3:]] == [1, 2, 0.5]


def test_a_file_that_is_no_search_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.log").write_text("my notes\n")
    with pytest.raises(ValueError, match="is not a stored search"):
        race([], TASK, trials=1, study=notes)
    assert notes.read_text() == "my notes\n"


def test_a_setting_reaches_rules_schedules_overrides_and_classes():
    cosine, setting = tw.schedules.Cosine(8), Hyperparameters(0.2, 0.5, 0.9, 0.3)
    recipe = tw.Recipe(tw.SOAP(0.1 * cosine), overrides={"a": tw.SGD(0.5), "b": {"lr": 2.0}})
    _, soap, adam, sgd = line_up([recipe, torch.optim.Adam, torch.optim.SGD])
    tuned = soap.tuned(setting).recipe
    assert (tuned.rule.betas, tuned.rule.weight_decay) == ((0.5, 0.9), 0.3)
    rates = tuned.rule.lr(4), tuned.overrides["a"].lr, tuned.overrides["b"]["lr"]
    assert rates == pytest.approx((0.1, 1.0, 4.0))
    assert adam.tuned(setting).factory.keywords == {
        "lr": 0.2,
        "betas": (0.5, 0.9),
        "weight_decay": 0.3,
    }
    assert sgd.hyperparameters == (1e-3, 0.0, None, 0.0)
