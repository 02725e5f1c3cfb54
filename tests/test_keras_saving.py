"""Saved state that fits, and state that does not."""

import dataclasses
import json
import pickle
from pathlib import Path

import harness
import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf
from harness import RULES

import talweg as tw

FIXTURES = Path(__file__).parent / "fixtures" / "keras_format1"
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
        ({"recipe": tw.SOAP(block_size=4)}, "kernel: its rule was shampoo and is now soap"),
        ({"recipe": tw.Shampoo(block_size=3)}, "kernel: its block_size was 4 and is now 3"),
        ({"recipe": dataclasses.replace(SHAMPOO, graft="sgd")}, "kernel: it has 'v_0'"),
        ({"recipe": tw.Recipe(SHAMPOO, prune=tw.Prune(0.5))}, "kernel: it lacks 'mask'"),
        ({"widths": (5, 2)}, r"kernel: its shape was \(4, 6\) and is now \(4, 5\)"),
        ({"recipe": tw.Adam(), "widths": (6, 2, 1)}, "kernel: its rule was shampoo"),
        ({"layouts": {"*kernel": "oi"}}, "kernel: its order of axes was"),
        ({"use_ema": True}, "use_ema is True here, and False"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(changes, message):
    assert_refused(stored(trained(steps=2)), trained(**changes), message)


def state_of(model, layer):
    """The arrays of a layer's kernel."""
    name = model.layers[layer].kernel.path.replace("/", "_")
    found = [x for x in model.optimizer.variables if x.name.startswith(name)]
    assert found
    return km.snapshot(found)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("then", "now", "warning"),
    [
        ([], [0], "left out"),
        ([], [1], "left out"),
        ([0], [0, 2], "left out"),
        ([], [0, 1, 2], "left out"),
        ([1], [], "starts afresh"),
        ([0], [2], "starts afresh"),
        ([0, 1], [1, 2], "starts afresh"),
    ],
)
def test_weights_load_whichever_layers_are_frozen(then, now, warning, scaled, built, tmp_path):
    options = {"scaled": scaled, "use_ema": True, "gradient_accumulation_steps": 2}
    saved, model = (km.stack(tw.Muon(), frozen, **options) for frozen in (then, now))
    km.nudge(saved, steps=3)
    saved.save_weights(file := tmp_path / "model.weights.h5")
    if built:
        model.optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning) as caught:
        model.load_weights(file)
        if not built:
            model.optimizer.build(model.trainable_variables)
    assert any(warning in str(w.message) for w in caught)
    km.assert_identical(model.get_weights(), saved.get_weights())
    if scaled:
        assert model.optimizer.dynamic_scale.numpy() == (8 if built else 4)
        saved.optimizer, model.optimizer = (m.optimizer.inner_optimizer for m in (saved, model))
    assert model.optimizer.stats()["step"] == int(model.optimizer.iterations) == ("left" in warning)
    for layer in {0, 1, 2} - {*now}:
        if warning == "left out":
            km.assert_identical(state_of(model, layer), state_of(saved, layer))
        else:
            assert not any(x.any() for x in state_of(model, layer))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_trained_optimiser_starts_afresh_from_a_file_for_other_layers(scaled, tmp_path):
    saved, model, fresh = (km.stack(tw.Adam(), x, scaled) for x in ([0], [2], [2]))
    for each in (saved, model):
        km.nudge(each)
    saved.save_weights(file := tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match=f"no state for {model.weights[0].path}"):
        model.load_weights(file, skip_mismatch=True)
    fresh.optimizer.build(fresh.trainable_variables)
    found, wanted = (km.snapshot(m.optimizer.variables[4 * scaled :]) for m in (model, fresh))
    km.assert_identical(found, wanted)


def test_a_run_that_had_every_layer_frozen_hands_on_no_iterations(tmp_path):
    """If it did, Keras would take its empty averages for real ones."""
    first, frozen, last = (km.stack(tw.Adam(), x, use_ema=True) for x in ([], [0, 1, 2], []))
    km.nudge(first)
    for source, target, warning in ((first, frozen, "left out"), (frozen, last, "afresh")):
        source.save_weights(file := tmp_path / "model.weights.h5")
        target.load_weights(file)
        with pytest.warns(UserWarning, match=warning):
            target.optimizer.build(target.trainable_variables)
    assert int(last.optimizer.iterations) == 0


