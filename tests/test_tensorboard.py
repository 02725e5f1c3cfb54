"""The examples that log to TensorBoard, read back from their event files."""

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray
from trainer_helpers import example


def logged(folder):
    """The values of each tag, in their order."""
    found = {}
    for file in sorted(folder.rglob("events.out.tfevents*")):
        for value in (
            x for event in EventFileLoader(str(file)).Load() for x in event.summary.value
        ):
            if value.metadata.plugin_data.plugin_name == "scalars":
                found.setdefault(value.tag, []).append(float(make_ndarray(value.tensor)))
    return found


@pytest.mark.parametrize(
    ("framework", "loop", "tensors"),
    [("torch", "plain_loop", 28), ("torch", "with_trainer", 28), ("keras", "fit", 4)],
)
def test_the_applied_rate_and_every_figure_are_logged(framework, loop, tensors, tmp_path):
    optimizer = example(f"tensorboard_{framework}", loop)(str(tmp_path), steps=3)
    found = logged(tmp_path)
    assert found["talweg/lr"] == pytest.approx([0, 0.0025, 0.005])
    assert len(optimizer.diagnostics()) == tensors
    for name, figures in optimizer.diagnostics().items():
        assert {key: found[f"{key}/{name}"][-1] for key in figures} == pytest.approx(figures)
