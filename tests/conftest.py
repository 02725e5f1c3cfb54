import gc
import os
import signal
import sys
import types
from importlib.util import find_spec
from unittest import mock

import pytest
import sampling

# Compiling is most of what JAX and TensorFlow cost here. XLA's own rewrites, which can change the
# numbers, stay on; only the tuning of its machine code is left out. A slice of test_grid.py
# has it on.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)

# A process that was started in the background ignores Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run all of each sampled grid")


def pytest_collection(session):
    """XLA's older emitters compile in half the time. TensorFlow's XLA dies of that flag, so it is
    there only while JAX reads its flags, which it does once."""
    only_cuda = all("test_cuda" in argument for argument in session.config.args)
    if not only_cuda and find_spec("jax") and find_spec("optax"):
        from jax.extend.backend import get_compile_options
        from jax_helpers import QUICK_FLAGS

        with mock.patch.dict(os.environ, XLA_FLAGS=f"{QUICK_FLAGS} {os.environ['XLA_FLAGS']}"):
            get_compile_options(1, 1)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("everything"):
        left_out = sampling.left_out(items)
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """With three frameworks imported, each full pass of the collector takes most of a second."""
    gc.freeze()
    gc.set_threshold(20_000)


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
