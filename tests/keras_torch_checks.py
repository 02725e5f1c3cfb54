"""What only Keras on torch has."""

import keras
import keras_models as km
import numpy as np
import pytest
import torch

import talweg as tw
from talweg.torch import _kernels


def check_every_rule_follows_numpy_in_fit(folder):
    for name, tolerance in (("float32", 2e-3), ("float64", 1e-6)):
        with km.policy(name):
            data, recipe = km.batches(6), km.recipe()
            model = km.model(optimizer=tw.keras.Optimizer(recipe))
            km.fit(model, data)
        km.assert_trained(model, km.expected(recipe, data), tolerance)


def check_the_step_runs_inside_a_compiled_train_step(folder):
    rules = ["adamw"]
    data, recipe = km.batches(2, rules), km.recipe(rules)
    model = km.model(rules, tw.keras.Optimizer(recipe), jit_compile=True)
    with torch.compiler.set_stance(force_backend="eager"):  # traced, but no C++ is compiled
        km.fit(model, data)
    km.assert_trained(model, km.expected(recipe, data, rules), 1e-4)


def check_the_kernels_are_fused_and_follow_a_weight_with_other_strides(folder):
    grad = np.arange(6, dtype="float32").reshape(2, 3)
    weight = keras.Variable(torch.ones(3, 2).T)
    assert not weight.value.is_contiguous()
    optimizer = tw.keras.Optimizer(tw.SGD(lr=1.0, momentum=0.5))
    for _ in range(2):
        optimizer.apply([grad], [weight])
    np.testing.assert_array_equal(weight.numpy(), 1 - 2.5 * grad)
    np.testing.assert_array_equal(optimizer.variables[-1].numpy(), 1.5 * grad)
    assert "fused" in optimizer.explain()


def check_stateless_apply_writes_to_nothing_that_it_is_given(folder):
    weight = keras.Variable(torch.ones(3))
    optimizer = tw.keras.Optimizer(tw.SGD(lr=1.0, momentum=0.5))
    optimizer.build([weight])
    given = [variable.value for variable in optimizer.variables]
    before = km.snapshot([weight, *given])
    (moved,), state = optimizer.stateless_apply(given, [torch.ones(3)], [weight.value])
    (moved,), _ = optimizer.stateless_apply(state, [torch.ones(3)], [moved])
    assert moved.tolist() == [-1.5] * 3
    km.assert_identical(km.snapshot([weight, *given]), before)


def check_the_step_ignores_autocast(folder):
    grad, results = np.random.default_rng(0).normal(size=(6, 9)).astype("float32"), []
    for casts in (False, True):
        weight, optimizer = keras.Variable(torch.zeros(6, 9)), tw.keras.Optimizer(tw.Shampoo())
        with torch.autocast("cpu", enabled=casts):
            optimizer.apply([grad], [weight])
        results.append(weight.numpy())
    np.testing.assert_array_equal(*results)


def check_an_outcome_that_comes_a_step_late_reaches_the_variables(folder):
    """As on an accelerator, where nothing is read back within a step."""
    weight = keras.Variable(torch.ones(4, 4))
    recipe = tw.Recipe(tw.SGD(1.0, 0.5), clip=tw.Clip(2.0))
    optimizer = tw.keras.Optimizer(recipe, jit_compile=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_kernels, "on_host", lambda device: False)
        for scale in (1.0, 1.0, np.nan):
            optimizer.apply([torch.full((4, 4), scale)], [weight])
            assert optimizer._executor._counter.is_waiting
    assert optimizer.variables[2].numpy().tolist() == [2]
    assert (optimizer.stats()["skipped"], weight.numpy()[0, 0]) == (1, -0.25)
