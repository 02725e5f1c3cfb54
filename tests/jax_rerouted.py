"""Runs that talweg routed otherwise when it saved format 1.

    python tests/jax_rerouted.py FILE    saves them, if run with a release that writes format 1

The committed file is `fixtures/pickles/jax_rerouted_format1.pickle`, and it is never made again.
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import talweg as tw


class Tagger(eqx.Module):
    tok: eqx.nn.Embedding
    conv: eqx.nn.Conv1d
    mlp: eqx.nn.MLP


def tagger():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(7, 4, key=key), eqx.nn.Conv1d(4, 4, 3, key=key)
    return Tagger(*layers, eqx.nn.MLP(4, 3, 8, 2, key=key))


class Squares(eqx.Module):
    a: eqx.nn.Linear
    head: eqx.nn.Linear


def squares():
    return Squares(*[eqx.nn.Linear(4, 4, key=jax.random.key(0))] * 2)


def scanned():
    """As `nn.scan` leaves a dense layer and a norm."""
    body = {"mix": {"kernel": (3, 4, 6), "bias": (3, 6)}, "norm": {"scale": (3, 4)}}
    return _zeros({"layers": body, "head": {"kernel": (6, 2)}})


def routed():
    """A position table and a router, and the stacked biases of Haiku."""
    block = {"router": {"w": (4, 3)}, "experts": {"w": (3, 4, 6), "b": (3, 6)}}
    return _zeros({"block": block, "pos_table": (5, 4), "head": {"w": (6, 2)}})


def _zeros(shapes):
    return jax.tree.map(np.zeros, shapes, is_leaf=lambda x: isinstance(x, tuple))


def optimizer(recipe):
    return lambda **hints: tw.jax.optimizer(recipe, **hints)


def sgd_and_pruner(**hints):
    return optax.chain(optax.sgd(0.1), tw.jax.pruner(tw.Prune(0.5, every=1), **hints))


MUON = optimizer(tw.Muon())
OWN = {"conv/weight": "oik", "*weight": "oi"}
RUNS = {
    "scanned": (scanned, optimizer(tw.SOAP(block_size=4)), {}),
    "routed": (routed, optimizer(tw.Recipe(tw.Muon(), prune=tw.Prune(0.5, every=1))), {}),
    "equinox": (tagger, MUON, {}),
    "equinox with layouts": (tagger, MUON, OWN),
    "squares": (squares, MUON, {}),
    "squares with layouts": (squares, MUON, {"*weight": "oi"}),
    "2:4": (squares, optimizer(tw.Recipe(tw.AdamW(), prune=tw.Prune(pattern=(2, 4), every=1))), {}),
    "adafactor": (tagger, optimizer(tw.Adafactor(factor="channels", min_dim_to_factor=2)), {}),
    "pruner": (tagger, sgd_and_pruner, {}),
    "scanned with layouts": (scanned, MUON, {"*mix/kernel": "bio"}),
}
"""A model, a function that builds the optimiser, and the `layouts` that it was given."""


def drawn(model, seed):
    """Arrays like the model's parameters."""
    like, rng = (
        jax.eval_shape(lambda: eqx.filter(model(), eqx.is_array)),
        np.random.default_rng(seed),
    )
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, "float32"), like)


def save(path):
    """The parameters and the state after two steps, and the parameters after the third."""
    saved = {}
    for name, (model, make, layouts) in RUNS.items():
        params, transformation = drawn(model, 0), make(layouts=layouts)
        state = transformation.init(params)
        for seed in (1, 2, 3):
            saved[name] = {"params": jax.tree.leaves(params), "state": state}
            updates, state = transformation.update(drawn(model, seed), state, params)
            params = optax.apply_updates(params, updates)
        saved[name]["after"] = jax.tree.leaves(params)
    path.write_bytes(pickle.dumps(jax.device_get(saved)))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
