"""A failed import gives its true cause. Each case is a new process, on packages of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import talweg as tw

REPORT = """
import json, talweg
try:
    talweg.{}
except ImportError as error:
    cause = error.__cause__ and type(error.__cause__).__name__
    print(json.dumps([isinstance(error, ModuleNotFoundError), cause, str(error)]))
"""


class Site:
    """A folder of packages for a Python that sees no others. It starts with NumPy and talweg."""

    def __init__(self, folder):
        self.folder = folder
        numpy = Path(np.__file__).parent
        for package in (Path(tw.__file__).parent, *numpy.parent.glob("numpy*")):
            (folder / package.name).symlink_to(package)

    def add(self, name, version, source="", distribution=None):
        distribution = distribution or name
        (self.folder / name).mkdir()
        (self.folder / name / "__init__.py").write_text(source)
        (info := self.folder / f"{distribution}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{name}/__init__.py,,\n")

    def run(self, *arguments):
        env = os.environ | {"PYTHONPATH": str(self.folder)}
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=60
        )

    def failure(self, driver):
        """Whether the error is a ModuleNotFoundError, the class of its cause, and its message."""
        done = self.run("-c", REPORT.format(driver))
        assert done.stdout, done.stderr
        return tuple(json.loads(done.stdout))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_only_a_package_that_is_absent_is_called_not_installed(site):
    advice = 'install talweg[jax] (in a checkout: pip install ".[jax]").'
    assert site.failure("jax") == (True, None, f"jax is not installed; {advice}")


@pytest.mark.parametrize(
    ("source", "cause", "said"),
    [
        ("raise OSError('libcudnn.so.9:\\n no such file')", "OSError", "libcudnn.so.9: no such"),
        ("import numpy; numpy.float_", "AttributeError", "float_"),
        ("from numpy import gone", "ImportError", "cannot import name 'gone' from 'numpy'"),
        ("raise RuntimeError('jaxlib is too old')", "RuntimeError", "jaxlib is too old"),
        ("import ml_dtypes", "ModuleNotFoundError", "it needs ml_dtypes, which is not"),
        ("", "ModuleNotFoundError", "No module named 'jax.numpy'"),
    ],
)
def test_a_broken_package_is_named_with_its_version_and_the_cause(site, source, cause, said):
    site.add("jax", "0.99.1", source)
    absent, chained, message = site.failure("jax")
    assert (absent, chained) == (False, cause)
    assert message.startswith("jax 0.99.1 is installed, but ") and said in message
    assert "not installed" not in message and "or later" not in message and "\n" not in message


def test_a_release_below_the_floor_is_said_to_be(site):
    site.add("jax", "0.4.30")
    (site.folder / "jax/numpy.py").touch()
    site.add("optax", "0.2.9", "from jax import typeof")
    _, _, message = site.failure("jax")
    assert message.startswith("optax 0.2.9 is installed, but ")
    assert message.endswith("; talweg needs jax 0.8 or later, and found 0.4.30.")


def test_the_version_is_found_under_another_name_of_the_distribution(site):
    site.add("keras", "3.99.0", "raise OSError('no')", distribution="keras_nightly")
    assert site.failure("keras")[2].startswith("keras 3.99.0 is installed")


def test_a_file_that_hides_a_package_is_named_by_its_path(site):
    (site.folder / "jax.py").touch()
    assert f"jax (at {site.folder / 'jax.py'})" in site.failure("jax")[2]


def test_keras_without_its_backend(site):
    site.add("keras", "3.12.0", "from tensorflow.python import eager")
    absent, _, message = site.failure("keras")
    assert not absent and "KERAS_BACKEND" in message
    assert message.startswith("keras 3.12.0 is installed, but its backend, tensorflow, is not")


def test_the_command_says_it_in_one_line(site):
    site.add("typer", "0.3.2", "raise AttributeError('click has changed')")
    done = site.run("-m", "talweg", "list")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("talweg: typer 0.3.2 is installed") and "click has changed" in line


def test_numpy_is_enough_for_json_and_for_reading_toml(site):
    (recipe := tw.Recipe(tw.SOAP(), clip=tw.Clip())).save(site.folder / "given.toml")
    recipe.save(site.folder / "given.yaml")
    script = """
import talweg as tw
tw.load("given.toml").save("copy.json")
recipe = tw.load("copy.json")
for attempt, path in ((tw.load, "given.yaml"), (recipe.save, "a.yml"), (recipe.save, "a.toml")):
    try:
        attempt(path)
    except ModuleNotFoundError as error:
        print(error)
"""
    done = site.run("-c", script)
    no_yaml = "PyYAML is not installed; reading or writing YAML needs it (pip install PyYAML)."
    no_toml = "tomli-w is not installed; writing TOML needs it (pip install tomli-w)."
    assert done.stdout.splitlines() == [no_yaml, no_yaml, no_toml], done.stderr
    assert tw.load(site.folder / "copy.json") == recipe
    assert not list(site.folder.glob("a.*"))
