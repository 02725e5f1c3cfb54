"""Saved state that fits, and state that does not."""

import dataclasses
import json
import pickle

import harness
import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf
from harness import RULES

import talweg as tw

SHAMPOO = tw.Shampoo(block_size=4)


def trained(recipe=SHAMPOO, widths=(6, 2), steps=1, **options):
    """Keras numbers the layers, so no two of these models have the same names."""
    model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, widths)])
    if not isinstance(recipe, keras.Optimizer):
        recipe = tw.keras.Optimizer(recipe, jit_compile=False, **options)
    model.compile(recipe, "mse")
    for _ in range(steps):
        model.optimizer.apply([x.value + 1 for x in model.weights], model.weights)
    return model


def stored(model):
    model.optimizer.save_own_variables(store := {})
    return store


def assert_refused(store, model, message):
    before = km.snapshot(model.optimizer.variables)
    with pytest.raises(ValueError, match=message):
        model.optimizer.load_own_variables(store)
    km.assert_identical(km.snapshot(model.optimizer.variables), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": tw.SOAP(block_size=4)}, "kernel has rule SOAP here, and Shampoo in the file"),
        ({"recipe": tw.Shampoo(block_size=3)}, "kernel shampoo 3x3.*kernel shampoo 4x4"),
        ({"recipe": dataclasses.replace(SHAMPOO, graft="sgd")}, "kernel shampoo 4x4 v'"),
        ({"recipe": tw.Recipe(SHAMPOO, prune=tw.Prune(0.5))}, "lacks '.*kernel mask'"),
        ({"widths": (5, 2)}, r"kernel has shape \[4, 5\] here, and \[4, 6\] in the file"),
        ({"widths": (6, 2, 1)}, "kernel has rule Shampoo here, and AdamW"),
        ({"layouts": {"*kernel": "oi"}}, "kernel has layout oi here, and io"),
        ({"use_ema": True}, "use_ema is True here, and False"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(changes, message):
    assert_refused(stored(trained(steps=2)), trained(**changes), message)


def test_more_or_fewer_parameters_are_named():
    short, long = trained(tw.Adam(), (6,)), trained(tw.Adam())
    assert_refused(stored(short), long, f"no state for {long.weights[2].path}")
    assert_refused(stored(long), short, f"state for {long.weights[2].path}, which is not trained")


def test_a_newer_format_and_a_damaged_file_are_refused():
    store = stored(trained())
    manifest = json.loads(store["talweg"].tobytes()) | {"version": 2}
    newer = store | {"talweg": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
    assert_refused(newer, trained(), "format version 2.*upgrade")
    del store["12"]
    assert_refused(store, trained(), "lacks array 12")


@pytest.mark.parametrize("steps", [0, 1])
def test_load_weights_raises_where_keras_would_only_warn(steps, tmp_path):
    file = tmp_path / "model.weights.h5"
    trained(tw.Adam()).save_weights(file)
    with pytest.raises(ValueError, match="has rule SGD here, and Adam in the file"):
        trained(tw.SGD(), steps=steps).load_weights(file)
    (other := trained(keras.optimizers.Adam())).save_weights(file)
    model = trained(tw.Adam(), steps=steps)
    with pytest.raises(ValueError, match="another optimiser"):
        model.load_weights(file)
    with pytest.warns(UserWarning, match="another optimiser"):
        model.load_weights(file, skip_mismatch=True)
    km.assert_identical(model.get_weights(), other.get_weights())


def test_state_that_waits_for_the_build_is_checked_then_and_can_be_saved_meanwhile():
    store = stored(trained(tw.Adam(), steps=2))
    waiting = trained(tw.Recipe(tw.Adam(), overrides={"*bias": tw.SGD()}), steps=0)
    waiting.optimizer.load_own_variables(store)
    km.assert_identical(stored(waiting).values(), store.values())
    with pytest.raises(ValueError, match="bias has rule SGD here"):
        waiting.optimizer.build(waiting.weights)
    assert (waiting.optimizer.stats()["step"], int(waiting.optimizer.iterations)) == (0, 0)


def test_a_file_without_state_warns_only_an_optimiser_that_has_some(tmp_path, recwarn):
    trained(steps=0).save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.stats()["step"] == 0
    assert not [w for w in recwarn if w.category is UserWarning]
    with pytest.warns(UserWarning, match="keeps its own"):
        trained().load_weights(tmp_path / "model.keras")


@pytest.mark.parametrize(("lr", "expected"), [(0.5, 0.125), (2.0, 0.5), (0.0, 0.0)])
def test_a_recipe_with_another_rate_keeps_it_times_what_was_done_to_the_old_one(lr, expected):
    source, target = trained(tw.Adam(lr=0.5)), trained(tw.Adam(lr=lr))
    source.optimizer.learning_rate = 0.125
    target.optimizer.load_own_variables(stored(source))
    assert float(target.optimizer.learning_rate) == expected


def test_set_weights_takes_all_or_nothing():
    source, target = trained(steps=2).optimizer, trained().optimizer
    with pytest.raises(ValueError, match="arrays for"):
        target.set_weights(source.variables[:-1])
    assert target.stats()["step"] == 1
    target.set_weights(source.variables)
    km.assert_identical(km.snapshot(target.variables), km.snapshot(source.variables))


def test_the_config_holds_every_argument():
    options = {"layouts": {"*kernel": "oi"}, "jit_compile": False, "name": "mine", "use_ema": True}
    optimizer = tw.keras.Optimizer(km.recipe(), gradient_accumulation_steps=3, **options)
    text = json.dumps(keras.optimizers.serialize(optimizer))
    again = keras.optimizers.deserialize(json.loads(text))
    assert again.recipe == optimizer.recipe
    assert again.get_config().items() >= (options | {"gradient_accumulation_steps": 3}).items()


def test_pickle_and_tensorflow_checkpoints_carry_the_state(tmp_path):
    model, other = trained(steps=2, use_ema=True), trained(use_ema=True)
    path = tf.train.Checkpoint(optimizer=model.optimizer).save(str(tmp_path / "state"))
    tf.train.Checkpoint(optimizer=other.optimizer).restore(path).assert_consumed()
    for copy in (other, pickle.loads(pickle.dumps(model))):
        km.assert_identical(*(km.snapshot(m.optimizer.variables) for m in (copy, model)))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("name", RULES)
def test_bfloat16_resumes_between_refreshes_with_a_weight_unused_around_the_save(name):
    recipe = tw.Recipe(RULES[name], prune=km.RAMP, kahan=True)
    params, grads = harness.problem({"a.kernel": (6, 6), "b": (6, 6)}, steps=4)
    del grads[1]["b"], grads[2]["b"]
    with harness.start("keras-eager", recipe, params, "bfloat16") as first:
        for grad in grads[:2]:
            first.step(grad)
        with harness.start("keras-eager", recipe, first.params(), "bfloat16") as second:
            second.load(first.save())
            for grad in grads[2:]:
                first.step(grad)
                second.step(grad)
            km.assert_identical(second.params().values(), first.params().values())
            km.assert_identical(second.save().values(), first.save().values())
