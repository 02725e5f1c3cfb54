"""One model in each framework, named by that framework's habits, and moved between them by hand.

Weights and gradients are tables in torch's names and axes. Frameworks are imported on first use.
"""

from functools import reduce

import numpy as np
from harness import problem

import talweg as tw

WIDTH, HEADS = 6, 2
SHAPES = {
    "embed.weight": (9, WIDTH),
    "conv.weight": (WIDTH, WIDTH, 3, 2),
    "attn.q_proj.weight": (WIDTH, WIDTH),
    "attn.q_proj.bias": (WIDTH,),
    "attn.k_proj.weight": (WIDTH, WIDTH),
    "attn.k_proj.bias": (WIDTH,),
    "attn.v_proj.weight": (WIDTH, WIDTH),
    "attn.v_proj.bias": (WIDTH,),
    "attn.out_proj.weight": (WIDTH, WIDTH),
    "attn.out_proj.bias": (WIDTH,),
    "norm.weight": (WIDTH,),
    "wide.weight": (10, WIDTH),
    "mix.weight": (8, 10),
    "head.weight": (3, 8),
}
START, GRADS = problem(SHAPES, steps=14)
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value"}


def channels_last(name, x):
    if name.startswith("embed"):
        return x
    if "out_proj.weight" in name:
        return x.T.reshape(HEADS, -1, WIDTH)
    if any(key in name for key in _PROJECTIONS):
        return x.T.reshape(*x.shape[1:], HEADS, -1)
    return x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T


def as_in_torch(name, x):
    places = channels_last(name, np.arange(np.size(x)).reshape(SHAPES[name]))
    return np.asarray(x, "float64").ravel()[np.argsort(places.ravel())].reshape(SHAPES[name])


class TorchRun:
    """`optimizer` is a recipe, or a function of the model."""

    def __init__(self, optimizer, weights=START):
        import torch
        from torch import nn

        self.torch = torch
        attention = {key: nn.Linear(WIDTH, WIDTH) for key in (*_PROJECTIONS, "out_proj")}
        self.model = nn.ModuleDict(
            {
                "embed": nn.Embedding(9, WIDTH),
                "conv": nn.Conv2d(WIDTH, WIDTH, (3, 2), bias=False),
                "attn": nn.ModuleDict(attention),
                "norm": nn.LayerNorm(WIDTH, bias=False),
                "wide": nn.Linear(WIDTH, 10, bias=False),
                "mix": nn.Linear(10, 8, bias=False),
                "head": nn.Linear(8, 3, bias=False),
            }
        )
        self.model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        is_native = callable(optimizer)
        self.optimizer = (
            optimizer(self.model)
            if is_native
            else tw.torch.Optimizer(self.model, optimizer, fused=False)
        )

    def train(self, grads):
        for grad in grads:
            for name, x in self.model.named_parameters():
                x.grad = self.torch.tensor(grad[name], dtype=x.dtype) if name in grad else None
            self.optimizer.step()
        return self

    def weights(self):
        return {name: x.detach().double().numpy() for name, x in self.model.named_parameters()}

    def export(self, **options):
        return tw.torch.export_state(self.optimizer, self.model, **options)

    def take(self, snapshot, **options):
        self.report = tw.torch.import_state(self.optimizer, snapshot, self.model, **options)
        return self


class JaxRun:
    """`optimizer` is a recipe, or a transformation. The tree is that of Flax's layers."""

    def __init__(self, optimizer, weights=START):
        import jax
        import optax

        self.recipe = None if hasattr(optimizer, "init") else optimizer
        tx = tw.jax.optimizer(self.recipe) if self.recipe else optimizer
        self.params = self.tree(weights)
        self.state = tx.init(self.params)

        @jax.jit
        def step(grads, state, params):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._step = step

    @staticmethod
    def path(name):
        *path, last = name.split(".")
        weight = {"embed": "embedding", "norm": "scale"}.get(path[0], "kernel")
        layers = [(_PROJECTIONS | {"out_proj": "out"}).get(key, key) for key in path]
        return "params", *layers, weight if last == "weight" else last

    def tree(self, table):
        import jax.numpy as jnp

        tree = {}
        for name, x in table.items():
            *layers, last = self.path(name)
            layer = reduce(lambda node, key: node.setdefault(key, {}), layers, tree)
            layer[last] = jnp.asarray(channels_last(name, x), "float32")
        return tree

    def train(self, grads):
        for grad in grads:
            self.params, self.state = self._step(self.tree(grad), self.state, self.params)
        return self

    def weights(self):
        return {k: as_in_torch(k, reduce(dict.get, self.path(k), self.params)) for k in SHAPES}

    def export(self, **options):
        return tw.jax.export_state(self.state, self.params, self.recipe, **options)

    def take(self, snapshot, **options):
        found = tw.jax.import_state(self.state, snapshot, self.params, report=True, **options)
        self.state, self.report = found
        return self


class KerasRun:
    """`optimizer` is a recipe, or a Keras optimiser."""

    def __init__(self, optimizer, weights=START):
        import keras
        from keras import layers

        self.keras = keras
        tokens = keras.Input((3, 2), dtype="int32")
        x = layers.Embedding(9, WIDTH, name="embed")(tokens)
        x = layers.Conv2D(WIDTH, (3, 2), use_bias=False, name="conv")(x)
        x = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, name="attn")(x, x)
        x = layers.LayerNormalization(center=False, name="norm")(x)
        for name, units in (("wide", 10), ("mix", 8), ("head", 3)):
            x = layers.Dense(units, use_bias=False, name=name)(x)
        self.model = keras.Model(tokens, x)
        self.model.set_weights([channels_last(name, weights[name]) for name in SHAPES])
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            optimizer = tw.keras.Optimizer(optimizer, model=self.model, jit_compile=False)
        self.optimizer = optimizer
        self.model.compile(optimizer)

    def train(self, grads):
        for grad in grads:
            arrays = (channels_last(name, grad[name]).astype("float32") for name in SHAPES)
            tensors = list(map(self.keras.ops.convert_to_tensor, arrays))
            self.optimizer.apply(tensors, self.model.trainable_variables)
        return self

    def weights(self):
        return {k: as_in_torch(k, x) for k, x in zip(SHAPES, self.model.get_weights(), strict=True)}

    def export(self, **options):
        return tw.keras.export_state(self.model, **options)

    def take(self, snapshot, **options):
        self.report = tw.keras.import_state(self.model, snapshot, **options)
        return self


def moved(run, kind, optimizer, **options):
    """A run of another `kind` that goes on from this one."""
    return kind(optimizer, run.weights()).take(run.export(), **options)


def assert_same_weights(first, second):
    np.testing.assert_equal(first.weights(), second.weights())


def assert_same_snapshot(first, second):
    assert (first.step, first.counts) == (second.step, second.counts)
    for name in first.counts:
        np.testing.assert_equal(first.arrays(name), second.arrays(name))
