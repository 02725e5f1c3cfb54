"""The Keras optimiser's arguments, names, types and custom loops, on TensorFlow."""

import runpy
import warnings
from pathlib import Path

import harness
import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf
from harness import RULES

import talweg as tw

layers = keras.layers


def plain(recipe, **options):
    return tw.keras.Optimizer(recipe, jit_compile=False, **options)


def explained(model, recipe, **options):
    optimizer = plain(recipe, **options)
    optimizer.build(model.trainable_variables)
    return {row.name.removeprefix(f"{model.name}/"): row for row in optimizer.explain()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": 0.1}, "weight_decay belongs to the recipe"),
        ({"learning_rate": 0.1}, "learning_rate belongs to the recipe"),
        ({"clipnorm": 1.0}, r"Clip\(norm"),
        ({"clipvalue": 1.0}, r"Clip\(norm"),
        ({"global_clipnorm": 1.0}, r"Clip\(norm"),
        ({"use_emma": True}, "use_ema"),
        ({"jit_compile": "yes"}, "jit_compile"),
        ({"gradient_accumulation_steps": 2}, "lazy"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        tw.keras.Optimizer(tw.Recipe(tw.SGD(), lazy=True), **options)


def test_what_would_have_no_effect_is_refused():
    optimizer = plain(tw.AdamW())
    with pytest.raises(TypeError, match="overrides"):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    with pytest.raises(TypeError, match="schedule goes in the recipe"):
        optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    with pytest.raises(ValueError, match="at least 0"):
        optimizer.learning_rate = -1.0
    with pytest.raises(ValueError, match="must not be 0"):
        plain(tw.SGD(lr=0.0)).learning_rate = 0.1
    with pytest.raises(ValueError, match=r"optimizer\.build"):
        optimizer.explain()
    with pytest.raises(TypeError, match=r"talweg\.keras\.Optimizer"):
        tw.keras.train_step(km.mse, None, keras.optimizers.SGD())


def test_the_learning_rate_scales_overrides_and_scheduled_rates_alike():
    main, other = tf.Variable(0.0, name="main"), tf.Variable(0.0, name="other")
    rule = tw.SGD(lr=tw.schedules.Constant(0.5))
    optimizer = plain(tw.Recipe(rule, overrides={"other": tw.SGD(lr=4.0)}))
    optimizer.learning_rate = optimizer.learning_rate / 4
    optimizer.apply([1.0, 1.0], [main, other])
    assert (main.numpy(), other.numpy(), optimizer.stats()["lr"]) == (-0.125, -1, 0.125)


def test_a_gradient_of_the_wrong_shape_changes_nothing():
    variables = [tf.Variable(tf.ones((2, 3)), name=name) for name in ("good", "bad")]
    optimizer = plain(tw.Adam())
    with pytest.raises(ValueError, match=r"bad has shape \(2, 3\), but its gradient has \(3,\)"):
        optimizer.apply([tf.ones((2, 3)), tf.ones(3)], variables)
    assert all((x.numpy() == 1).all() for x in variables)
    assert optimizer.stats()["step"] == int(optimizer.iterations) == 0


def test_a_preconditioner_too_large_is_refused_before_it_is_allocated():
    optimizer = plain(tw.Shampoo(block_size=10**7))
    with pytest.raises(MemoryError, match="block_size"):
        optimizer.build([tf.Variable(tf.zeros((2, 10**6)))])
    assert (optimizer.built, len(optimizer.variables)) == (False, 2)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_tape_loop_on_raw_variables_follows_numpy_through_refreshes(mode):
    """The optimiser is built in the first call."""
    rule = RULES["soap" if mode == "graph" else "shampoo"]
    recipe = tw.Recipe(rule, km.SCHEDULE)
    params, grads = harness.problem({"w": (6, 6)}, steps=5)
    weight = tf.Variable(params["w"].T, name="w")
    optimizer = tw.keras.Optimizer(recipe)

    def step(grad):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * grad)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    for grad in grads:
        step(tf.constant(grad["w"].T))
    expected = harness.run("numpy", recipe, params, grads, "float64")
    assert harness.error({"w": weight.numpy().T}, expected, params) < 1e-8


def test_a_streak_inside_the_callers_xla_function_warns_once_when_stats_are_read():
    weight, optimizer = tf.Variable(1.0), plain(tw.Recipe(tw.SGD(), skip_nonfinite=True))
    step = tf.function(lambda grad: optimizer.apply([grad], [weight]), jit_compile=True)
    for _ in range(21):
        step(tf.constant(np.inf))
    with pytest.warns(RuntimeWarning, match="skipped 21 steps in a row"):
        optimizer.stats()
    step(tf.constant(np.inf))
    with warnings.catch_warnings(action="error"):
        assert optimizer.stats()["skipped"] == 22


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", RULES)
def test_half_precision_has_float32_state_and_stays_put_on_zero_gradients(name, dtype):
    weight = keras.Variable(np.eye(6), dtype=dtype)
    optimizer = plain(RULES[name].with_settings(weight_decay=0.0))
    for _ in range(3):
        optimizer.apply([tf.zeros((6, 6), dtype)], [weight])
    np.testing.assert_array_equal(np.float32(weight.numpy()), np.eye(6))
    state = optimizer.variables[10:]  # past the counts
    assert all(x.dtype == "float32" and np.isfinite(x.numpy()).all() for x in state)


def test_kahan_survives_xla():
    weight = keras.Variable(np.ones(8), dtype="bfloat16")
    optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=1e-4), kahan=True))
    optimizer.build([weight])

    @tf.function
    def train():
        for _ in tf.range(1000):
            optimizer.apply([tf.ones(8, "bfloat16")], [weight])

    train()
    np.testing.assert_allclose(1 - np.float32(weight.numpy()), 0.1, rtol=0.02)


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_a_wide_layer_with_gradients_of_rank_one_and_then_zero_stays_finite(name):
    rng = np.random.default_rng(0)
    grad = np.float32(np.outer(rng.standard_normal(784), rng.standard_normal(8)))
    weight, optimizer = tf.Variable(0 * grad), plain(type(RULES[name])(refresh_every=2))
    for factor in (1, 1, 0, 0):
        optimizer.apply([factor * grad], [weight])
    assert 0 < np.abs(weight.numpy()).max() < 1


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_statistics_that_overflow_are_counted_as_failures_and_warn_once(name):
    weight, optimizer = tf.Variable(tf.eye(3)), plain(type(RULES[name])(refresh_every=1))
    with pytest.warns(RuntimeWarning, match="failed in 10 refreshes in a row") as caught:
        for _ in range(12):
            optimizer.apply([tf.fill((3, 3), 1e25)], [weight])
    assert len(caught) == 1
    assert optimizer.stats()["root_failures"] >= 11


