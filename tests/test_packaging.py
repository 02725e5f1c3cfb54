"""Real installs, into environments that hold only what the package declares that it needs.

The dependencies are links to those already installed, so nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from talweg import _extras

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

TRAINING = {
    "torch": """
import torch
w = torch.nn.Parameter(torch.ones(3))
optimizer = tw.torch.Optimizer([w], tw.SGD(lr=0.25))
w.sum().backward()
optimizer.step()
assert "fused" in optimizer.explain()
print(w.tolist())
""",
    "jax": """
import jax, optax
w, tx = jax.numpy.ones(3), tw.jax.optimizer(tw.SGD(lr=0.25))
updates, _ = jax.jit(tx.update)(w, tx.init(w), w)
print(optax.apply_updates(w, updates).tolist())
""",
    "keras": """
import keras
w = keras.Variable([1.0, 1.0, 1.0])
tw.keras.Optimizer(tw.SGD(lr=0.25)).apply([keras.ops.ones(3)], [w])
print(w.numpy().tolist())
""",
}


def run(*command, cwd=None, check=True):
    env = {key: x for key, x in os.environ.items() if not key.startswith(("KERAS_BACKEND", "GIT_"))}
    env["PYTHONPATH"] = str(ROOT / "tests" / "startup")
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def closure(*texts):
    """The names of all the distributions that these requirements bring in, besides talweg."""
    seen, waiting = set(), [(text, "") for text in texts]
    while waiting:
        text, parent_extra = waiting.pop()
        need = Requirement(text)
        if need.marker and not need.marker.evaluate({"extra": parent_extra}):
            continue
        name = canonicalize_name(need.name)
        for extra in ("", *need.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                own = EXTRAS[extra] if name == "talweg" and extra else PROJECT["dependencies"]
                further = own if name == "talweg" else metadata.requires(name) or []
                waiting += [(text, extra) for text in further]
    return {name for name, _ in seen} - {"talweg"}


def install(folder, extra, source, *tools):
    """Make an environment, install talweg with pip, and return the folder of its commands."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    name = f"talweg[{extra}]" if extra else "talweg"
    for distribution in map(metadata.distribution, closure(name, *tools)):
        tops = {
            line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").split()
        }
        for top in tops - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
    run(*pip, "--no-index", "--no-build-isolation", "--no-cache-dir", f"{name} @ {source}")
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, ROOT)
    (file,) = folder.glob("*.whl")
    return file


def check_race(tmp_path, *command):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    done = run(*command, "race", "adamw", "--steps", "2", "--json", "r.json", cwd=elsewhere)
    baseline, ours = json.loads((elsewhere / "r.json").read_text())["runs"]
    assert ours["loss"] == pytest.approx(baseline["loss"], rel=1e-4)
    assert ours["loss"] < ours["curve"][0]["loss"]
    assert "Winner" in done.stdout and "without a fused kernel" not in done.stdout
    assert (elsewhere / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_wheel_holds_all_of_the_source_and_its_type_marker(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    source = {str(file.relative_to(ROOT / "src")) for file in (ROOT / "src").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == source | {"talweg/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_wheel_races_from_another_folder(wheel, tmp_path):
    check_race(tmp_path, install(tmp_path / "env", "race", wheel.as_uri()) / "talweg")


def test_an_install_from_a_git_url_races_from_another_folder(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=repository)
    commands = install(tmp_path / "env", "race", f"git+file://localhost{repository}", "hatchling")
    shutil.rmtree(repository)
    check_race(tmp_path, commands / "python", "-m", "talweg")


@pytest.mark.parametrize("extra", TRAINING)
def test_an_extra_trains_with_the_other_frameworks_absent(extra, wheel, tmp_path):
    others = sorted(TRAINING.keys() - {extra})
    absent = f"import importlib.util as u; assert not any(map(u.find_spec, {others}))"
    python = install(tmp_path / "env", extra, wheel.as_uri()) / "python"
    done = run(python, "-c", f"{absent}\nimport talweg as tw\n{TRAINING[extra]}", cwd=tmp_path)
    assert json.loads(done.stdout.splitlines()[-1]) == [0.75] * 3


def test_a_missing_extra_is_named_in_one_sentence(wheel, tmp_path):
    commands = install(tmp_path / "env", "", wheel.as_uri())
    script = """
import talweg as tw
tw.Recipe(tw.SOAP()).save("recipe.toml")
for extra in ("torch", "jax", "keras", "race"):
    try:
        getattr(tw, extra)
    except ModuleNotFoundError as error:
        print(error)
"""
    lines = run(commands / "python", "-c", script, cwd=tmp_path).stdout.splitlines()
    command = run(commands / "talweg", "race", cwd=tmp_path, check=False)
    assert command.returncode == 1
    lines += command.stderr.splitlines()
    for line, extra in zip(lines, ["torch", "jax", "keras", "race", "race"], strict=True):
        assert f"is not installed; install talweg[{extra}]" in line


def test_neither_the_import_nor_the_light_commands_load_a_framework():
    script = "import sys, talweg, talweg.nn, talweg.cli as c; c.run(['list']); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script).stdout.splitlines()[-1].split())
    assert "talweg.rules" in loaded
    assert not loaded & {"torch", "numba", "triton", "jax", "optax", "keras", "tensorflow"}


def test_the_pins_and_the_floors_in_error_messages_agree_with_the_declared_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): Version(version) for name, version in pairs}
    assert not any(pin.local for pin in pins.values())
    public = [text for extra in EXTRAS if extra != "dev" for text in EXTRAS[extra]]
    needs = [x for x in map(Requirement, PROJECT["dependencies"] + public) if x.name != "talweg"]
    assert all(pins[need.name] in need.specifier for need in needs)
    floors = {canonicalize_name(_extras.distribution(k)): x for k, x in _extras.FLOORS.items()}
    declared = {x.name: s.version for x in needs for s in x.specifier if s.operator == ">="}
    assert floors == declared
