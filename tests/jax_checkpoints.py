"""Runs that stop in mid-ramp and between two refreshes, and go on from an Orbax checkpoint.

    python tests/jax_checkpoints.py resume FOLDER    finishes the runs in FOLDER/half
    python tests/jax_checkpoints.py fixture FOLDER   makes a fixture, such as fixtures/format2/jax
    python tests/jax_checkpoints.py pickle FOLDER    makes one such as those in fixtures/pickles

A committed fixture is never made again: a new format gets a new one beside it.
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from harness import RULES
from jax_helpers import RAMP, advance, arrays, quick_jit, stepper

import talweg as tw

STEPS, PAUSE = 8, 4
RECIPES = {
    name: tw.Recipe(rule, tw.schedules.Cosine(STEPS, warmup=2), tw.Clip(), RAMP, kahan=True)
    for name, rule in RULES.items()
}


def problem():
    """A layer with a bfloat16 matrix and a float32 vector."""
    params, grads = arrays(steps=STEPS)
    params, *grads = ({"layer": x | {"w": x["w"].astype("bfloat16")}} for x in (params, *grads))
    return params, grads


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def start(recipes, params):
    """The parameters and the state of a run of each recipe."""
    return {name: (params, tw.jax.optimizer(x).init(params)) for name, x in recipes.items()}


def steps(recipes):
    return {name: quick_jit(stepper(tw.jax.optimizer(x))) for name, x in recipes.items()}


def go_on(steps, runs, grads):
    return {name: advance(step, *runs[name], grads) for name, step in steps.items()}


def resume(folder):
    params, grads = problem()
    runs = restore(folder / "half", start(RECIPES, params))
    save(folder / "resumed", go_on(steps(RECIPES), runs, grads[PAUSE:]))


def fixture(folder):
    """A run with a rule of each kind of state, and the weights that one more step gives."""
    overrides = {name: RULES[name] for name in ("soap", "muon", "adafactor", "qhadam", "sgd")}
    recipe = tw.Recipe(RULES["shampoo"], None, tw.Clip(), RAMP, overrides, kahan=True)
    params, grads = arrays({**dict.fromkeys([*overrides, "w1", "w2"], (4, 8)), "b": (4,)}, 5)
    params, *grads = (x | {"w2": x["w2"].astype("bfloat16")} for x in (params, *grads))
    optimizer = tw.jax.optimizer(recipe)
    params, state = advance(stepper(optimizer), params, optimizer.init(params), grads[:-1])
    after, _ = stepper(optimizer)(params, state, grads[-1])
    save(folder / "checkpoint", {"params": params, "state": state})
    (folder / "checkpoint" / "commit_success.txt").write_text("")  # it held an absolute path
    recipe.save(folder / "recipe.yaml")
    tables = {"grad": grads[-1], "after": after}
    flat = {f"{key} {name}": np.float32(x) for key in tables for name, x in tables[key].items()}
    np.savez_compressed(folder / "next_step.npz", **flat)


def chain():
    recipe = tw.Recipe(RULES["muon"], overrides={"[bd]": tw.Muon(lr=0.1), "e": RULES["soap"]})
    ours = tw.jax.optimizer(recipe, layouts={"c": "oi"})
    return optax.chain(optax.trace(0.5), ours, tw.jax.pruner(RAMP))


def pickled(folder):
    """The state of `chain`, and the weights that one more step gives."""
    params, grads = arrays(dict.fromkeys("abcd", (4, 4)) | {"e": (7, 4)})
    params, state = advance(quick_jit(stepper(chain())), params, chain().init(params), grads[:-1])
    after, _ = stepper(chain())(params, state, grads[-1])
    saved = jax.device_get({"params": params, "state": state, "grads": grads[-1], "after": after})
    version = next(iter(state[1].format)).split()[-1]
    (folder / f"jax_chain_format{version}.pickle").write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    {"resume": resume, "fixture": fixture, "pickle": pickled}[sys.argv[1]](
        Path(sys.argv[2]).resolve()
    )
