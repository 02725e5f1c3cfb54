"""Orbax checkpoints, and state that does not fit."""

from pathlib import Path

import jax
import jax.numpy as jnp
import jax_checkpoints as checkpoints
import numpy as np
import pytest
from jax_checkpoints import PAUSE, RECIPES
from jax_helpers import arrays, assert_close, bits, quick_jit, run_script, stepper

import talweg as tw

FIXTURE = Path(__file__).parent / "fixtures" / "format1" / "jax"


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


def test_a_checkpoint_of_format_1_opens_and_goes_on():
    optimizer = tw.jax.optimizer(tw.load(FIXTURE / "recipe.yaml"))
    with np.load(FIXTURE / "next_step.npz") as file:
        grads, after = (
            {key.split()[1]: file[key] for key in file if key.startswith(table)}
            for table in ("grad", "after")
        )
    grads["w2"] = grads["w2"].astype("bfloat16")
    like = jax.tree.map(jnp.asarray, {"params": grads, "state": optimizer.init(grads)})
    saved = checkpoints.restore(FIXTURE / "checkpoint", like)
    params, state = quick_jit(stepper(optimizer))(saved["params"], saved["state"], grads)
    assert tw.jax.stats(state)["step"] == 5
    assert_close(params.pop("w2"), after.pop("w2"), 2**-7)
    assert_close(params, after, 1e-5)


_PRUNED = tw.Recipe(tw.AdamW(), prune=tw.Prune(0.5))
_BLOCKED = tw.Shampoo(block_size=4)


@pytest.mark.parametrize(
    ("saved", "recipe", "shapes", "message"),
    [
        (tw.AdamW(), tw.QHAdam(), {}, "lacks 'v qhadam m'.* has 'v adamw m'"),
        (tw.AdamW(), tw.AdamW(), {"w": (8, 4)}, r"'w adamw m' has shape \(4, 8\), not \(8, 4\)"),
        (tw.AdamW(), tw.AdamW(), {"x": (2,)}, "lacks 'x adamw m'"),
        (_BLOCKED, tw.Shampoo(block_size=2), {}, "lacks 'v shampoo 2x2 .* has 'v shampoo 4x4"),
        (_BLOCKED, _BLOCKED, {"w": (4, 12)}, r"blocks of v, w\) has shape \(3, 4, 4\), not \(4,"),
        (tw.AdamW(), _PRUNED, {}, "lacks 'v mask', 'w mask'"),
        (_PRUNED, tw.AdamW(), {}, "has 'v mask', 'w mask'"),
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
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        optimizer.update(params, state._replace(format={"version 2": jnp.int32(2)}), params)
    with pytest.raises(ValueError, match="'w adamw m' is bfloat16, not float32"):
        optimizer.update(
            params, state.map(lambda x: x.astype("bfloat16") if x.ndim > 1 else x), params
        )
    with pytest.raises(TypeError, match="as the target"):
        optimizer.update(params, state._asdict(), params)