def test_odd_shapes_and_missing_gradients_leave_the_others_alone():
    shapes = [(6, 6), (), (1,), (0,), (0, 4), (1, 1), (6, 6)]
    rng = np.random.default_rng(0)
    values = [np.float32(rng.standard_normal(shape)) for shape in shapes]
    for rule in RULES.values():
        together, alone = [keras.Variable(x) for x in values], keras.Variable(values[0])
        optimizers = [tw.keras.Optimizer(rule, jit_compile=False) for _ in range(2)]
        optimizers[0].build(together)
        optimizers[0].apply(values[:-1], together[:-1])
        optimizers[1].apply(values[:1], [alone])
        np.testing.assert_allclose(together[0].numpy(), alone.numpy(), atol=1e-6)
        km.assert_identical(km.snapshot(together[-1:]), values[-1:])
        assert all(np.isfinite(x).all() for x in km.snapshot(together))


@pytest.mark.parametrize("name", RULES)
def test_a_tied_weight_has_one_state_one_mask_and_one_update(name):
    recipe = tw.Recipe(RULES[name], prune=tw.Prune(0.5))
    params, grads = harness.problem({"w": (6, 6)}, steps=2)
    tied, alone = (keras.Variable(params["w"]) for _ in range(2))
    twice, once = plain(recipe), plain(recipe)
    for grad in grads:
        twice.apply([grad["w"]] * 2, [tied] * 2)
        once.apply([grad["w"]], [alone])
    km.assert_identical(
        km.snapshot([tied, *twice.variables]), km.snapshot([alone, *once.variables])
    )


