"""The private parts of TensorFlow that talweg uses, and what it does without each."""

import re
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import talweg as tw
from talweg.ops.tensorflow import xp

FACTOR = np.random.default_rng(0).standard_normal((6, 6))
MATRIX = FACTOR @ FACTOR.T


def without_the_context(monkeypatch):
    monkeypatch.delattr(tf.__internal__, "get_enclosing_xla_context")


def without_the_solvers(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow.compiler.tf2xla.python.xla", None)


def error_of_decomposing(compiled):
    def rebuild(a):
        (values, vectors), (u, singular, vt) = xp.eigh(a), xp.svd(a)
        return (vectors * values) @ xp.transpose(vectors), (u * singular) @ vt

    function = tf.function(rebuild, jit_compile=True, autograph=False) if compiled else rebuild
    return np.abs(np.array(function(tf.constant(MATRIX))) - MATRIX).max() / MATRIX.max()


def test_decompositions_have_the_accuracy_of_float64_under_xla():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error_of_decomposing(compiled=True) < 1e-12


@pytest.mark.parametrize("remove", [without_the_context, without_the_solvers])
def test_without_a_hook_only_xla_loses_accuracy_and_it_warns(remove, monkeypatch):
    remove(monkeypatch)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error_of_decomposing(compiled=False) < 1e-12
    with pytest.warns(UserWarning, match=re.escape(f"TensorFlow {tf.__version__}")):
        assert error_of_decomposing(compiled=True) < 1e-3


def test_without_the_context_a_step_compiles_and_its_warning_waits_for_stats(monkeypatch):
    without_the_context(monkeypatch)
    weight = keras.Variable([1.0])
    optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=0.5), skip_nonfinite=True))
    optimizer.build([weight])
    step = tf.function(lambda x: optimizer.apply([x], [weight]), jit_compile=True, autograph=False)
    for grad in [1.0, *[np.nan] * 20]:
        step(tf.constant([grad]))
    with pytest.warns(Warning, match="skipped 20 steps"):
        assert optimizer.stats()["skipped"] == 20
    assert weight.numpy() == 0.5
