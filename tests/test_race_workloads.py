"""The built-in workloads."""

import codecs
import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from talweg.race import corpus, plot_samples, race
from talweg.race.baselines import BASELINES
from talweg.race.llama import Llama
from talweg.race.loading import load_workload
from talweg.race.pixels import PixelModel, pixels
from talweg.race.recurrent import Recurrent
from talweg.race.regression import regression
from talweg.race.text import text
from talweg.race.transformer import Transformer

PROSE = "".join(f"Line {n}: the café's {n * n} crêpes.\n" for n in range(200))


def first_batch(workload):
    return next(workload.stream(0))


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("name", ["conv", "regression"])
def test_generated_batches_are_held_out_from_the_usual_seeds(name):
    workload = load_workload(name)
    held_out = workload.validation[0][0]
    assert not any(torch.equal(next(workload.stream(seed))[0], held_out) for seed in range(10))


def test_the_default_text_is_the_standard_library():
    workload = text()
    assert "argparse.py" in {file.name for file in workload.files}
    assert first_batch(workload).shape == (32, 65)
    assert workload.model().blocks[1].qkv.weight.shape == (384, 128)


def test_training_never_sees_a_held_out_page(tmp_path):
    (tmp_path / "pages").write_bytes(b"".join(bytes([65 + page]) * 2048 for page in range(20)))
    workload = text(tmp_path / "pages", batch_size=512)
    held_out = set(torch.cat(workload.validation).unique().tolist())
    assert held_out == {65 + 9, 65 + 19}
    assert set(first_batch(workload).unique().tolist()) == set(range(65, 85)) - held_out


@pytest.mark.parametrize(
    "content",
    [
        PROSE.encode("utf-8-sig"),
        PROSE.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"),
        PROSE.encode("utf-32"),
        PROSE.replace("\n", "\r").encode(),
    ],
    ids=["BOM", "Notepad", "big-endian", "UTF-32", "CR"],
)
def test_text_is_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "plain.txt").write_bytes(PROSE.encode())
    (folder := tmp_path / "folder").mkdir()
    (folder / "saved.txt").write_bytes(content)
    (folder / ".hidden").write_text(PROSE)
    (folder / "race-study.log").write_text(PROSE)
    (folder / "program").write_bytes(bytes(range(256)) * 20)
    expected = first_batch(text(tmp_path / "plain.txt"))
    assert torch.equal(first_batch(text(folder / "saved.txt")), expected)
    assert torch.equal(first_batch(text(folder)), expected)


def test_a_stray_nul_does_not_keep_a_text_out_of_its_folder(tmp_path):
    (tmp_path / "export.txt").write_bytes(b"\0" + PROSE.encode())
    assert text(tmp_path).files == (tmp_path / "export.txt",)


def test_the_smallest_text_and_a_binary_file_still_give_batches(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * 5)
    with pytest.warns(UserWarning, match="does not look like text"):
        workload = text(tmp_path / "bytes")
    assert first_batch(workload).shape == (32, 65)
    assert workload.validation[0].shape == (1, 65)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Transformer(8, 1, 2, 12),
        lambda: PixelModel(2, 8, 1, 2),
        lambda: Llama(8, 1, 2),
        lambda: Recurrent(8, 1),
    ],
    ids=["text", "pixels", "llama", "recurrent"],
)
def test_a_model_cannot_see_what_it_predicts(build):
    torch.manual_seed(0)
    model, x = build(), torch.randint(200, (2, 11))
    changed = x.index_add(1, torch.tensor([6]), torch.full((2, 1), 50))
    before, after = model(x)[:, -11:], model(changed)[:, -11:]
    assert torch.equal(before[:, :6], after[:, :6])
    assert not torch.allclose(before[:, 6], after[:, 6])


def test_a_patch_is_rows_of_pixels_with_their_channels_side_by_side(tmp_path):
    y, x = np.mgrid[:64, :160].astype(np.uint8)
    Image.fromarray(np.stack([y, x, 0 * x + 200], -1)).save(tmp_path / "ramp.png")
    (tmp_path / "notes.txt").write_text("not an image")
    workload = pixels(tmp_path, size=2, batch_size=64)
    for patch in first_batch(workload).tolist():
        y, x = patch[:2]
        assert patch == [y, x, 200, y, x + 1, 200, y + 1, x, 200, y + 1, x + 1, 200]
        assert y < 32 or x < 128
    assert all(y >= 32 and x >= 128 for y, x in workload.validation[0][:, :2].tolist())