def test_variables_with_one_path_keep_their_own_state_and_answer_to_it():
    variables = [tf.Variable(0.0, name="w") for _ in range(2)]
    optimizer = plain(tw.Recipe(tw.Adam(), overrides={"w": tw.SGD(lr=1.0, momentum=0.5)}))
    for _ in range(2):
        optimizer.apply([1.0, 2.0], variables)
    assert [x.numpy() for x in variables] == [-2.5, -5]
    assert [row.name for row in optimizer.explain()] == ["w", "w#2"]


def test_a_variable_that_is_overwritten_with_its_gradient_is_set_aside():
    weight, scale = keras.Variable([0.0]), keras.Variable([0.0])
    scale.overwrite_with_gradient = True
    optimizer = plain(tw.Recipe(tw.SGD(lr=1.0, momentum=0.5), clip=tw.Clip(1.0)))
    optimizer.apply([[0.5], [100.0]], [weight, scale])
    assert (weight.numpy().item(), scale.numpy().item()) == (-0.5, 100)
    assert len(optimizer.explain().rows) == 1


def test_paths_tell_embeddings_heads_and_the_axes_of_convolutions():
    stack = [
        layers.Embedding(10, 4, name="tokens"),
        layers.DepthwiseConv2D(3, depth_multiplier=2, name="depthwise_conv2d"),
        layers.Conv2DTranspose(5, 2, name="conv2d_transpose"),
        layers.SeparableConv2D(6, 2, name="split"),
        layers.Conv2DTranspose(7, 2, name="up"),
        layers.Dense(3, name="last"),
    ]
    model = keras.Sequential([keras.Input((6, 6), dtype="int32"), *stack])
    rows = explained(model, tw.Muon(), layouts={"*/up/*": "hwoi"})
    assert {name: row.blocks for name, row in rows.items() if row.rule == "Muon"} == {
        "depthwise_conv2d/kernel": "1 of 8x9",
        "conv2d_transpose/kernel": "1 of 5x32",
        "split/depthwise_kernel": "1 of 5x4",
        "split/pointwise_kernel": "1 of 6x5",
        "up/kernel": "1 of 7x24",
    }
    assert (rows["tokens/embeddings"].role, rows["last/kernel"].role) == ("embedding", "head")


def test_pruned_kernels_are_exported_in_both_formats():
    kernel = keras.Variable(np.arange(1.0, 25).reshape(2, 3, 4), dtype="bfloat16", name="kernel")
    optimizer = plain(tw.Recipe(tw.SGD(), prune=tw.Prune(0.75)))
    optimizer.apply([tf.zeros((2, 3, 4))], [kernel])
    matrix = tw.keras.to_sparse(optimizer)["kernel"]
    assert (matrix.format, matrix.shape, matrix.data.tolist()) == ("csr", (6, 4), [*range(19, 25)])
    tensor = tw.keras.to_sparse(optimizer, format="tensorflow")["kernel"]
    km.assert_identical([tf.sparse.to_dense(tensor).numpy()], [kernel.numpy()])
    with pytest.raises(ValueError, match="nothing is pruned"):
        tw.keras.to_sparse(tw.keras.Pruner(tw.Prune(0.5)))


def test_the_pruner_refuses_a_bad_include_before_a_weight_is_touched():
    model = km.model(["sgd"], keras.optimizers.SGD())
    with pytest.raises(ValueError, match="include"):
        km.fit(
            model, km.batches(1, ["sgd"]), callbacks=[tw.keras.Pruner(tw.Prune(0.5, include="x"))]
        )
    km.assert_identical(model.get_weights(), km.model(["sgd"]).get_weights())


def test_the_train_step_refuses_what_it_cannot_average():
    model, (batch,) = km.model(["sgd"]), km.batches(1, ["sgd"])
    step = tw.keras.train_step(lambda model, batch: model(batch[0]), model, plain(tw.SGD()))
    with pytest.raises(ValueError, match="mean loss"):
        step(batch)
    with pytest.raises(ValueError, match="empty"):
        step([x[:0] for x in batch])
    with pytest.raises(ValueError, match="micro_batches"):
        tw.keras.train_step(km.mse, model, plain(tw.SGD()), micro_batches=0)


def test_the_example(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/keras_fit.py"))
    accuracy, stats = example["main"](tmp_path / "model.keras")
    assert accuracy > 0.9
    assert (stats["step"], stats["sparsity"]) == (300, 0.75)