@pytest.mark.filterwarnings("ignore:the file's optimiser state", "ignore:none of the layers")
@pytest.mark.parametrize("frozen", [[0], [0, 1], [0, 1, 2]])
def test_a_model_loads_after_the_layers_that_are_pruned_were_frozen(frozen, tmp_path):
    model = km.stack(tw.SGD())
    prune = tw.Prune(0.5, include=[f"*{layer.name}/kernel" for layer in model.layers[:2]])
    model.compile(tw.keras.Optimizer(tw.Recipe(tw.Adam(), prune=prune), jit_compile=False), "mse")
    km.nudge(model)
    for index in frozen:
        model.layers[index].trainable = False
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    km.assert_identical(loaded.get_weights(), model.get_weights())
    stats = loaded.optimizer.stats()
    assert (stats["step"], stats.get("sparsity")) == (2, 0.5 if frozen == [0] else None)


def test_a_newer_format_and_a_damaged_file_are_refused():
    store = stored(trained())
    manifest = json.loads(store["talweg"].tobytes()) | {"version": 3}
    newer = store | {"talweg": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
    assert_refused(newer, trained(), "format version 3.*upgrade")
    del store["12"]
    assert_refused(store, trained(), "lacks array 12")


@pytest.mark.parametrize("steps", [0, 1])
def test_load_weights_raises_where_keras_would_only_warn(steps, tmp_path):
    file = tmp_path / "model.weights.h5"
    trained(tw.Adam()).save_weights(file)
    with pytest.raises(ValueError, match="its rule was adam and is now sgd"):
        trained(tw.SGD(), steps=steps).load_weights(file)
    (other := trained(keras.optimizers.Adam())).save_weights(file)
    model = trained(tw.Adam(), steps=steps)
    with pytest.raises(ValueError, match="another optimiser"):
        model.load_weights(file)
    with pytest.warns(UserWarning, match="another optimiser"):
        model.load_weights(file, skip_mismatch=True)
    km.assert_identical(model.get_weights(), other.get_weights())


def test_state_that_waits_for_the_build_can_be_saved_meanwhile_and_raises_nothing_later():
    store = stored(trained(tw.Adam(), steps=2))
    overridden = trained(tw.Recipe(tw.Adam(), overrides={"*bias": tw.SGD()}), steps=0)
    assert_refused(store, overridden, "bias: its rule was adam and is now sgd")
    waiting = trained(tw.SGD(), steps=0)
    overrides = {f"*{waiting.layers[0].name}/*": tw.SGD()}  # a name that the file does not have
    waiting.compile(tw.keras.Optimizer(tw.Recipe(tw.AdamW(), overrides=overrides)))
    assert_refused(store, waiting, "its rule was adam, which the recipe lacks")
    waiting.compile(tw.keras.Optimizer(tw.Recipe(tw.Adam(), overrides=overrides)))
    waiting.optimizer.load_own_variables(store)
    km.assert_identical(stored(waiting).values(), store.values())
    with pytest.warns(UserWarning, match="starts afresh: .* its rule was adam and is now sgd"):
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


def test_a_tensorflow_checkpoint_may_be_restored_before_the_build(tmp_path):
    model, other = km.stack(tw.Muon()), km.stack(tw.Muon())
    km.nudge(model)
    path = tf.train.Checkpoint(model=model).write(str(tmp_path / "state"))
    tf.train.Checkpoint(model=other).read(path)
    other.optimizer.build(other.trainable_variables)
    km.assert_identical(*(km.snapshot(m.optimizer.variables) for m in (other, model)))


@pytest.mark.parametrize("way", ["weights", "set_weights", "checkpoint", "checkpoint, unbuilt"])
def test_format_1_goes_on_however_it_was_saved(way):
    """Release 0.1.0 saved this model after three nudges, in the middle of an accumulation."""
    recipe = tw.Recipe(tw.Muon(), prune=tw.Prune(0.5))
    options = {"scaled": way == "weights", "use_ema": True, "gradient_accumulation_steps": 2}
    model, stayed = km.stack(recipe, **options), km.stack(recipe, **options)
    if "unbuilt" not in way:
        model.optimizer.build(model.trainable_variables)
    if way == "weights":
        model.load_weights(FIXTURES / "scaled.weights.h5")
    elif way == "set_weights":
        arrays = list(np.load(FIXTURES / "variables.npz").values())
        model.set_weights(arrays[:6])
        model.optimizer.set_weights(arrays[6:])
    else:
        tf.train.Checkpoint(model=model).read(str(FIXTURES / "checkpoint"))
    km.nudge(model, steps=3)
    km.nudge(stayed, steps=6)
    found, wanted = (km.snapshot([*m.weights, *m.optimizer.variables]) for m in (model, stayed))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.float64(a), np.float64(b), atol=1e-5)


def test_a_checkpoint_of_format_1_for_another_rule_is_refused():
    model = km.stack(tw.Adam())
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="does not fit"):
        tf.train.Checkpoint(model=model).read(str(FIXTURES / "checkpoint")).expect_partial()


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
