"""`tf.IndexedSlices`, as dense gradients and row by row."""

import dataclasses

import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf
from harness import RULES

import talweg as tw
from talweg.layout import Layout

SHAPE = (6, 4)
ELEMENTWISE = [name for name, rule in RULES.items() if not rule.view(Layout(SHAPE, "oi"))]


def slices(rows, seed=0):
    values = np.random.default_rng(seed).standard_normal((len(rows), SHAPE[1]))
    return tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant(SHAPE))


def train(recipe, grads, wrap=lambda step: step, **options):
    table = keras.Variable(np.arange(1.0, 25).reshape(SHAPE), dtype="float64", name="table")
    optimizer = tw.keras.Optimizer(recipe, **{"jit_compile": False} | options)
    step = wrap(lambda grad: optimizer.apply([grad], [table]))
    for grad in grads:
        step(grad)
    return table.numpy(), optimizer


@pytest.mark.parametrize("name", RULES)
def test_repeated_rows_equal_the_dense_gradient_with_clipping(name):
    recipe = tw.Recipe(RULES[name], clip=tw.Clip(0.5))
    grads = [slices([1, 1, 3], seed) for seed in range(3)]
    sparse, optimizer = train(recipe, grads)
    dense, reference = train(recipe, map(tf.convert_to_tensor, grads))
    np.testing.assert_array_equal(sparse, dense)
    assert optimizer.stats() == reference.stats()


@pytest.mark.parametrize(
    "options", [{"loss_scale_factor": 4.0}, {"gradient_accumulation_steps": 2}]
)
def test_keras_own_options_take_slices(options):
    grads = [slices([1, 1, 3]), slices([0, 1], seed=1)]
    sparse, _ = train(tw.Adam(), grads, **options)
    np.testing.assert_array_equal(
        sparse, train(tw.Adam(), map(tf.convert_to_tensor, grads), **options)[0]
    )


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_lazy_rows_move_as_dense_ones_and_the_others_stand_still(name):
    recipe = tw.Recipe(RULES[name], km.SCHEDULE, tw.Clip(0.5))
    grads = [slices([1, 1, 3], seed) for seed in range(3)]
    lazy, _ = train(dataclasses.replace(recipe, lazy=True), grads)
    expected, _ = train(recipe, [])
    expected[[1, 3]] = train(recipe, grads)[0][[1, 3]]
    np.testing.assert_allclose(lazy, expected, rtol=1e-14)


@pytest.mark.parametrize("outer_xla", [False, True])
def test_lazy_adam_leaves_absent_rows_state_and_follows_the_global_count(outer_xla):
    recipe = tw.Recipe(tw.Adam(lr=1.0, betas=(0.5, 0.5), eps=0.0), skip_nonfinite=True, lazy=True)
    ones = tf.ones((3, SHAPE[1]), "float64")
    steps = [(ones, [0, 0, 1]), (ones * np.nan, [0, 1, 2]), (ones, [1, 2, 2])]
    grads = [tf.IndexedSlices(x, tf.constant(rows), tf.constant(SHAPE)) for x, rows in steps]

    def wrap(step):
        return tf.function(step, jit_compile=True, autograph=False) if outer_xla else step

    table, optimizer = train(recipe, grads, wrap, jit_compile="auto")
    moved = train(recipe, [])[0] - table
    np.testing.assert_allclose(moved[:, 0], [1, 2, (2 / 3) ** 0.5, 0, 0, 0])
    assert optimizer.variables[-2].numpy()[:, 0].tolist() == [1, 0.75, 1, 0, 0, 0]


def test_a_lazy_step_never_has_a_tensor_the_size_of_the_table():
    table = keras.Variable(np.zeros((1000, 4)), dtype="bfloat16")
    optimizer = tw.keras.Optimizer(
        tw.Recipe(tw.AdamW(), clip=tw.Clip(), lazy=True, kahan=True), jit_compile=False
    )
    grad = tf.IndexedSlices(
        tf.ones((2, 4), "bfloat16"), tf.constant([1, 2]), tf.constant([1000, 4])
    )
    graph = tf.function(lambda: optimizer.apply([grad], [table])).get_concrete_function().graph
    shapes = [x.shape for operation in graph.get_operations() for x in operation.outputs]
    assert [None, 4] in shapes
    assert [1000, 4] not in shapes


@pytest.mark.parametrize("width", ["bfloat16", "int8"])
def test_lazy_rows_with_narrow_state_follow_float32(width):
    def moved(width):
        table = keras.Variable(np.zeros((50, 100), "float32"), name="embeddings")
        recipe = tw.Recipe(tw.Adam(), lazy=True, state_dtype=width)
        optimizer = tw.keras.Optimizer(recipe, jit_compile=False)
        for seed, rows in enumerate([[1, 1, 3], [3, 4, 49], [1, 4, 49]]):
            values = tf.constant(np.random.default_rng(seed).standard_normal((3, 100), "float32"))
            grad = tf.IndexedSlices(values, tf.constant(rows), tf.constant([50, 100]))
            optimizer.apply([grad], [table])
        assert width in {variable.dtype for variable in optimizer.variables}
        return table.numpy()

    narrow, wide = moved(width), moved("float32")
    assert np.flatnonzero(narrow.any(1)).tolist() == [1, 3, 4, 49]
    assert 0 < np.linalg.norm(narrow - wide) < 0.02 * np.linalg.norm(wide)


def test_a_lazy_table_is_pruned_as_a_whole():
    recipe = tw.Recipe(tw.SGD(lr=0.1), prune=tw.Prune(0.5, every=2))
    grads = [slices([0, 5, 5], seed) for seed in range(4)]
    lazy, optimizer = train(dataclasses.replace(recipe, lazy=True), grads)
    np.testing.assert_allclose(lazy, train(recipe, grads)[0], rtol=1e-14)
    assert optimizer.stats()["sparsity"] == 0.5


@pytest.mark.parametrize("name", sorted(set(RULES) - set(ELEMENTWISE)))
def test_lazy_is_refused_for_a_rule_that_mixes_rows(name):
    with pytest.raises(ValueError, match=r"table has a sparse gradient.*element-wise rule"):
        train(tw.Recipe(RULES[name], lazy=True), [slices([1])])


def test_an_embedding_stays_lazy_through_fit_and_micro_batches():
    ids, targets = np.array([[1], [1], [3], [1]]), np.zeros((4, 1, 2), "float32")
    recipe = tw.Recipe(tw.SGD(lr=1.0, weight_decay=0.25), clip=tw.Clip(10.0), lazy=True)
    models = [keras.Sequential([keras.layers.Embedding(4, 2, "ones")]) for _ in range(2)]
    models[0].compile(tw.keras.Optimizer(recipe), "mse")
    km.fit(models[0], [(ids, targets)])
    step = tw.keras.train_step(km.mse, models[1], tw.keras.Optimizer(recipe), micro_batches=2)
    assert float(step((ids, targets))[1]) == pytest.approx((2 * (0.75**2 + 0.25**2)) ** 0.5)
    for model in models:
        assert model.get_weights()[0][:, 0].tolist() == [1, 0, 1, 0.5]
