"""Keras on TensorFlow in a new process, which has three logical devices for MirroredStrategy, and
XLA's own settings."""

import contextlib
import functools

import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf
from harness import RULES, error, problem, run

import talweg as tw
from talweg.testing._grid import full_recipe

FEW = ("adamw", "sgd")


@functools.cache
def mirrored(replicas):
    """Only one strategy in a process can use collective operations."""
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(replicas)], reduction)


@contextlib.contextmanager
def eagerly():
    """Tracing every rule for every replica would take longer than running them."""
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(False)


def assert_replicas_agree(model, optimizer):
    for variable in [*model.weights, *optimizer.variables]:
        first, *others = km.snapshot(variable.value.values)
        assert others
        km.assert_identical(others, [first] * len(others))


def check_a_file_resumes_after_a_plain_import_of_talweg(folder):
    """The test's own process saved the files, and what it got by going on."""
    from_file = keras.saving.load_model(folder.parent / "model.keras")
    from_weights = km.model(optimizer=tw.keras.Optimizer(km.recipe(), jit_compile=False))
    from_weights.load_weights(folder.parent / "model.weights.h5")
    wanted = list(np.load(folder.parent / "later.npz").values())
    for model in (from_file, from_weights):
        for batch in km.batches(5)[2:]:
            km.tape_step(model, batch)
        km.assert_identical(km.snapshot([*model.weights, *model.optimizer.variables]), wanted)


def check_xla_agrees_with_its_machine_code_optimised(folder):
    """The tensors are long enough for vector instructions, and leave a remainder."""
    params, grads = problem({"w": (6, 6), "embedding": (37, 19), "b": (133,)}, steps=8)
    poisoned = grads[0] | {"b": grads[0]["b"] * np.nan}
    recipe = full_recipe(RULES["muon"])
    result = run("keras-xla", recipe, params, [*grads[:3], poisoned, *grads[3:]])
    assert error(result, run("numpy", recipe, params, grads, "float64"), params) < 1e-3


def check_fit_on_two_replicas_equals_one_for_every_rule(folder):
    with km.policy("float64"), mirrored(2).scope():
        data, recipe = km.batches(5), km.recipe()
        model = km.model(optimizer=tw.keras.Optimizer(recipe, jit_compile=False), run_eagerly=True)
        km.fit(model, data)
    km.assert_trained(model, km.expected(recipe, data), 1e-6)
    assert_replicas_agree(model, model.optimizer)


def check_the_train_step_on_three_unequal_replicas_equals_one_for_every_rule(folder):
    with km.policy("float64"), eagerly():
        data, recipe = km.batches(5, size=13), km.recipe()
        with mirrored(3).scope():
            model, optimizer = km.model(), tw.keras.Optimizer(recipe, jit_compile=False)
        step = tw.keras.train_step(km.mse, model, optimizer)
        results = [tuple(map(float, step(batch))) for batch in data]
    loss, grads = km.loss_and_gradient(km.first_weights(), data[0])
    assert results[0] == pytest.approx((loss, km.norm(grads)), rel=1e-9)
    km.assert_trained(model, km.expected(recipe, data), 1e-6)
    assert_replicas_agree(model, optimizer)


def check_fit_with_xla_steps_and_accumulation(folder):
    recipe = km.recipe(FEW, prune=None)
    with mirrored(2).scope():
        model = km.model(FEW, tw.keras.Optimizer(recipe, gradient_accumulation_steps=2))
    km.fit(model, data := km.batches(3, FEW), batch_size=6)
    km.assert_trained(model, km.expected(recipe, data, FEW), 1e-4)
    assert_replicas_agree(model, model.optimizer)


