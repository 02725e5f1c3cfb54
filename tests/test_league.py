"""`make league`, on a tiny workload."""

import sys
from pathlib import Path

import pytest
import torch
from race_helpers import TASK

import talweg as tw
from talweg.race.entrants import line_up
from talweg.race.replicas import Replicas

sys.path.append(str(Path(__file__).parents[1]))  # the benchmarks are not installed

from benchmarks.league import report
from benchmarks.league.fitted import fitted
from benchmarks.league.speed_up import RUNG, Outcome, find_lowest, measure


@pytest.mark.parametrize("stride", [1, 2])
def test_the_search_finds_the_lowest_rung_from_anywhere(stride):
    for start in (-40, -10, 10):
        for lowest in range(-40, 11):
            assert find_lowest(lambda rung, x=lowest: rung >= x, start, stride) == lowest
        assert find_lowest(lambda _: False, start, stride) is None


def test_the_least_steps_are_those_of_a_whole_run_that_reached_the_baselines_loss():
    outcome = measure(TASK, line_up(["auto"]), 80, 3, Replicas(torch.device("cpu")), None)

    def losses(steps):
        result = tw.race.race([tw.auto(steps)], TASK, steps=steps, seed=3, progress=False)
        return [run.loss for run in result.runs]

    shorter = max(steps for steps in outcome.losses if steps < outcome.least_steps)
    assert outcome.target == losses(80)[0] and shorter >= outcome.least_steps / RUNG - 1
    assert losses(outcome.least_steps)[1] <= outcome.target < losses(shorter)[1]


def test_the_table_has_medians_and_their_geometric_mean(capsys, tmp_path):
    def outcomes(*steps):
        return [Outcome(0, 100, 1.0, {n: 0.9, 5: 1.1}, 1.25, 0.0) for n in steps]

    league = {"a": outcomes(10, 20, 80), "b": outcomes(80, 80, 160)}
    assert report.speed_ups(league) == pytest.approx({"a": 4, "b": 1, "geometric mean": 2})
    league["never"] = [Outcome(0, 100, 1.0, {200: 1.1}, 1.0, 0.0)]
    assert report.speed_ups(league)["geometric mean"] == 0
    report.print_table(league, "auto")
    report.plot(league, "auto", tmp_path / "league.svg")
    out = capsys.readouterr().out
    assert "4.00× (1.00–8.00)" in out and out.count("not reached") == 2
    assert "geometric mean" in (tmp_path / "league.svg").read_text()


def test_a_recipes_schedule_and_rate_are_fitted_to_each_length():
    entrant = fitted(line_up([tw.auto(1000)])[1]).for_length(100)
    assert entrant.recipe.auto_rate.steps == 100
    factors = [entrant.rate_factor(step, 100) for step in range(100)]
    assert factors == pytest.approx([tw.auto(100).schedule(step) for step in range(100)])
    with pytest.raises(ValueError, match="needs a plain lr and a schedule with `steps`"):
        fitted(line_up([tw.Recipe(tw.Muon())])[1])
