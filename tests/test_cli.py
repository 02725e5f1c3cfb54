"""The command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

import talweg as tw
from talweg import cli
from talweg.cli.show import horizon, panels
from talweg.recipe.presets import PRESETS

MY_TASK = Path(__file__).parents[1] / "examples/my_task.py"
TASK = ["--workload", f"{MY_TASK}:make", "--steps", "10"]
RECIPE = """
rule: {name: AdamW, lr: 1e-2}
schedule: {name: cosine, steps: 1_000, warmup: 2}
prune: {sparsity: {name: sparsity_ramp, final: 0.5, end: 8}, every: 2}
"""
# A gloo thread that outlives Python aborts the process, but only now and then. This shows each one.
NAME_THREADS_AT_EXIT = """
import atexit, pathlib, sys

@atexit.register
def name_threads():
    for name in pathlib.Path("/proc/self/task").glob("*/comm"):
        print("at exit:", name.read_text(), file=sys.stderr)
"""


@pytest.fixture
def talweg(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds run.yaml, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("run.yaml").write_text(RECIPE)
    return lambda *arguments: (cli.run(list(arguments)), *capsys.readouterr())


def files():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_a_race_prints_its_table_and_writes_its_files(talweg):
    status, out, _ = talweg("race", "SOAP", "run.yaml", *TASK, "--seeds", "2", "--json", "r.json")
    result = json.loads(Path("r.json").read_text())
    assert status == 0
    assert [run["name"] for run in result["runs"]] == ["torch-adamw", "soap", "run.yaml"] * 2
    for standing in result["standings"]:
        (row,) = (line for line in out.splitlines() if line.startswith(f"{standing['name']} "))
        assert f"{standing['loss']['median']:#.4g}" in row
        assert ("50.0%" in row) == (standing["name"] == "run.yaml")
    winner = next(run for run in result["runs"] if run["name"] == result["winner"])
    assert tw.load("race-winner.yaml") == tw.Recipe.from_dict(winner["recipe"])
    assert len(Image.open("race.png").getcolors(2**24)) > 100


def test_a_tuned_race_against_the_clock_saves_the_settings_that_won(talweg):
    options = "--seconds 0.02 --share 0.5 --tune --trials 2 --interleave --seed 7 --device cpu"
    paths = "--json r.json --save won.toml --plot r.svg"
    status, out, _ = talweg("race", "sgd", *TASK[:2], *options.split(), *paths.split())
    result = json.loads(Path("r.json").read_text())
    assert status == 0 and out.count("best of 2 trials") == 2 and Path("race-study.log").exists()
    assert result["settings"].items() >= {"seconds": 0.02, "share": 0.5, "seed": 7}.items()
    winner, recipe = min(result["runs"], key=lambda run: run["loss"]), tw.load("won.toml")
    assert (recipe.rule.lr, recipe.schedule.steps) == (winner["lr"], winner["steps"])


def test_a_race_on_the_users_own_images_saves_samples_and_spares_its_inputs(talweg):
    Image.effect_noise((160, 64), 30).save("race.png")
    shutil.copy("run.yaml", "race-winner.yaml")
    Path("task.py").write_text(
        "from talweg.race.pixels import pixels\n"
        "def make(data): return pixels(data, size=2, width=8, layers=1)\n"
    )
    before = files()
    arguments = "race baseline --workload task.py:make --data race.png --steps 2"
    status, out, err = talweg(*arguments.split())
    assert status == 0 and "bits" in out and "parameter_rms" in err
    assert files().items() >= before.items()
    assert {"race-2.png", "race-2-samples.png", "race-winner-2.yaml"} <= files().keys()


def test_ctrl_c_reports_what_has_ended_and_names_no_winner(talweg):
    Path("impatient.py").write_text(
        "import signal, torch\n"
        "class Impatient(torch.optim.SGD):\n"
        "    def step(self):\n"
        "        if self.param_groups[0]['lr']: signal.raise_signal(signal.SIGINT)\n"
    )
    status, out, _ = talweg("race", "impatient.py:Impatient", *TASK, "--json", "r.json")
    result = json.loads(Path("r.json").read_text())
    assert status == 130 and "torch-adamw" in out and "Interrupted" in out
    assert (len(result["runs"]), result["interrupted"], result["winner"]) == (1, True, None)
    assert Path("race.png").exists() and not Path("race-winner.yaml").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("race --data empty.txt", "empty.txt has 0 bytes"),
        ("race --data run.yaml", "a race needs 1280 or more"),
        ("race --data folder", "folder has 0 bytes"),
        ("race --data absent.txt", "absent.txt: No such file"),
        ("race --data loop", "loop: Too many levels of symbolic links"),
        ("race --data book.txt --workload pixels", "book.txt is not an image"),
        ("race --data book.txt --json book.txt", "it is an input"),
        ("race --data book.txt --json alias.json", "it is an input"),
        ("race --data book.txt run.yaml --save ./run.yaml", "it is an input"),
        ("race --workload task.py:make --json task.py", "it is an input"),
        ("race --data book.txt --json r.json --save r.json", "it is the file for the JSON"),
        ("race --data book.txt --json absent/r.json", "there is no folder absent"),
        ("race --data book.txt --json folder", "it is a folder"),
        ("race --data book.txt --json loop", "symbolic links"),
        ("race --data book.txt --plot r.gif", "must end in one of .png"),
        ("race --data book.txt --save r.txt", "must end in one of .yaml"),
        ("race --data book.txt absent.yaml", "absent.yaml: No such file"),
        ("race --data book.txt wrong.yaml", "wrong.yaml: rule: unknown rule 'saop'"),
        ("race --workload absent.py:make", "absent.py: no such file"),
        ("race --workload task.py:mkae", "did you mean 'make'"),
        ("race --workload task.py:model", "must return a Workload"),
        ("race --workload task.py:make --data book.txt", "cannot be called with the path"),
        ("race --steps many", "--steps"),
        ("race --step 3", "--steps"),
        ("show wrong.yaml", "did you mean 'soap'"),
        ("show run.yaml --plot run.yaml", "it is an input"),
        ("rase", "race"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(talweg, command, message):
    Path("empty.txt").touch()
    Path("folder").mkdir()
    Path("book.txt").write_text("All work and no play. " * 100)
    Path("alias.json").symlink_to("book.txt")
    Path("loop").symlink_to("loop")
    Path("wrong.yaml").write_text("rule: saop")
    shutil.copy(MY_TASK, "task.py")
    before = files()
    status, out, err = talweg(*command.split())
    assert status in (1, 2) and out == ""
    assert err.startswith("talweg: ") and message in err and err.count("\n") == 1
    assert {name: x for name, x in files().items() if "__pycache__" not in name} == before


def test_an_error_in_the_users_code_has_its_file_and_line_and_a_failed_race_its_status(talweg):
    Path("faulty.py").write_text(
        "from dataclasses import replace\n"
        "from race_helpers import TASK\n"
        "def early(): return int('abc')\n"
        "def batches(seed): yield from zip(range(7), TASK.batches(seed)); raise OSError('shard')\n"
        "def late(): return replace(TASK, batches=lambda seed: (x for _, x in batches(seed)))\n"
    )
    status, _, err = talweg("race", "--workload", "faulty.py:early")
    assert status == 1 and "(faulty.py, line 3)" in err
    status, out, _ = talweg("race", "adamw", "--workload", "faulty.py:late", "--steps", "12")
    assert status == 1 and "OSError: shard (faulty.py, line 4)" in out and "No run finished" in out


def test_names_print_as_they_are_typed(talweg):
    names = ["_best.yaml", "a:smile:.yaml", "[bold]$x$.yaml"]
    for name in names:
        Path(name).write_text("rule: adamw")
    _, out, err = talweg("race", *names, *TASK, "--plot", "p.svg")
    for text in (out, err, Path("p.svg").read_text()):
        assert all(name in text for name in names)


def test_torchrun_gives_one_report_with_the_losses_of_one_process(talweg):
    Path("odd.py").write_text(MY_TASK.read_text().replace("batch_size=64", "batch_size=7"))
    race = ["race", "muon", "--workload", "odd.py:make", "--steps", "10", "--tune", "--trials", "3"]
    race += ["--json"]
    assert talweg(*race, "one.json")[0] == 0
    Path("odd.py").write_text(Path("odd.py").read_text() + NAME_THREADS_AT_EXIT)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launch += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m talweg"
    done = subprocess.run(
        [sys.executable, *launch.split(), *race, "two.json"],
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert "at exit:" in done.stderr or sys.platform != "linux"
    assert "at exit: pt_gloo" not in done.stderr
    assert done.stdout.count("Winner") == done.stdout.count("2 ranks") == 1
    one, two = (json.loads(Path(name).read_text())["runs"] for name in ("one.json", "two.json"))
    assert [run["loss"] for run in two] == pytest.approx([run["loss"] for run in one], rel=1e-4)


def test_show_prints_a_recipe_that_reads_back_and_plots_it(talweg):
    status, out, _ = talweg("show", "run.yaml")
    assert status == 0 and "weight_decay: 0.01" in out
    assert tw.Recipe.from_dict(yaml.safe_load(out)) == tw.load("run.yaml")
    assert Image.open("run-schedules.png").format == "PNG"


def test_show_draws_the_applied_rates_and_the_pruning_ramp():
    s = tw.schedules
    recipe = tw.Recipe(
        tw.SGD(lr=0.5),
        schedule=s.Join([s.Warmup(10), s.LinearDecay(100)], [20]),
        prune=tw.Prune(s.SparsityRamp(final=0.8, end=50)),
        overrides={"*bias": tw.Adam(lr=0.1)},
    )
    drawn = {
        label: curve(70) for panel in panels(recipe).values() for label, curve in panel.items()
    }
    assert drawn == pytest.approx({"rule (sgd)": 0.25, "*bias (adam)": 0.05, "prune.sparsity": 0.8})
    assert horizon(recipe) == 120
    assert horizon(tw.Recipe(tw.SGD(), s.Transformer(512, warmup=4000))) == 40_000


def test_list_names_everything_with_its_arguments(talweg):
    status, out, _ = talweg("list")
    names = {line.strip() for line in out.splitlines()}
    assert status == 0 and {"soap", "sparsity_ramp", "auto", *tw.Rule._members, *PRESETS} <= names
    assert "refresh_every=10" in out and "learning_rate=" in out


def test_help_and_version(talweg):
    assert talweg("--version") == (0, f"talweg {tw.__version__}\n", "")
    assert "race" in talweg()[1]
    assert "--tune" in talweg("race", "--help")[1]
