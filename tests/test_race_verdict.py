"""Who a race names as its winner, and how sure it is."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from race_helpers import TASK, loss

from talweg.race import Result, Run, Verdict, contention, race, report
from talweg.race.results import Point

SETTINGS = {"workload": "w", "steps": 10, "seconds": None, "share": None}
SETTINGS |= {"ranks": 1, "threads": 1, "device": "cpu"}


def result_of(times, **settings):
    """`times` has, for each entrant and seed, the seconds to the baseline's loss of 10."""
    runs = [
        Run(name, seed, "finished", x or 20, 10, 10.0, x, curve=[Point(10, 10.0, x or 20)])
        for name, seeds in times.items()
        for seed, x in enumerate(seeds)
    ]
    return Result(SETTINGS | settings, runs)


@pytest.mark.parametrize("settings", [{}, {"steps": None, "seconds": 10}])
@pytest.mark.parametrize(
    ("times", "verdict", "words"),
    [
        ({"b": [10] * 3, "x": [4, 5, 6], "y": [7, 8, 9]}, ("clear", "x"), "Winner: x. The"),
        ({"b": [10] * 3, "x": [4, 5, 7], "y": [6, 8, 9]}, ("too close", "xy"), "too close to call"),
        ({"b": [10] * 3, "x": [4, 5, None]}, ("too close", "xb"), "too close to call"),
        ({"b": [10], "x": [4], "y": [4.1]}, ("hint", "x"), "one seed is only a hint"),
    ],
)
def test_a_winner_needs_seeds_that_do_not_overlap(times, verdict, words, settings, capsys):
    report(result := result_of(times, **settings))
    out = capsys.readouterr().out
    assert result.verdict == Verdict(verdict[0], tuple(verdict[1]))
    assert words in out and ("Winner" in out) == (verdict[0] != "too close")
    assert result.to_dict()["verdict"] == {"outcome": verdict[0], "leaders": list(verdict[1])}


def test_a_leader_that_lost_a_seed_is_no_clear_winner(capsys):
    result = result_of({"b": [10] * 3, "x": [4, 5, 6]})
    for run in result.runs[:4]:
        run.status, run.loss, run.seconds_to_baseline = "diverged", None, None
    report(result)
    assert result.verdict.outcome == "hint" and "finish every seed" in capsys.readouterr().out
    result.runs[4].status, result.runs[4].loss = "diverged", None
    report(result)
    assert result.verdict.outcome == "none" and "No winner" in capsys.readouterr().out


def test_a_busy_machine_has_no_winner(capsys):
    result = result_of({"b": [10] * 3, "x": [4, 5, 6]})
    result.runs[4].contention = 0.5
    report(result)
    out = capsys.readouterr().out
    assert result.verdict.outcome == "busy" and "Winner" not in out
    assert "other work took 0.5 of the cores that x needed" in out


@pytest.mark.parametrize(
    ("cores", "threads", "others", "expected"),
    [
        (2, 2, 0, 0),
        (2, 2, 1, 1),
        (16, 16, 1, 1),
        (2, 1, 1, 0),
        (64, 8, 40, 0),
        (64, 8, 58, 2),
        (2, 8, 0, 0),
    ],
)
def test_only_work_on_processors_that_the_race_needs_counts(
    cores, threads, others, expected, monkeypatch
):
    readings = iter([(0, 0, 0), (10, 10 * (others + 1), 10)])
    monkeypatch.setattr(contention.ContentionMeter, "_read", lambda _: next(readings))
    monkeypatch.setattr(contention, "_processor_times", lambda: [{}] * cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert contention.ContentionMeter(torch.device("cpu")).contention() == pytest.approx(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to a processor")
def test_a_real_process_on_the_races_processor_is_noticed():
    allowed = os.sched_getaffinity(0)
    spin = "import os, time\nif not os.fork():\n  end = time.time() + 4\n  os.close(1)\n"
    spin += "  while time.time() < end: pass"  # an orphan, as a child's work would count as ours

    def slow(net, batch):
        time.sleep(0.12 * net.training)
        return loss(net, batch)

    race([], TASK, steps=1, progress=False)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        subprocess.run([sys.executable, "-c", spin], check=True, stdout=subprocess.PIPE)
        result = race([], replace(TASK, loss=slow), steps=10, progress=False)
    finally:
        os.sched_setaffinity(0, allowed)
    assert result.verdict.outcome == "busy"


def test_a_validation_loss_that_turns_upwards_is_noted(capsys):
    x = next(TASK.stream(5))[0]
    one_batch = [(x, torch.randn(16, 1, generator=torch.Generator().manual_seed(0)) + 1)]
    held_out = [(x, torch.ones(16, 1))]
    overfits = replace(TASK, batches=one_batch)
    result = race(["muon"], replace(overfits, validation=held_out), steps=200, progress=False)
    report(result)
    assert "muon's validation loss turned upwards" in capsys.readouterr().out
    report(race([], TASK, steps=40, progress=False))
    assert "upwards" not in capsys.readouterr().out