def test_sixteen_bit_greys_are_scaled_and_not_cut_off(tmp_path):
    grey = noise(64, 160)[..., 0]
    Image.fromarray(grey).save(tmp_path / "8.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.png")
    assert torch.equal(*(first_batch(pixels(tmp_path / name)) for name in ("8.png", "16.png")))


def test_unusable_images_are_refused_by_name(tmp_path):
    Image.fromarray(noise(40, 40)).save(tmp_path / "small.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "small.png").read_bytes()[:2000])
    (tmp_path / "words.png").write_text(PROSE)
    for name, message in ("small", "has 1 tiles"), ("cut", "truncated"), ("words", "not an image"):
        with pytest.raises(ValueError, match=f"{name}.png.*{message}"):
            pixels(tmp_path / f"{name}.png")


def test_samples_cannot_be_drawn_where_there_are_none(tmp_path):
    result = race(["adamw"], "regression", steps=2, progress=False)
    with pytest.raises(ValueError, match="no samples to draw"):
        plot_samples(result, tmp_path / "samples.png")


def test_the_pixel_model_learns_a_photograph_and_reports_bits_rms_and_samples():
    workload = pixels(size=3, width=16, layers=1, validation_batches=4)
    _, run = race(["adamw"], workload, steps=40, progress=False).runs
    first, last = run.curve[0].metrics, run.curve[-1].metrics
    assert last["bits_per_dim"] == pytest.approx(run.loss / math.log(2))
    assert last["bits_per_dim"] < min(first["bits_per_dim"], 7)
    torch.manual_seed(0)
    weights = torch.nn.utils.parameters_to_vector(workload.model().parameters())
    assert first["parameter_rms"] == pytest.approx(weights.square().mean().sqrt().item())
    assert (run.samples.shape, run.samples.dtype) == ((8, 3, 3, 3), np.uint8)
    assert len(np.unique(run.samples)) > 20


@pytest.mark.parametrize("name", ["llama", "conv", "recurrent", "regression"])
def test_a_built_in_workload_has_its_baseline_repeats_itself_and_learns(name):
    workload = load_workload(name)
    assert (workload.name, workload.baseline) == (name, BASELINES[name].adamw)
    torch.testing.assert_close(first_batch(workload), first_batch(load_workload(name)))
    workload = replace(workload, validation=workload.validation[:1])
    (run,) = race([], workload, steps=80, progress=False).runs
    assert run.loss < 0.95 * run.curve[0].loss


def test_the_arm_is_the_product_of_its_joints_rotations():
    angles, tips = (x.double().numpy() for x in first_batch(regression()))
    expected = np.zeros((len(angles), 3))
    for joint, angle in enumerate(angles.T):
        axis = np.array([[0, 0, 1], [0, -1, 0]][joint % 2])
        expected = Rotation.from_rotvec(angle[:, None] * axis).apply(expected + np.eye(3)[0] / 2)
    assert np.std(tips - expected) == pytest.approx(0.01, rel=0.05)


def test_text_beyond_the_limit_is_sampled_from_all_over_and_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "DATA_LIMIT", 2**22)
    (tmp_path / "large").write_bytes(b"".join(bytes([64 + i]) * 2**20 for i in range(32)))
    tracemalloc.start()
    with pytest.warns(UserWarning, match="holds 32.0 MiB, so the race samples 4.0 MiB"):
        workload = text(tmp_path / "large", batch_size=512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 2**22
    assert first_batch(workload).unique().tolist() == list(range(64, 96, 2))


def test_a_line_end_or_a_character_may_span_two_pieces(tmp_path, monkeypatch):
    (tmp_path / "plain").write_text(PROSE + "\N{GRINNING FACE}" * 99, "utf-8")
    (tmp_path / "saved").write_text(PROSE + "\N{GRINNING FACE}" * 99, "utf-16", newline="\r\n")
    monkeypatch.setattr(corpus, "_PIECE_BYTES", 12)
    assert corpus._read([tmp_path / "saved"], "") == (tmp_path / "plain").read_bytes()


def test_images_beyond_the_limit_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr("talweg.race.pixels.DATA_LIMIT", 20 * 3 * 32 * 32)
    for shade in range(4):
        Image.new("L", (128, 128), shade).save(tmp_path / f"{shade}.png")
    with pytest.warns(UserWarning, match="holds 192.0 KiB, so the race samples 48.0 KiB"):
        workload = pixels(tmp_path, batch_size=256)
    assert first_batch(workload).unique().tolist() == [0, 1, 2, 3]
