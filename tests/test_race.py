"""The race, through its Python function."""

import contextlib
import functools
import itertools
import json
import math
import signal
from dataclasses import replace

import pytest
import torch
from pytorch_optimizer import ScheduleFreeAdamW
from race_helpers import TASK, batches, loss, model
from torch import nn

import talweg as tw
from talweg.race import Result, Run, report, settings, steppers
from talweg.race.entrants import AutoEntrant, line_up
from talweg.race.results import Point

race = functools.partial(tw.race.race, progress=False)


def train_by_hand(make_optimizer, steps, factor=lambda step: 1, clip=None):
    """The final validation loss of an ordinary loop, from seed 0."""
    torch.manual_seed(0)
    net = model()
    optimizer = make_optimizer(net)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch in itertools.islice(batches(0), steps):
        optimizer.zero_grad()
        loss(net, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
        scheduler.step()
    averages = isinstance(optimizer, tw.torch.Optimizer) and optimizer.recipe.averages
    with optimizer.averaged() if averages else contextlib.nullcontext():
        return sum(loss(net, batch).item() for batch in TASK.validation) / 2


@pytest.fixture
def ticking(monkeypatch):
    """A task on a clock of its own: a forward pass takes 10 ms, and `Slow`'s step 10 more."""
    clock = [0.0]

    def slow_loss(model, batch):
        clock[0] += 0.01
        return loss(model, batch)

    class Slow(torch.optim.Adam):
        def step(self):
            clock[0] += 0.01
            rates.append(self.param_groups[0]["lr"])
            super().step()

    rates = Slow.rates = []
    monkeypatch.setattr(steppers, "perf_counter", lambda: clock[0])
    return replace(TASK, loss=slow_loss), Slow


def test_the_baseline_is_torch_adamw_with_warm_up_decay_and_clipping():
    (run,) = race([], TASK, steps=20).runs
    arguments = {key: getattr(settings.BASELINE, key) for key in ("lr", "betas", "weight_decay")}
    expected = train_by_hand(
        lambda net: torch.optim.AdamW(net.parameters(), **arguments),
        steps=20,
        factor=lambda step: min(step / 2, 1, (20 - step) / 10),
        clip=1.0,
    )
    assert (run.name, run.steps) == ("torch-adamw", 20)
    assert run.loss == pytest.approx(expected, rel=1e-6)
    assert line_up([])[0].stepper(model(), loss).optimizers[0].defaults["fused"]


@pytest.mark.parametrize("interleave", [False, True])
def test_all_see_the_same_weights_batches_and_dropout(interleave):
    rows = list(zip(*next(batches(5)), strict=True))
    task = replace(
        TASK,
        model=lambda: nn.Sequential(nn.Dropout(0.3), model()),
        batches=torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True),
    )
    result = race(["adamw"], task, steps=20, seeds=2, interleave=interleave)
    first, ours, second, ours_again = result.runs
    assert ours.loss == pytest.approx(first.loss, rel=1e-5)
    assert ours_again.loss == pytest.approx(second.loss, rel=1e-5)
    assert abs(first.loss - second.loss) > 1e-3
    assert result.standings[0].loss.high == max(first.loss, second.loss)
    assert ours.seconds_to_baseline is not None


def test_every_rule_enters_by_name_and_its_saved_recipe_repeats_the_run(tmp_path):
    names = [
        *sorted(settings.TUNED | settings.UNTUNED),
        "cautious",
        "schedulefree",
        "cautious(muon)",
    ]
    assert set(names) >= {getattr(tw, x).name for x in tw.__all__ if x.lower() in tw.Rule._members}
    for run in race(names, TASK, steps=20).runs:
        assert run.loss < run.curve[0].loss, run.name
        run.recipe.save(tmp_path / "winner.yaml")
        optimizer = functools.partial(tw.torch.Optimizer, recipe=tw.load(tmp_path / "winner.yaml"))
        assert train_by_hand(optimizer, 20) == pytest.approx(run.loss, rel=1e-4), run.name


def test_a_recipe_runs_as_written_and_reports_its_sparsity(capsys):
    recipe = tw.Recipe(tw.AdamW(lr=0.02), prune=tw.Prune(0.75, every=2))
    result = race({"lean": recipe}, TASK, steps=10)
    dense, lean = result.runs
    expected = train_by_hand(lambda net: tw.torch.Optimizer(net, recipe), 10)
    assert lean.loss == pytest.approx(expected, rel=1e-6)
    assert (dense.sparsity, lean.sparsity, lean.recipe) == (None, 0.75, recipe)
    report(result)
    assert "75.0%" in capsys.readouterr().out


