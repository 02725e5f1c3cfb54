"""`talweg doctor`, on sound frameworks and on broken ones."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest

import talweg as tw
from talweg import cli
from talweg.doctor import worker
from talweg.doctor.frameworks import FRAMEWORKS
from talweg.doctor.problem import RECIPES, Problem

CHECK = re.compile(r"^ *(clipped AdamW|Muon|Shampoo) +\S+ +(\w+) +error (\S+) .*\)  (.+)$", re.M)


@pytest.fixture
def doctor(tmp_path):
    """Runs the command with these modules in front of the installed ones, and without typer."""

    def run(*arguments, absent=(), setup="", **modules):
        absent = ["typer", "rich", *absent]
        modules["sitecustomize"] = f"import sys; sys.modules |= dict.fromkeys({absent})\n{setup}"
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(source)
        path = os.pathsep.join([str(tmp_path), *sys.path])
        command = [sys.executable, "-m", "talweg", "doctor", *arguments]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert not done.stderr
        versions, *sections, verdict = re.split(r"\n\n(?=\S)", done.stdout.strip())
        found = dict(section.split("\n", 1) for section in sections)
        return done.returncode, found | {"versions": versions, "verdict": verdict}

    return run


def test_torch_passes_every_check(capsys):
    assert worker.check_framework("torch", seconds=1000)
    rules, verdicts, errors, paths = zip(*CHECK.findall(capsys.readouterr().out), strict=True)
    assert set(rules) == set(RECIPES) and set(verdicts) == {"ok"}
    assert 0 < min(map(float, errors)) < 1e-4, "float32 is close to float64, and not equal to it"
    assert paths[0] == "fused: Numba"


@pytest.mark.parametrize("name", ["jax", "keras"])
def test_the_other_frameworks_pass_a_check_on_each_device(name, capsys):
    framework = FRAMEWORKS[name]()
    for device in framework.devices():
        assert worker.check_recipe(framework, RECIPES["Muon"], device)
    assert "xla" in capsys.readouterr().out.lower()


def test_half_precision_is_shown_and_has_the_wider_limit(capsys):
    half = tw.Recipe(replace(RECIPES["Muon"].rule, precision="half"))
    assert worker.check_recipe(FRAMEWORKS["torch"](), half, "cpu")
    assert "(limit 1e-02)  fused: Numba, half products" in capsys.readouterr().out


def test_doing_nothing_or_leaving_out_the_clip_is_far_from_the_limit():
    problem, recipe = Problem.draw(), RECIPES["clipped AdamW"]
    assert problem.error(recipe, problem.params) == pytest.approx(1)
    unclipped, _ = FRAMEWORKS["torch"]().train(tw.Recipe(recipe.rule), problem, "cpu")
    assert problem.error(recipe, unclipped) > 0.1


def test_one_nan_is_a_mismatch(capsys):
    class Spoilt(FRAMEWORKS["torch"]):
        def train(self, *arguments):
            params, explanation = super().train(*arguments)
            params[-1][-1] = np.nan
            return params, explanation

    assert not worker.check_recipe(Spoilt(), RECIPES["clipped AdamW"], "cpu")
    assert "MISMATCH  error nan" in capsys.readouterr().out


def test_frameworks_that_are_not_installed_are_no_failure(doctor):
    status, report = doctor(absent=FRAMEWORKS)
    assert (status, report["verdict"]) == (0, "No check failed.")
    for name in FRAMEWORKS:
        assert f"not checked: {name} is not installed" in report[name]
    assert tw.__version__ in report["versions"]
    assert f"numpy=={metadata.version('numpy')}" in report["versions"]


def test_a_wrong_result_fails_the_command(doctor):
    setup = """
if "talweg.doctor.worker" in sys.orig_argv:
    import jax.numpy as jnp
    from talweg.doctor.problem import RECIPES
    jnp.add = jnp.subtract
    del RECIPES["Muon"], RECIPES["Shampoo"]  # they would only add compile time
"""
    status, report = doctor("--only", "jax", setup=setup)
    assert (status, report["verdict"]) == (1, "FAILED: jax")
    assert {verdict for _, verdict, *_ in CHECK.findall(report["jax"])} == {"MISMATCH"}


def test_a_crash_a_failed_import_and_a_hang_are_each_reported_with_their_cause(doctor):
    status, report = doctor(
        "--time-limit=2",
        torch="import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)",
        jax="raise OSError('libcudnn.so.9: cannot open shared object file')",
        keras="import time\ntime.sleep(1000)",
    )
    assert (status, report["verdict"]) == (1, "FAILED: torch, jax, keras")
    assert "Segmentation fault" in report["torch"] and 'torch.py", line 2' in report["torch"]
    assert "libcudnn.so.9" in report["jax"] and "not installed" not in report["jax"]
    assert "no end after 2 s" in report["keras"] and 'keras.py", line 2' in report["keras"]


def test_the_typer_app_lists_it_and_passes_its_arguments_on(capsys):
    assert cli.run(["--help"]) == 0
    assert "doctor" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        cli.run(["doctor", "--help"])
    assert "--time-limit" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        cli.run(["doctor", "--time-limit", "0"])
    assert "must be a positive number" in capsys.readouterr().err
