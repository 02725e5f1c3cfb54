"""The private parts of Keras that talweg relies on. A new release of Keras fails here first."""

import inspect
import re
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

import talweg as tw
from talweg.keras import _hooks

Optimizer = tw.keras.Optimizer
HOOKS = _hooks.OVERRIDDEN
VERSION = re.escape(f"Keras {keras.__version__}")


def test_these_are_all_the_private_methods_that_are_overridden():
    private = [name for name in vars(Optimizer) if name[0] == "_" and name[1] != "_"]
    assert {name for name in private if hasattr(keras.Optimizer, name)} - {"_api_export_path"} == {
        *HOOKS
    }


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_takes_the_arguments_that_keras_gives(name):
    ours, theirs = (inspect.signature(getattr(cls, name)) for cls in (Optimizer, keras.Optimizer))
    assert len(ours.parameters) == len(theirs.parameters)


def test_keras_calls_the_hooks_in_this_order(monkeypatch):
    calls = []

    def recording(name, hook):
        return lambda *arguments: (calls.append(name), hook(*arguments))[1]

    for name in HOOKS:
        monkeypatch.setattr(Optimizer, name, recording(name, getattr(Optimizer, name)))
    optimizer = Optimizer(tw.SGD(), jit_compile=False, gradient_accumulation_steps=2, use_ema=True)
    weight = keras.Variable(1.0)
    for _ in range(2):
        optimizer.apply([1.0], [weight])
    assert calls == [HOOKS[i] for i in (0, 1, 2, 4, 0, 1, 3, 4)]


def test_the_attributes_that_are_read():
    variables = [keras.Variable(0.0), keras.Variable([0.0])]
    optimizer = Optimizer(tw.SGD(), use_ema=True)
    iterations, rate = optimizer.variables
    assert (iterations is optimizer.iterations, rate is optimizer._learning_rate) == (True, True)
    optimizer.build(variables)
    last = optimizer._get_variable_index(variables[1])
    assert optimizer._model_variables_moving_average[last] is optimizer.variables[-1]
    assert optimizer._var_key(variables[0]) == optimizer._var_key(variables[0].value)
    assert optimizer._distribution_strategy is tf.distribute.get_strategy()


def owners(name):
    return [cls for cls in keras.Optimizer.__mro__ if name in vars(cls)]


@pytest.mark.parametrize("name", [*HOOKS, "_var_key", "_get_variable_index"])
def test_a_keras_without_a_hook_is_refused_by_its_version(name, monkeypatch):
    for cls in owners(name):
        monkeypatch.delattr(cls, name)
    with pytest.raises(RuntimeError, match=f"{VERSION}: its Optimizer has no {name}"):
        Optimizer(tw.SGD())


def test_a_keras_whose_hook_takes_other_arguments_is_refused(monkeypatch):
    name = "_backend_update_step"
    monkeypatch.setattr(owners(name)[0], name, lambda self, grads, variables: None)
    with pytest.raises(RuntimeError, match=f"{VERSION}: .*{name} takes other arguments"):
        Optimizer(tw.SGD())


def test_a_keras_that_passes_over_the_hook_is_refused(monkeypatch):
    optimizer, weight = Optimizer(tw.SGD()), keras.Variable(1.0)
    monkeypatch.delattr(Optimizer, "_backend_update_step")
    with pytest.raises(RuntimeError, match=f"{VERSION}: it called update_step"):
        optimizer.apply([1.0], [weight])
    assert weight.numpy() == 1


def test_a_keras_without_a_private_attribute_is_refused(monkeypatch):
    optimizer = Optimizer(tw.SGD())
    del vars(optimizer)["_distribution_strategy"]
    with pytest.raises(RuntimeError, match=f"{VERSION}: .* no _distribution_strategy"):
        optimizer.build([keras.Variable(1.0)])

    with keras.StatelessScope():
        assert _hooks.in_stateless_scope()
    assert not _hooks.in_stateless_scope()
    monkeypatch.setitem(sys.modules, "keras.src.backend.common.stateless_scope", None)
    with pytest.raises(RuntimeError, match=f"{VERSION}: it has no in_stateless_scope"):
        _hooks.in_stateless_scope()


@pytest.mark.parametrize("imports", ["keras, talweg", "talweg, keras"])
def test_importing_talweg_offers_its_classes_to_keras_in_either_order(imports, tmp_path):
    """Importing the real Keras takes seconds, so a new process does that elsewhere, just once."""
    (tmp_path / "keras.py").write_text(
        "class saving:\n found = {}\n get_custom_objects = lambda: saving.found"
    )
    code = f"import sys, {imports}; print(*keras.saving.found, 'talweg.keras' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    classes = Optimizer, type(tw.keras.schedule(tw.schedules.Constant()))
    assert done.stdout.split() == [*map(keras.saving.get_registered_name, classes), "False"]
