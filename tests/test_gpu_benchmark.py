"""The benchmark of `make gpu`, on its tiny models."""

import math
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from talweg.engine.report import Explanation
from talweg.ops import host

sys.path.append(str(Path(__file__).parents[1]))  # the benchmarks are not installed

from benchmarks.gpu import jax_steps, table, torch_steps
from benchmarks.gpu.cases import MODELS, SMALL_MODELS, Case, Result, cases
from benchmarks.gpu.worker import Worker


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_the_models_have_their_published_sizes():
    sizes = [sum(map(math.prod, Case(model, "AdamW", model.layers).shapes)) for model in MODELS]
    assert sizes == [124_439_808, 1_235_814_400]


def test_the_steps_that_are_called_refreshes_are_the_ones_that_refresh():
    preconditioners = {case.rule: case for case in cases(on_gpu=True) if case.refreshes}
    assert len(preconditioners) == 3
    for case in preconditioners.values():
        for step, phase in enumerate(4 * case.phases):
            assert case.recipe.rule.scalars(host, np.int64(step)).refresh == (phase == "refresh")


@pytest.mark.parametrize(
    ("steps", "rule"),
    [
        (torch_steps, "AdamW, clipped"),
        (torch_steps, "AdamW, 8 bits"),
        (torch_steps, "SOAP"),
        (jax_steps, "AdamW"),
    ],
    ids=["torch-adamw", "torch-8-bits", "torch-soap", "jax-adamw"],
)
def test_a_case_gives_a_row_for_each_kind_of_step(steps, rule):
    case = Case(SMALL_MODELS[0], rule, layers=1)
    result = steps.measure(case)
    assert set(result.ms) == {*case.phases, "peer"} and result.root_failures == 0
    rows = list(table.rows(case, result, target=None))
    assert len(rows) == len(case.phases) and "target" not in "".join(rows)
    if steps is jax_steps:  # which knows its memory on any device: two moments of four bytes
        assert min(result.peak, result.peer_peak) >= 8 * sum(map(math.prod, case.shapes))


def test_a_row_shows_a_missed_target_and_both_peaks():
    result = Result({"step": 3.0, "peer": 4.0}, 2**30, 2**29, "Muon", Explanation(()), 0)
    (row,) = table.rows(Case(MODELS[1], "Muon", layers=8), result, target=0.67)
    assert cells(row)[0] == "Llama 1B, 8/16 layers, 487M"
    assert cells(row)[5:8] == ["0.75 (target ≤ 0.67, MISSED)", "1024", "512"]


def test_the_worker_goes_on_after_a_hang_a_crash_and_a_lack_of_memory():
    with closing(Worker("builtins")) as worker:
        with pytest.raises(TimeoutError):
            worker.call(0.1, "exec", "import time; time.sleep(1000)")
        with pytest.raises(ChildProcessError, match="status 7"):
            worker.call(100, "exec", "import os; os._exit(7)")
        with pytest.raises(MemoryError):
            worker.call(100, "exec", "raise RuntimeError('CUDA out of memory.')")
        assert worker.call(100, "abs", -2) == 2


def test_a_case_is_halved_until_it_fits_and_is_left_out_after_the_deadline(
    tmp_path, monkeypatch, capsys
):
    case = Case(MODELS[1], "AdamW", layers=4)
    (tmp_path / "full_card.py").write_text("def measure(case): raise MemoryError")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Worker("full_card")) as worker:
        assert table.run_case(worker, case, time.monotonic() + 100, target=None)
        assert table.run_case(worker, case, time.monotonic(), target=None)
    rows = [cells(line) for line in capsys.readouterr().out.splitlines()]
    assert [row[0].split()[2] for row in rows] == ["4/16", "2/16", "1/16", "4/16"]
    assert [row[2] for row in rows] == 3 * ["out of memory"] + ["not run: out of time"]
