import gc
import os
import signal
import sys
import types
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import sampling
from startup import sitecustomize

# Compiling is most of what JAX and TensorFlow cost here. XLA's own rewrites, which can change the
# numbers, stay on. The tuning of its machine code is left out, and its older emitters are used,
# which take half the time. test_grid.py and keras_mirrored_checks.py also try XLA as it comes.
OLDER_EMITTERS = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    f"--xla_cpu_parallel_codegen_split_count=1 {OLDER_EMITTERS}",
)

STARTUP = Path(sitecustomize.__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))

# A process that was started in the background ignores Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run all of each sampled grid")


def pytest_collection(session):
    """JAX has a flag for the older emitters that one compilation can turn off again. TensorFlow's
    XLA dies of that flag, so it is there only while JAX reads its flags, which it does once."""
    only_cuda = all("test_cuda" in argument for argument in session.config.args)
    if not only_cuda and find_spec("jax") and find_spec("optax"):
        from jax.extend.backend import get_compile_options
        from jax_helpers import QUICK_FLAGS

        others = os.environ["XLA_FLAGS"].replace(OLDER_EMITTERS, "")
        with mock.patch.dict(os.environ, XLA_FLAGS=f"{QUICK_FLAGS} {others}"):
            get_compile_options(1, 1)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("everything"):
        left_out = sampling.left_out(items)
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """With three frameworks imported, each full pass of the collector takes most of a second, and
    some libraries ask for one. So it passes only over what the present file's tests have made."""
    gc.collect()
    gc.freeze()
    with mock.patch.object(gc, "get_freeze_count", lambda: 1):  # to count them is as slow
        yield


@pytest.fixture
def scratch_namespace(monkeypatch, tmp_path):
    """A module for an example to run in, in an empty folder. Its new rules are then forgotten."""
    from talweg import Rule
    from talweg.schedules import Schedule

    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    before = [(family._members, dict(family._members)) for family in (Rule, Schedule)]
    yield vars(module)
    for members, original in before:
        members.clear()
        members.update(original)
