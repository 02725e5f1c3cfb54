"""Orbax checkpoints, and state that does not fit."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_checkpoints as checkpoints
import numpy as np
import pytest
from jax_checkpoints import PAUSE, RECIPES
from jax_helpers import arrays, assert_close, bits, quick_jit, run_script, stepper

import talweg as tw

FIXTURES = Path(__file__).parent / "fixtures"


def test_every_rule_resumes_bit_for_bit_in_a_new_process(tmp_path):
    (params, grads), steps = checkpoints.problem(), checkpoints.steps(RECIPES)
    half = checkpoints.go_on(steps, checkpoints.start(RECIPES, params), grads[:PAUSE])
    checkpoints.save(tmp_path / "half", half)
    whole = checkpoints.go_on(steps, half, grads[PAUSE:])
    run_script("jax_checkpoints.py", "resume", tmp_path)
    assert bits(checkpoints.restore(tmp_path / "resumed", half)) == bits(whole)
    for name in RECIPES:
        paused, ended = (np.mean(runs[name][0]["layer"]["w"] == 0) for runs in (half, whole))
        assert paused == pytest.approx(tw.jax.stats(half[name][1])["sparsity"])
        assert 0 < paused < ended == 0.5


def fixture_run(version):
    """The optimiser, the next gradients, and the weights that they led to."""
    folder = FIXTURES / f"format{version}" / "jax"
    with np.load(folder / "next_step.npz") as file:
        grads, after = (
            {key.split()[1]: file[key] for key in file if key.startswith(table)}
            for table in ("grad", "after")
        )
    grads["w2"] = grads["w2"].astype("bfloat16")
    return tw.jax.optimizer(tw.load(folder / "recipe.yaml")), grads, after


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_opens_and_goes_on(version):
    optimizer, grads, after = fixture_run(version)
    path = FIXTURES / f"format{version}" / "jax" / "checkpoint"
    like = jax.tree.map(jnp.asarray, {"params": grads, "state": optimizer.init(grads)})
    saved = tw.jax.upgrade(checkpoints.restore(path, None), like)
    assert jax.tree.map(jax.typeof, saved) == jax.tree.map(jax.typeof, like)
    assert saved["state"].counts.tolist() == [4] * 8
    if version == 2:
        assert bits(checkpoints.restore(path, like)) == bits(saved)
    params, state = quick_jit(stepper(optimizer))(saved["params"], saved["state"], grads)
    assert tw.jax.stats(state)["step"] == 5
    assert_close(params.pop("w2"), after.pop("w2"), 2**-7)
    assert_close(params, after, 1e-5)


def test_format_1_without_upgrade_gives_the_errors_that_the_manual_names():
    optimizer, grads, _ = fixture_run(1)
    path, state = FIXTURES / "format1" / "jax" / "checkpoint", optimizer.init(grads)
    quoted = "User-provided restore item and on-disk value metadata tree structures do not match"
    with pytest.raises(ValueError, match=quoted):
        checkpoints.restore(path, {"params": grads, "state": state})
    assert quoted in " ".join((FIXTURES.parents[1] / "docs" / "jax.md").read_text().split())

    old = checkpoints.restore(path, None)["state"]
    with pytest.raises(ValueError, match=r"format 1.*talweg\.jax\.upgrade"):
        optimizer.update(grads, old, grads)
    with pytest.raises(ValueError, match=r"lacks .*'b qhm m'"):
        tw.jax.upgrade(old, tw.jax.optimizer(tw.QHM()).init(grads))
    with pytest.raises(ValueError, match="no state of talweg's at its root"):
        tw.jax.upgrade({"state": old}, state)


def test_a_pickled_chain_of_format_1_goes_on_as_it_would_have():
    """It has two Muons with blocks of one shape, another layout, optax's state and a pruner."""
    folder = FIXTURES / "pickles"
    saved = pickle.loads((folder / "jax_chain_format1.pickle").read_bytes())
    chain = checkpoints.chain()
    with pytest.raises(ValueError, match=r"talweg\.jax\.upgrade"):
        chain.update(saved["grads"], saved["state"], saved["params"])
    state = tw.jax.upgrade(saved["state"], jax.eval_shape(chain.init, saved["params"]))
    params, state = quick_jit(stepper(chain))(saved["params"], state, saved["grads"])
    assert_close(params, saved["after"], 1e-5)
    assert tw.jax.stats(state)["step"] == 4


_PRUNED = tw.Recipe(tw.AdamW(), prune=tw.Prune(0.5))
_BLOCKED = tw.Shampoo(block_size=4)


@pytest.mark.parametrize(
    ("saved", "recipe", "shapes", "message"),
    [
        (tw.AdamW(), tw.QHAdam(), {}, "fit v: its rule was adamw and is now qhadam"),
        (tw.AdamW(), tw.AdamW(), {"w": (8, 4)}, r"fit w: 'm' has shape \(4, 8\), not \(8, 4\)"),
        (tw.AdamW(), tw.AdamW(), {"x": (2,)}, "fit x: it lacks 'm'"),
        (tw.Muon(), tw.SGD(momentum=0.9), {}, "fit v: its rule was muon and is now sgd"),
        (_BLOCKED, tw.Shampoo(block_size=3), {}, "fit v: its blocks was"),
        (_BLOCKED, _BLOCKED, {"w": (4, 12)}, r"fit w: its shape was \(4, 8\) and is now \(4, 12"),
        (tw.AdamW(), _PRUNED, {}, "fit v: it lacks 'mask'"),
        (_PRUNED, tw.AdamW(), {}, "fit v: it has 'mask'"),
    ],
)
def test_state_that_does_not_fit_is_refused(saved, recipe, shapes, message):
    first = {"v": (4, 4), "w": (4, 8)}
    state, params = tw.jax.optimizer(saved).init(arrays(first)[0]), arrays(first | shapes)[0]
    with pytest.raises(ValueError, match=message):
        tw.jax.optimizer(recipe).update(params, state, params)


def test_state_of_a_newer_format_or_another_kind_is_refused():
    optimizer, params = tw.jax.optimizer(tw.AdamW()), arrays()[0]
    state = optimizer.init(params)
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        optimizer.update(params, state._replace(format={"version 3": jnp.int32(3)}), params)
    with pytest.raises(ValueError, match="fit w: 'm' is bfloat16, not float32"):
        narrow = jax.tree.map(lambda x: x.astype("bfloat16") if x.ndim > 1 else x, state)
        optimizer.update(params, narrow, params)
    with pytest.raises(ValueError, match="fit b: there is no such parameter"):
        optimizer.update({"w": params["w"]}, state, {"w": params["w"]})
    with pytest.raises(TypeError, match="as the target"):
        optimizer.update(params, state._asdict(), params)