def check_a_custom_loop_clips_after_the_reduction_and_skips_together(folder):
    strategy = mirrored(2)
    with strategy.scope():
        weight = tf.Variable([0.0], aggregation=tf.VariableAggregation.MEAN)
        optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=1.0), clip=tw.Clip(1.0)))

    @tf.function
    def step(grads):
        def apply():
            mine = grads[tf.distribute.get_replica_context().replica_id_in_sync_group]
            optimizer.apply_gradients([(mine, weight)])

        strategy.run(apply)

    step(tf.constant([[10.0], [-9.0]]))
    step(tf.constant([[1.0], [np.nan]]))
    assert [copy.numpy().item() for copy in weight.values] == [-1, -1]
    assert (optimizer.stats()["step"], optimizer.stats()["skipped"]) == (1, 1)


def check_clipping_by_replica_matches_its_formula_or_raises(folder):
    def loss(model, x):
        return tf.reduce_mean(model(x))

    for per_replica, moved in ((True, (2 * 1 - 0.5) / 3), (False, 1)):
        with mirrored(2).scope():
            model = keras.Sequential(
                [keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")]
            )
            recipe = tw.Recipe(tw.SGD(lr=1.0), clip=tw.Clip(1.0, per_replica=per_replica))
            model.compile(tw.keras.Optimizer(recipe), "mse")
        step = tw.keras.train_step(loss, model, model.optimizer, micro_batches=2)
        _, norm = step(np.float32([[30], [-10], [-0.5]]))
        assert (float(norm), -model.get_weights()[0].item()) == pytest.approx((6.5, moved))
        if per_replica:
            with pytest.raises(ValueError, match="train_step"):
                km.fit(model, [(np.ones((2, 1)),) * 2])


def check_a_distributed_dataset_may_leave_a_replica_without_examples(folder):
    (x, y), recipe, strategy = km.batches(1, FEW, size=7)[0], tw.SGD(lr=0.1), mirrored(3)
    with strategy.scope():
        model, optimizer = km.model(FEW), tw.keras.Optimizer(recipe, jit_compile=False)
    step = tw.keras.train_step(km.mse, model, optimizer, micro_batches=2)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(5)
    for batch in strategy.experimental_distribute_dataset(dataset):
        step(batch)
    km.assert_trained(model, km.expected(recipe, [(x[:5], y[:5]), (x[5:], y[5:])], FEW), 1e-4)


def check_state_loaded_before_the_first_step_reaches_every_replica(folder):
    data, recipe, strategy = km.batches(4, FEW), km.recipe(FEW), mirrored(2)
    first = km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=False))
    for batch in data[:3]:
        km.tape_step(first, batch)
    first.save_weights(folder / "model.weights.h5")
    with strategy.scope():
        model = km.model(FEW, tw.keras.Optimizer(recipe, jit_compile=False))
    model.load_weights(folder / "model.weights.h5")
    strategy.run(km.tape_step, (model, data[3]))
    km.assert_trained(model, km.expected(recipe, data, FEW), 1e-4)
    assert_replicas_agree(model, model.optimizer)


def check_sparse_gradients_are_summed_over_replicas(folder):
    strategy = mirrored(2)
    for lazy in (False, True):
        with strategy.scope():
            table = keras.Variable(np.zeros((4, 1), "float32"), name="embeddings")
            optimizer = tw.keras.Optimizer(tw.Recipe(tw.SGD(lr=1.0), lazy=lazy))

        def apply(table=table, optimizer=optimizer):
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            rows = tf.IndexedSlices(tf.ones((2, 1)), tf.stack([3, replica]), tf.constant([4, 1]))
            optimizer.apply([rows], [table])

        strategy.run(tf.autograph.experimental.do_not_convert(apply))
        for copy in table.value.values:
            assert copy.numpy().ravel().tolist() == [-1, -1, 0, -2]


def check_an_optimiser_from_outside_the_scope_is_refused(folder):
    with mirrored(2).scope():
        model = km.model(FEW)
    with pytest.raises(ValueError, match=r"strategy\.scope"):
        tw.keras.Optimizer(tw.SGD()).build(model.trainable_variables)
