"""`talweg.jax.train_step` on one device. Several are in jax_devices.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_helpers import assert_close

import talweg as tw

X, Y = np.split(np.random.default_rng(0).normal(size=(7, 4)).astype("float32"), [3], axis=1)
START = np.ones((3, 1), "float32")
LOSS, GRAD = np.mean((X @ START - Y) ** 2), 2 * X.T @ (X @ START - Y) / len(X)
NORM = np.linalg.norm(GRAD)
CLIPPED = {
    "recipe": tw.Recipe(tw.SGD(lr=1.0), clip=tw.Clip(0.5)),
    "by replica": tw.jax.optimizer(tw.Recipe(tw.SGD(lr=1.0), clip=tw.Clip(0.5, per_replica=True))),
    "optax": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0)),
}


def squared_error(weight, batch):
    return jnp.mean((batch["x"] @ weight - batch["y"]) ** 2)


@pytest.mark.parametrize(
    ("optimizer", "parts"), [("recipe", 1), ("recipe", 9), ("by replica", 3), ("optax", 2)]
)
def test_a_step_is_the_clipped_gradient_of_the_whole_batch(optimizer, parts):
    step = tw.jax.train_step(squared_error, CLIPPED[optimizer], micro_batches=parts)
    weight, _, loss, norm = step(START, step.init(START), {"x": X, "y": Y})
    assert_close((weight, loss, norm), (START - 0.5 * GRAD / NORM, LOSS, NORM))


def test_aux_is_averaged_and_scalars_reach_every_micro_batch():
    def loss_fn(weight, batch):
        return batch["scale"] * squared_error(weight, batch), {"y": batch["y"].mean()}

    step = tw.jax.train_step(loss_fn, tw.SGD(), micro_batches=2, has_aux=True)
    *_, value, norm = step(START, step.init(START), {"x": X, "y": Y, "scale": 3.0})
    assert_close((value, norm), ((3 * LOSS, {"y": Y.mean()}), 3 * NORM))


def test_bfloat16_gradients_are_accumulated_in_float32():
    step = tw.jax.train_step(lambda w, x: jnp.mean(w * x), tw.SGD(lr=1.0), micro_batches=1000)
    zero = jnp.zeros((), "bfloat16")
    weight, *_ = step(zero, step.init(zero), jnp.ones(1000, "bfloat16"))
    assert (weight, weight.dtype) == (-1, "bfloat16")


@pytest.mark.parametrize("donate", [False, True])
def test_the_old_arrays_are_given_up_only_on_request(donate):
    step = tw.jax.train_step(squared_error, tw.Adam(0.5), donate=donate)
    old = jnp.array(START), step.init(jnp.array(START))
    weight, *_ = step(*old, {"x": X, "y": Y})
    assert_close(weight, START - 0.5 * np.sign(GRAD))
    assert [x.is_deleted() for x in jax.tree.leaves((old[0], old[1].slots))] == [donate] * 3


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="micro_batches must be"):
        tw.jax.train_step(squared_error, tw.SGD(), micro_batches=0)
    with pytest.raises(TypeError, match="expected a recipe"):
        tw.jax.train_step(squared_error, {"rule": "sgd"})
    with pytest.raises(ValueError, match="the optimiser's is 'data'"):
        tw.jax.train_step(
            squared_error, tw.jax.optimizer(tw.SGD(), axis_name="data"), axis_name="i"
        )
    step = tw.jax.train_step(squared_error, tw.SGD(), micro_batches=2)
    with pytest.raises(ValueError, match=r"one length above 0; got \[1, 7\]"):
        jax.eval_shape(step, START, step.init(START), {"x": X, "y": Y[:1]})