def test_torch_classes_enter():
    def plain(parameters):
        return torch.optim.SGD(parameters, lr=0.05)

    entrants = [
        "torch.optim.RMSprop",
        torch.optim.Muon,
        functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2),
        ScheduleFreeAdamW,
        plain,
        plain,
    ]
    runs = race(entrants, TASK, steps=10).runs
    assert [run.name for run in runs[-3:]] == [
        "pytorch_optimizer.ScheduleFreeAdamW",
        "plain",
        "plain #2",
    ]
    assert all(run.loss < run.curve[0].loss for run in runs)
    weights = sum(parameter.numel() for parameter in model().parameters())
    assert runs[1].state_bytes == 4 * weights + 4 * 6  # one moment, and a count per tensor


def test_the_race_goes_on_after_a_divergence_and_after_a_failure(capsys):
    class Brittle(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls == 4:
                raise RuntimeError("it broke")

    entrants = {"wild": tw.Recipe(tw.SGD(lr=1e6)), "brittle": Brittle, "calm": "adamw"}
    result = race(entrants, TASK, steps=20)
    assert [run.status for run in result.runs] == ["finished", "diverged", "failed", "finished"]
    assert {standing.name for standing in result.ranking} == {"torch-adamw", "calm"}
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [run["loss"] is None for run in plain["runs"]] == [False, True, True, False]
    report(result)
    printed = capsys.readouterr().out
    assert "wild diverged by step" in printed and "RuntimeError: it broke" in printed


def test_ctrl_c_keeps_the_runs_that_have_ended():
    class Impatient(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls == 4:
                signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    result = race([torch.optim.Adam, Impatient, torch.optim.SGD], TASK, steps=5)
    assert result.interrupted
    assert [run.name for run in result.runs] == ["torch-adamw", "torch.Adam"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_the_clock_counts_training_and_not_validation(ticking):
    task, slow = ticking
    baseline, run = race([slow], task, steps=20).runs
    assert (baseline.seconds, run.seconds) == pytest.approx((0.2, 0.4))
    assert (baseline.optimizer_ms, run.optimizer_ms) == pytest.approx((0, 10))
    assert run.first_step_seconds == pytest.approx(0.01)


def test_seconds_give_each_the_same_time_and_a_whole_schedule(ticking):
    task, slow = ticking
    baseline, run = race([slow], task, seconds=0.8).runs
    assert (baseline.steps, run.steps) == (80, 40)
    expected = [1e-3 * min(step / 4, 1, (40 - step) / 20) for step in range(40)]
    assert slow.rates[-40:] == pytest.approx(expected)
    assert baseline.recipe.schedule.steps == 80


@pytest.mark.parametrize("interleave", [False, True])
def test_a_share_is_of_the_baselines_time(ticking, interleave):
    task, slow = ticking
    result = race([slow], task, steps=80, share=0.5, interleave=interleave)
    assert [run.steps for run in result.runs] == [80, 20]
    assert result.standings[1].share.median == pytest.approx(0.5)


def test_the_time_to_the_baselines_loss_is_that_of_the_step_that_reached_it(ticking):
    task, _ = ticking
    fast = functools.partial(torch.optim.Adam, lr=0.012)
    baseline, run = race([fast], task, steps=40).runs

    def after(steps):
        factor = settings.schedule(40)
        return train_by_hand(lambda net: fast(net.parameters()), steps, factor, clip=1.0)

    steps = round(run.seconds_to_baseline / 0.01)
    assert steps % 5 and after(steps) <= baseline.loss < after(steps - 1)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([3, 2, 1], 2),
        ([1.9, 2.1, 1.5], 3),
        ([1.9, math.nan, 1.5], 3),
        ([3, 1.9, 2.001], None),
        ([3, 2.5, 2.0000001], 3),
    ],
)
def test_a_loss_counts_as_reached_when_it_stays_reached(losses, expected):
    curve = [Point(step, step, x) for step, x in enumerate([5, *losses])]
    assert Run("a", 0, "finished", losses[-1], curve=curve).seconds_to(2.0) == expected


def test_the_winner_is_the_first_there_or_against_the_clock_the_lowest():
    def run(name, loss, seconds):
        return Run(name, 0, "finished", loss, seconds=10, seconds_to_baseline=seconds)

    runs = [run("baseline", 2.0, 10), run("low", 1.0, 8), run("quick", 1.5, 4), run("no", 3, None)]
    by_steps = Result({"seconds": None, "share": None}, runs)
    assert [s.name for s in by_steps.ranking] == ["quick", "low", "baseline", "no"]
    assert Result({"seconds": 10, "share": None}, runs).ranking[0].name == "low"


def test_auto_is_a_default_entrant_and_runs_as_its_recipe_does():
    assert [entrant.name for entrant in line_up(None)][:2] == ["torch-adamw", "auto"]
    _, run = race(["auto"], TASK, steps=30).runs
    expected = train_by_hand(lambda net: tw.torch.Optimizer(net, tw.auto(30)), 30)
    assert run.recipe == tw.auto(30) and run.loss == pytest.approx(expected, rel=1e-4)


def test_against_the_clock_auto_is_sized_for_the_steps_that_fit(ticking, monkeypatch):
    sized, for_length = [], AutoEntrant.for_length
    monkeypatch.setattr(AutoEntrant, "for_length", lambda x, n: for_length(x, sized.append(n) or n))
    _, run = race(["auto"], ticking[0], seconds=0.4).runs
    assert sized == [40] and run.recipe == tw.auto(run.steps)


def test_a_workloads_own_baseline_serves_and_starts_the_search():
    task = replace(TASK, baseline=tw.AdamW(0.05, (0.6, 0.9), weight_decay=0.2))
    theirs, ours = race(["adamw"], task, steps=10).runs
    assert (theirs.lr, theirs.momentum, theirs.beta2, theirs.weight_decay) == (0.05, 0.6, 0.9, 0.2)
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-4)
    assert race([], task, steps=2, tune=True, trials=1).trials[0].lr == 0.05


