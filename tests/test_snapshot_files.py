"""A snapshot's file: its format, and what becomes of a bad one."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from harness import ALL_RULES, error
from hypothesis import given, settings
from hypothesis import strategies as st
from snapshot_helpers import GRADS, START, JaxRun, TorchRun, assert_same_snapshot

import talweg as tw

FIXTURE = Path(__file__).parent / "fixtures" / "snapshot1.safetensors"
"""Written once, by `TorchRun(RECIPE).train(GRADS[:5]).export()`."""

RECIPE = tw.Recipe(
    ALL_RULES["shampoo"],
    tw.schedules.Cosine(20),
    prune=tw.Prune(tw.schedules.SparsityRamp(final=0.5, begin=1, end=11), every=2),
    overrides={"*mix*": ALL_RULES["adafactor"], "*head*": ALL_RULES["prodigy"]},
    average=tw.Average(0.8),
)


@pytest.mark.parametrize("kind", [TorchRun, JaxRun])
def test_a_file_of_format_1_goes_on(kind):
    snapshot, stayed = tw.Snapshot.load(FIXTURE), TorchRun(RECIPE).train(GRADS[:5])
    assert (snapshot.recipe, snapshot.step) == (RECIPE, 5)
    run = kind(RECIPE, stayed.weights()).take(snapshot).train(GRADS[5:])
    assert error(run.weights(), stayed.train(GRADS[5:]).weights(), START) < 1e-3


def test_the_safetensors_library_reads_it(tmp_path):
    run = TorchRun(RECIPE).train(GRADS[:2])
    (snapshot := run.export()).save(tmp_path / "run")
    arrays = safetensors.numpy.load_file(tmp_path / "run")
    expected = {
        f"{name}:{k}": x for name in snapshot.counts for k, x in snapshot.arrays(name).items()
    }
    np.testing.assert_equal(arrays, expected)
    state = run.optimizer.state[run.model["embed"].weight]
    np.testing.assert_equal(arrays["embed.weight:m"], state["m"].numpy())


def test_a_loaded_snapshot_may_be_saved_over_its_own_file_and_outlasts_it(tmp_path):
    (file := tmp_path / "run").write_bytes(FIXTURE.read_bytes())
    snapshot = tw.Snapshot.load(file)
    snapshot.save(file)
    again = tw.Snapshot.load(file)
    file.unlink()
    assert_same_snapshot(snapshot, again)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [0, 5, 100, -1000, -1])
def test_a_truncated_file_is_refused(kept, tmp_path):
    (file := tmp_path / "run").write_bytes(FIXTURE.read_bytes()[:kept])
    with pytest.raises(ValueError, match="run: it is truncated"):
        tw.Snapshot.load(file)


def test_a_foreign_file_is_refused_with_what_it_is(tmp_path):
    file = tmp_path / "run"
    torch.save({}, file)
    with pytest.raises(ValueError, match="not a safetensors file, but a zip archive"):
        tw.Snapshot.load(file)
    safetensors.numpy.save_file({"w": np.zeros(2, "float16")}, file)
    with pytest.raises(ValueError, match="not a snapshot; it may be a model's weights"):
        tw.Snapshot.load(file)
    file.write_bytes(FIXTURE.read_bytes().replace(b'"version": "1"', b'"version": "2"'))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade talweg"):
        tw.Snapshot.load(file)
    with pytest.raises(TypeError, match=r"takes a talweg\.Snapshot.*got a dict"):
        TorchRun(RECIPE).take({"state": {}})


@pytest.fixture(scope="module")
def target():
    return TorchRun(RECIPE).train(GRADS[:1])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(0, 7))
def test_a_flipped_bit_is_refused_before_anything_is_written_or_else_means_nothing(
    tmp_path_factory, target, position, bit
):
    data, before = bytearray(FIXTURE.read_bytes()), target.export()
    data[position] ^= 1 << bit
    (file := tmp_path_factory.mktemp("flipped") / "run").write_bytes(data)
    try:
        target.take(tw.Snapshot.load(file))
    except ValueError as refusal:
        assert str(file) in str(refusal)
        assert_same_snapshot(target.export(), before)
    else:
        assert_same_snapshot(target.export(), tw.Snapshot.load(FIXTURE))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    data = bytearray(FIXTURE.read_bytes())
    data[-1] ^= 1
    (tmp_path / "damaged").write_bytes(data)
    (tmp_path / "run").write_text("old")
    with pytest.raises(ValueError, match="is not as it was written"):
        tw.Snapshot.load(tmp_path / "damaged").save(tmp_path / "run")
    assert {x.name for x in tmp_path.iterdir()} == {"damaged", "run"}
    assert (tmp_path / "run").read_text() == "old"


def test_a_file_with_an_unknown_rule_opens_and_names_it_when_asked(tmp_path):
    class Private(tw.SGD):
        pass

    try:
        TorchRun(Private(momentum=0.9)).export().save(tmp_path / "run")
    finally:
        del tw.Rule._members["private"]
    snapshot = tw.Snapshot.load(tmp_path / "run")
    assert set(snapshot.counts) == set(START)
    with pytest.raises(ValueError, match="unknown rule 'private'"):
        _ = snapshot.recipe


def test_arrays_go_through_memory_one_at_a_time(tmp_path, monkeypatch):
    """NumPy reports its arrays to tracemalloc. benchmarks/snapshot.py measures whole processes."""
    monkeypatch.setattr("talweg.snapshot.tensors._IN_MEMORY", 1000)
    params = [(f"layer{i}.weight", torch.zeros(256, 256, requires_grad=True)) for i in range(16)]
    optimizer = tw.torch.Optimizer(params, tw.AdamW())
    tracemalloc.start()
    try:
        tw.torch.export_state(optimizer).save(tmp_path / "run")
        tw.torch.import_state(optimizer, tw.Snapshot.load(tmp_path / "run"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * params[0][1].nbytes
