"""What must hold on every backend of Keras. Each check is given an empty folder."""

import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import harness
import keras
import keras_models as km
import numpy as np
import pytest
from harness import problem
from run_slot_rules import DoG, dog_by_hand

import talweg as tw

FIXTURES = Path(__file__).parent / "fixtures"
FEW = ("adamw", "sgd")
BACKEND = keras.backend.backend()


def check_overrides_route_alike_with_jit_on_and_off(folder):
    data, recipe = km.batches(3, FEW), km.recipe(FEW)
    # torch.compile would take a minute. It is tried without its code generator elsewhere.
    for outer, inner in [(BACKEND != "torch", False), (False, True)]:
        model = km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=inner), jit_compile=outer)
        km.fit(model, data)
        km.assert_trained(model, km.expected(recipe, data, FEW), 1e-4)
        assert [row.rule for row in model.optimizer.explain()] == ["AdamW"] * 2 + ["SGD"] * 2


def check_callbacks_scale_the_rate_and_the_schedule_applies_once(folder):
    """A gradient of 1 under plain SGD moves the weight by the sum of the rates."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=0.5), km.SCHEDULE))
    model.compile(optimizer, lambda y, output: output)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.25 if epoch == 1 else lr),
        keras.callbacks.ReduceLROnPlateau("loss", 0.1, patience=2, min_delta=100),
    ]
    history = km.fit(model, [(np.ones((1, 1)),) * 2], epochs=4, callbacks=callbacks)
    rates = [0.5, 0.25, 0.25, 0.025]
    assert history.history["learning_rate"] == pytest.approx(rates)
    moved = sum(rate * km.SCHEDULE(step) for step, rate in enumerate(rates))
    assert model.get_weights()[0].item() == pytest.approx(-moved)
    assert optimizer.stats()["lr"] == pytest.approx(0.025 * km.SCHEDULE(3))


def check_a_snapshot_goes_on_in_fit_and_in_keras_own_optimiser(folder):
    data, recipe = km.batches(6, FEW), km.recipe(FEW)
    first, second = (km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=False)) for _ in "ab")
    km.fit(first, data[:3])
    second.set_weights(first.get_weights())
    tw.keras.import_state(second, tw.keras.export_state(first))
    km.fit(second, data[3:])
    km.assert_trained(second, km.expected(recipe, data, FEW), 1e-4)

    recipe = tw.preset("keras.adam", learning_rate=0.01)
    first, second = (
        km.model(FEW, keras.optimizers.Adam(0.01)),
        km.model(FEW, keras.optimizers.Adam(0.01)),
    )
    km.fit(first, data[:3])
    second.set_weights(first.get_weights())
    tw.keras.import_state(second, tw.keras.export_state(first))
    km.fit(second, data[3:])
    km.assert_trained(second, km.expected(recipe, data, FEW), 1e-4)


def check_accumulation_counts_applied_steps_and_clips_the_mean(folder):
    data, recipe = km.batches(5, FEW), km.recipe(FEW)
    optimizer = tw.keras.Optimizer(recipe, jit_compile=False, gradient_accumulation_steps=3)
    model = km.model(FEW, optimizer)
    km.fit(model, data, batch_size=4)
    km.assert_trained(model, km.expected(recipe, data, FEW), 1e-4)
    assert model.optimizer.stats()["step"] == 5
    sparse = tw.keras.to_sparse(model)
    assert [x.nnz for x in sparse.values()] == [18, 18]
    for weight in model.weights[::2]:
        np.testing.assert_array_equal(sparse[weight.path].toarray(), weight.numpy())


def check_mixed_float16_follows_applied_steps_through_an_overflow(folder):
    data, recipe = km.batches(5, FEW), km.recipe(FEW)
    overflow = (data[0][0] * 1e4, data[0][1])
    with km.policy("mixed_float16"):
        optimizer = keras.optimizers.LossScaleOptimizer(tw.keras.Optimizer(recipe), 64.0)
        model = km.model(FEW, optimizer)
        km.fit(model, [*data[:2], overflow, *data[2:]])
    km.assert_trained(model, km.expected(recipe, data, FEW), 0.05)
    assert float(optimizer.dynamic_scale.numpy()) == 32
    stats = tw.keras.stats(model)
    assert (stats["step"], stats["sparsity"]) == (5, 0.5)
    assert stats["lr"] == pytest.approx(0.01 * km.SCHEDULE(4))
    model.save(folder / "model.keras")
    loaded = tw.keras.stats(keras.saving.load_model(folder / "model.keras"))
    for table in (stats, loaded):  # Keras 3.12 drops the model's name from a loaded path
        by_tensor = table["sparsity_by_tensor"].items()
        table["sparsity_by_tensor"] = {k.removeprefix(f"{model.name}/"): x for k, x in by_tensor}
    assert loaded == stats


def check_resume_is_bit_identical_from_both_kinds_of_file(folder):
    data, recipe = km.batches(5, FEW), km.recipe(FEW)
    model = km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=False))
    model.optimizer.learning_rate = 0.02
    km.fit(model, data[:2])
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    unbuilt = km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=False))
    unbuilt.load_weights(folder / "model.weights.h5")
    assert unbuilt.optimizer.stats()["step"] == 2
    km.fit(model, data[2:])
    for resumed in (keras.saving.load_model(folder / "model.keras"), unbuilt):
        km.fit(resumed, data[2:])
        km.assert_identical(resumed.get_weights(), model.get_weights())
        km.assert_identical(*(km.snapshot(m.optimizer.variables) for m in (resumed, model)))


def check_format_1_opens_and_goes_on(folder):
    assert_goes_on(FIXTURES / "format1" / "keras.keras")


def check_format_2_opens_and_goes_on(folder):
    """In this file, the layer under SOAP had no gradient in the first step."""
    assert_goes_on(FIXTURES / "format2" / "keras.keras", absent_at_first="by_soap")


def assert_goes_on(file, absent_at_first=None):
    """The file was saved on TensorFlow, after two steps of this recipe."""
    rules = ("adamw", "adafactor", "shampoo", "soap")
    data = km.batches(5, rules)
    model = keras.saving.load_model(file)
    assert model.optimizer.stats()["step"] == 2
    for batch in data[2:]:
        grads = km.loss_and_gradient(km.weights(model), batch)[1]
        model.optimizer.apply([np.float32(x.T) for x in grads.values()])
    km.assert_trained(model, km.expected(km.recipe(rules), data, rules, absent_at_first), 2e-3)


def check_branches_that_take_turns_have_their_own_counts(folder):
    """Each moves as it would alone. Under accumulation, any micro-step gives it its turn."""
    rule, (start, *grads) = tw.Adam(lr=0.1), np.float32([[1, 2], [3, -1], [-2, 5], [4, 1]])
    alone, reference = keras.Variable(start), tw.keras.Optimizer(rule, jit_compile=False)
    for grad in grads:
        reference.apply([grad], [alone])
    for micro_steps, turns in ((None, "abcabcabc"), (2, "abccabccabcc")):
        weights = {name: keras.Variable(start) for name in "abc"}
        optimizer = tw.keras.Optimizer(
            rule, jit_compile=False, gradient_accumulation_steps=micro_steps
        )
        optimizer.build(list(weights.values()))
        for index, name in enumerate(turns):
            share = 2 if micro_steps and name != "c" else 1
            optimizer.apply([share * grads[index * 3 // len(turns)]], [weights[name]])
        for weight in weights.values():
            np.testing.assert_allclose(weight.numpy(), alone.numpy(), rtol=1e-6)


def check_a_layer_that_is_frozen_before_saving_leaves_the_others_their_state(folder):
    """Without the last layer, the one before it would pass for the head, and leave Muon."""
    model = km.stack(tw.Recipe(tw.Muon(), prune=tw.Prune(0.5)), use_ema=True)
    km.nudge(model)
    model.layers[-1].trainable = False
    model.save(folder / "model.keras")
    with pytest.warns(UserWarning, match="left out"):
        loaded = keras.saving.load_model(folder / "model.keras")
    km.assert_identical(loaded.get_weights(), model.get_weights())
    for each in (loaded, model):
        km.nudge(each)
    km.assert_identical(loaded.get_weights(), model.get_weights())


def check_a_layer_that_is_thawed_before_loading_starts_a_new_run(folder):
    saved = km.stack(tw.Adam(), frozen=[0])
    km.nudge(saved)
    saved.save_weights(folder / "model.weights.h5")
    loaded, fresh = km.stack(tw.Adam()), km.stack(tw.Adam())
    fresh.set_weights(saved.get_weights())
    loaded.load_weights(folder / "model.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh: the file has no state for"):
        loaded.train_on_batch(*km.batches(1, ["one"])[0])
    fresh.train_on_batch(*km.batches(1, ["one"])[0])
    km.assert_identical(
        *(km.snapshot([*m.weights, *m.optimizer.variables]) for m in (loaded, fresh))
    )


def check_a_long_streak_of_skips_warns_once_and_changes_nothing(folder):
    model = km.model(FEW, tw.keras.Optimizer(km.recipe(FEW), jit_compile=False))
    good, (x, y) = km.batches(2, FEW)
    km.fit(model, [good])
    state = [*model.weights, *model.optimizer.variables[10:]]  # past the counts
    before = km.snapshot(state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        km.fit(model, [(x * np.nan, y)] * 25)
        stats = model.optimizer.stats()
    (message,) = (str(w.message) for w in caught if "talweg" in str(w.message))
    assert "skipped 20 steps in a row" in message
    assert (stats["step"], stats["skipped"]) == (1, 25)
    km.assert_identical(km.snapshot(state), before)


def check_kahan_keeps_small_steps_of_bfloat16_weights(folder):
    weight = keras.Variable(np.ones(4, "float32"), dtype="bfloat16")
    optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=1e-3), kahan=True))
    for _ in range(100):
        optimizer.apply([keras.ops.ones(4, "bfloat16")], [weight])
    assert weight.dtype == "bfloat16"
    np.testing.assert_allclose(np.float32(weight.numpy()), 0.9, atol=2**-9)


def check_averages_and_constraints_keep_the_zeros(folder):
    recipe = tw.Recipe(tw.Adam(lr=0.1), prune=km.RAMP)
    layer = keras.layers.Dense(12, kernel_constraint=keras.constraints.UnitNorm(axis=None))
    model = keras.Sequential([keras.Input((km.WIDTH,)), layer])
    model.compile(tw.keras.Optimizer(recipe, jit_compile=False, use_ema=True), "mse")
    for batch in km.batches(6, FEW):
        model.train_on_batch(*batch)
    assert np.linalg.norm(layer.kernel.numpy()) == pytest.approx(1, abs=1e-5)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert np.count_nonzero(layer.kernel.numpy()) == 36


def check_the_pruner_and_the_schedule_serve_another_optimiser_and_resume(folder):
    data = km.batches(6, FEW)
    model = km.model(FEW, keras.optimizers.SGD(tw.keras.schedule(km.SCHEDULE, lr=0.5)))
    km.fit(model, data[:4], callbacks=[tw.keras.Pruner(km.RAMP)])
    model.save(folder / "model.keras")
    model, pruner = keras.saving.load_model(folder / "model.keras"), tw.keras.Pruner(km.RAMP)
    km.fit(model, data[4:], callbacks=[pruner])
    same = tw.Recipe(tw.SGD(lr=0.5), km.SCHEDULE, prune=km.RAMP)
    km.assert_trained(model, km.expected(same, data, FEW), 1e-4)
    assert (pruner.stats()["step"], pruner.stats()["sparsity"]) == (6, 0.5)
    assert [x.nnz for x in tw.keras.to_sparse(pruner).values()] == [18, 18]


def check_the_model_gives_the_routing_and_an_old_run_keeps_its_own(folder):
    def compiled():
        options = {"jit_compile": False, "use_ema": True}
        return km.misread(lambda x: tw.keras.Optimizer(km.MISREAD_RECIPE, model=x, **options))

    model, old = compiled(), compiled()
    km.fit(model, [(np.ones((2, 4, 4)), np.ones((2, 3, 2)))])
    model.save(folder / "model.keras")
    rows = keras.saving.load_model(folder / "model.keras").optimizer.explain()
    found = [f"{row.role} {row.layout}" for row in rows if len(row.shape) == 3]
    assert found == ["hidden koi", "hidden kio", "head kio"]
    old.optimizer.build(old.trainable_variables)
    with pytest.warns(UserWarning, match="routing that it was saved with"):
        old.load_weights(FIXTURES / "keras_format1" / "misread.keras")
    km.nudge(old, steps=3)
    later = np.load(FIXTURES / "keras_format1" / "misread_later.npz").values()
    for weight, wanted in zip(old.get_weights(), later, strict=True):
        np.testing.assert_allclose(weight, wanted, atol=1e-4)


def pruned_both_ways(prune):
    """A model with what prunes it, and the callbacks to fit it with."""
    own = km.model(FEW, tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=0.5), prune=prune)))
    pruner = tw.keras.Pruner(prune)
    return [(own, own.optimizer, []), (km.model(FEW, keras.optimizers.SGD(0.5)), pruner, [pruner])]


def check_sparsity_is_that_of_the_weights_after_others_are_put_in_their_place(folder):
    other = km.model(FEW).get_weights()
    other[0][:1], other[2][:2] = 0, 0
    for model, source, callbacks in pruned_both_ways(tw.Prune(0.5, include="*kernel")):
        km.fit(model, km.batches(1, FEW), callbacks=callbacks)
        model.set_weights(other)
        shares = pytest.approx([1 / 6, 2 / 6])
        assert list(source.stats()["sparsity_by_tensor"].values()) == shares
        assert callbacks or [row.sparsity for row in source.explain().rows[::2]] == shares
        exported = tw.keras.to_sparse(source).values()
        km.assert_identical([x.toarray() for x in exported], other[::2])
        assert [x.nnz for x in exported] == [30, 24]


def check_a_sparse_model_keeps_its_zeros_and_a_blank_layer_learns(folder):
    """The weights are so small that the first update would outweigh them."""
    start = [x * 1e-4 for x in km.model(FEW).get_weights()]
    start[0][::2], start[2][:] = 0, 0
    for model, _, callbacks in pruned_both_ways(tw.Prune(0.5, include="*kernel")):
        model.set_weights(start)
        km.fit(model, km.batches(2, FEW), callbacks=callbacks)
        sparse, _, blank, _ = model.get_weights()
        np.testing.assert_array_equal(sparse == 0, start[0] == 0)
        assert np.count_nonzero(blank) == 18


def check_the_train_step_weighs_unequal_micro_batches(folder):
    data, recipe = km.batches(3, FEW, size=11), km.recipe(FEW, prune=None)
    model = km.model(FEW)
    optimizer = tw.keras.Optimizer(recipe, loss_scale_factor=128.0)
    step = tw.keras.train_step(km.mse, model, optimizer, micro_batches=3)
    results = [tuple(map(float, step(batch))) for batch in data]
    loss, grads = km.loss_and_gradient(km.first_weights(FEW), data[0])
    assert results[0] == pytest.approx((loss, km.norm(grads)), rel=1e-5)
    km.assert_trained(model, km.expected(recipe, data, FEW), 1e-4)


def check_the_train_step_builds_the_model_and_keeps_its_moving_statistics(folder):
    model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.5)])
    optimizer = keras.optimizers.LossScaleOptimizer(tw.keras.Optimizer(tw.SGD(lr=0.25)))

    def loss(model, x):
        return keras.ops.mean(model(x, training=True))

    step = tw.keras.train_step(loss, model, optimizer, micro_batches=2)
    _, norm = step(np.float32([[1], [3], [7], [9]]))
    _, beta, mean, _ = model.get_weights()
    assert (float(norm), beta.item(), mean.item()) == pytest.approx((1, -0.25, 4.5))


def check_auto_keeps_its_rate_across_a_resume(folder):
    params, grads = problem({"w": (3, 4), "u": (5, 3), "b": (4,)}, steps=4)
    weights = [keras.Variable(x.T, dtype="float32", name=name) for name, x in params.items()]
    store = {}
    for grad in grads:
        optimizer = tw.keras.Optimizer(tw.auto(16), jit_compile=False)
        optimizer.build(weights)
        optimizer.load_own_variables(store)
        optimizer.apply([np.float32(x.T) for x in grad.values()], weights)
        optimizer.save_own_variables(store := {})
    expected = harness.run("numpy", tw.auto(16), params, grads, "float64")
    result = {name: x.numpy().T for name, x in zip(params, weights, strict=True)}
    assert harness.error(result, expected, params) < 1e-4
    assert optimizer.explain().rows[0].base_lr == pytest.approx(optimizer.stats()["lr"])


def check_a_rule_with_slots_of_the_run_follows_its_formula_across_a_resume(folder):
    params, grads = problem({"w": (3, 4), "b": (4,)}, steps=4)
    weights = [keras.Variable(x, dtype="float32", name=name) for name, x in params.items()]
    store = {}
    for grad in grads:
        optimizer = tw.keras.Optimizer(DoG(), jit_compile=False)
        optimizer.build(weights)
        optimizer.load_own_variables(store)
        optimizer.apply([np.float32(x) for x in grad.values()], weights)
        optimizer.save_own_variables(store := {})
    for weight, expected in zip(weights, dog_by_hand(params, grads).values(), strict=True):
        np.testing.assert_allclose(weight.numpy(), expected, atol=1e-5)


def check_the_monitor_logs_the_applied_rate_and_diagnostics_that_name_a_skip(folder):
    model, written = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="d")]), {}
    recipe = tw.Recipe(tw.SGD(0.5), tw.schedules.Warmup(4), skip_nonfinite=True)
    model.compile(tw.keras.Optimizer(recipe, diagnostics=True, use_ema=True), "mse")
    monitor = tw.keras.Monitor(lambda tag, x, _: written.setdefault(tag, []).append(x), every=1)
    x, y = np.float32([[1, 2], [np.nan, 0], [1, 2], [0, 1]]), np.ones((4, 1), "float32")
    with pytest.warns(RuntimeWarning, match="skipped step 1: the gradient of .*d/kernel is not"):
        logs = model.fit(x, y, batch_size=1, shuffle=False, callbacks=[monitor], verbose=0).history
    assert (logs["talweg/lr"], logs["talweg/skipped"]) == ([0.25], [1])
    assert written["talweg/lr"] == [0, 0, 0.125, 0.25]
    name, last = next(iter(model.optimizer.diagnostics().items()))
    assert last["update_rms"] == pytest.approx(0.25 * last["grad_rms"], rel=1e-5)
    assert np.isnan(written[f"grad_rms/{name}"]).tolist() == [False, True, False, False]
    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras").optimizer
    assert (loaded.stats()["step"], loaded.diagnostics()) == (3, {})


def check_narrow_state_resumes_from_a_file_and_loads_into_other_widths(folder):
    rng = np.random.default_rng(0)
    grads = [[rng.standard_normal(x, "float32") for x in ((150, 70), (70, 64))] for _ in range(4)]

    def build(width):
        layers = [keras.layers.Dense(n, use_bias=False, dtype="bfloat16") for n in (70, 64)]
        model = keras.Sequential([keras.Input((150,), dtype="bfloat16"), *layers])
        recipe = tw.Recipe(tw.Muon(0.05), kahan=True, state_dtype=width)
        model.compile(
            tw.keras.Optimizer(recipe, model=model, jit_compile=BACKEND == "torch"), "mse"
        )
        model.optimizer.build(model.trainable_variables)
        return model

    def go_on(model, steps):
        for step in steps:
            given = [keras.ops.cast(x, "bfloat16") for x in step]
            model.optimizer.apply(given, model.trainable_variables)
        return np.concatenate([np.float32(x).ravel() for x in model.get_weights()])

    narrow = build("int8")
    assert [row.rule for row in narrow.optimizer.explain()] == ["Muon", "AdamW"]
    assert {"int8", "uint8"} < {variable.dtype for variable in narrow.optimizer.variables}
    middle = go_on(narrow, grads[:2])
    narrow.save(folder / "narrow.keras")
    narrow.save_weights(folder / "run.weights.h5")
    end = go_on(narrow, grads[2:])
    reloaded = keras.saving.load_model(folder / "narrow.keras")
    np.testing.assert_array_equal(go_on(reloaded, grads[2:]), end)
    for width in ("float32", "bfloat16", "int8"):  # each loads what the one before has saved
        (other := build(width)).load_weights(folder / "run.weights.h5")
        other.save_weights(folder / "run.weights.h5")
        assert np.linalg.norm(go_on(other, grads[2:]) - end) < 0.03 * np.linalg.norm(end - middle)


def check_validation_sees_the_averaged_weights_and_training_does_not(folder):
    x = np.random.default_rng(0).standard_normal((8, 5)).astype("float32")

    def fit(recipe, *callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(6), keras.layers.Dense(5)])
        model.compile(tw.keras.Optimizer(recipe, model=model), "mse")
        options = {"validation_data": (x, x), "shuffle": False, "verbose": 0}
        return model, model.fit(x, x, 4, 3, callbacks=list(callbacks), **options).history

    average = tw.Recipe(tw.SGD(0.1), average=tw.Average(0.5))
    for recipe in (average, tw.ScheduleFree(tw.Cautious(tw.Muon(0.1)))):
        saving = keras.callbacks.ModelCheckpoint(folder / "averaged.keras")
        model, history = fit(recipe, tw.keras.Averaged(), saving)
        plain, plain_history = fit(recipe)
        np.testing.assert_equal(model.get_weights(), plain.get_weights())
        assert history["val_loss"][-1] != plain_history["val_loss"][-1]
        with pytest.raises(ValueError, match="Averaged serves fit"):
            model.predict(x, verbose=0, callbacks=[tw.keras.Averaged()])
        model.save_weights(file := folder / "averaged.weights.h5")
        unbuilt, content = keras.models.clone_model(model), file.read_bytes()
        unbuilt.compile(tw.keras.Optimizer(recipe), "mse")
        unbuilt.load_weights(file)
        for each in (model, unbuilt, keras.saving.load_model(folder / "averaged.keras")):
            with each.optimizer.averaged():
                loss = np.mean((each.predict(x, verbose=0) - x) ** 2)
                for call in (partial(each.save_weights, file), partial(each.fit, x, x)):
                    with pytest.raises(
                        RuntimeError, match="while the averaged weights are swapped"
                    ):
                        call()
            np.testing.assert_allclose(loss, history["val_loss"][-1], 1e-5)
            np.testing.assert_equal(each.get_weights(), plain.get_weights())
        assert file.read_bytes() == content


def check_ctrl_c_in_validation_leaves_the_weights_themselves(folder):
    class Interrupt(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            raise KeyboardInterrupt

    x, models = np.eye(4, dtype="float32"), []
    stopping = keras.callbacks.EarlyStopping(restore_best_weights=True)
    for callbacks in ([], [tw.keras.Averaged(), stopping]):
        keras.utils.set_random_seed(0)
        models.append(model := keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]))
        model.compile(tw.keras.Optimizer(tw.Recipe(tw.SGD(0.1), average=tw.Average())), "mse")
        options = {"validation_data": (x, x), "shuffle": False, "verbose": 0}
        warning = pytest.warns(match="not their average") if callbacks else nullcontext()
        with warning, pytest.raises(KeyboardInterrupt):
            model.fit(x, x, 1, callbacks=[*callbacks, Interrupt()], **options)
    np.testing.assert_equal(*(model.get_weights() for model in models))
    assert len({model.evaluate(x, x, verbose=0) for model in models}) == 1