def test_a_model_that_is_not_torchs_is_refused_in_one_sentence():
    import keras

    sentence = "^the race trains torch.nn.Module models only, and this one is a {}$"
    with pytest.raises(ValueError, match=sentence.format("keras.Sequential")):
        replace(TASK, model=keras.Sequential())
    for build, kind in ((keras.Sequential, "keras.Sequential"), (dict, "dict")):
        with pytest.raises(ValueError, match=sentence.format(kind)):
            race([], replace(TASK, model=build))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps must be .* at least 1"),
        ({"steps": 5, "seconds": 1}, "either steps or seconds"),
        ({"seconds": math.nan}, "seconds must be"),
        ({"share": -1}, "share must be"),
        ({"study": "log"}, "give tune"),
        ({"seeds": 0}, "seeds must be"),
        ({"device": "abacus"}, "cannot use the device 'abacus'"),
        ({"device": "cuda:99"}, "cannot use the device"),
        ({"entrants": ["saop"]}, "did you mean 'soap'"),
        ({"entrants": ["torch.optim.RMSProp"]}, "did you mean 'RMSprop'"),
        ({"entrants": [nn.Linear]}, "is not a rule, a recipe or"),
        ({"entrants": [lambda parameters: None]}, "cannot run: .*must return a torch.optim"),
        ({"entrants": [torch.optim.SparseAdam]}, "torch.SparseAdam cannot run"),
        ({"workload": "pixel"}, "did you mean 'pixels'"),
        ({"workload": model}, "must be a Workload"),
        ({"workload": replace(TASK, batches=[])}, "holds no batches"),
        ({"workload": replace(TASK, loss=lambda m, b: m(b))}, r"cannot run: .*test_race.py, line"),
    ],
)
def test_bad_arguments_are_refused_before_the_race(arguments, message):
    with pytest.raises(ValueError, match=message):
        race(**{"entrants": [], "workload": TASK} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": model()}, "a function that builds"),
        ({"batches": batches(0)}, "only once"),
        ({"validation": []}, "no batches"),
    ],
)
def test_a_workload_that_cannot_be_repeated_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(TASK, **change)


def test_a_model_that_is_not_fresh_is_refused():
    shared = model()
    with pytest.raises(ValueError, match="must build a fresh model"):
        race([torch.optim.SGD], replace(TASK, model=lambda: shared), steps=2)
