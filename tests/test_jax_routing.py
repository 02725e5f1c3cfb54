"""The roles and layouts of Flax and Equinox models, and of plain dicts."""

from fnmatch import fnmatchcase
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax_helpers import assert_close, quick_jit

import talweg as tw

KEY = jax.random.key(0)
SPLIT = {"split_rngs": {"params": True}}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def routing(params, **hints):
    """Each parameter's role, and the layout of each that is no vector."""
    rows = tw.jax.explain(tw.Muon(), params, **hints).rows
    return {
        row.name.removeprefix("params/"): row.role + f" {row.layout}" * (row.role != "vector")
        for row in rows
    }


def assert_routed(params, expected):
    """The first pattern that matches a name says what it is. A name with none is a vector."""
    found = routing(params)
    wanted = {
        name: next((x for key, x in expected.items() if fnmatchcase(name, key)), "vector")
        for name in found
    }
    assert found == wanted
    assert all(any(fnmatchcase(name, key) for name in found) for key in expected)


def shapes(tree):
    is_shape = lambda x: isinstance(x, tuple)  # noqa: E731
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, "float32"), tree, is_leaf=is_shape)


# Flax linen


class Block(nn.Module):
    bias: bool = True
    norm: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.RMSNorm()(x) if self.norm else x
        x += nn.MultiHeadDotProductAttention(2, use_bias=self.bias, name="attn")(x)
        wide = nn.Dense(12, use_bias=self.bias, name="up")(x)
        return x + nn.Dense(8, use_bias=self.bias, name="down")(wide), None


def scan(block, length=3, axis=0, **options):
    return nn.scan(block, variable_axes={"params": axis}, length=length, **SPLIT, **options)


def linen(body, shape=(1, 4, 8)):
    """The parameters of `body`, followed by a dense layer whose name says nothing."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = body(x)
            return nn.Dense(5, name="a")(x[0] if isinstance(x, tuple) else x)

    return jax.eval_shape(Model().init, KEY, jnp.ones(shape))


def stack_of(*layers, name="body", **options):
    class Body(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            for layer in layers:
                x = layer()(x)
            return x, None

    return lambda x: scan(Body, **options)(name=name)(x, None)


def block(batch="b", qkv="{}ioo", out="{}iio", dense="{}io"):
    table = {"*/out/kernel": out, "*/attn/*/kernel": qkv, "*/kernel": dense}
    return {key: "hidden " + axes.format(batch) for key, axes in table.items()}


IMAGE = (1, 6, 6, 8)
BARE_DENSE = partial(nn.Dense, 8, use_bias=False)
LABELLED = nn.with_partitioning(nn.initializers.zeros, (None, "model"))
LINEN = {
    "unrolled": (lambda: linen(lambda x: Block()(Block()(x)[0])), block("")),
    "unrolled, no biases": (lambda: linen(lambda x: Block(False, False)(x)), block("")),
    "scanned": (lambda: linen(lambda x: scan(Block)(name="body")(x, None)), block()),
    "as many layers as features": (
        lambda: linen(lambda x: scan(Block, 8)(name="body")(x, None)),
        block(),
    ),
    "one layer": (lambda: linen(lambda x: scan(Block, 1)(name="body")(x, None)), block()),
    "no biases": (lambda: linen(lambda x: scan(Block)(False, name="body")(x, None)), block()),
    "no biases or norms": (
        lambda: linen(lambda x: scan(Block)(False, False, name="body")(x, None)),
        block(),
    ),
    "scanned twice": (
        lambda: linen(lambda x: scan(scan(Block), 2)(name="body")(x, None)),
        block("bb"),
    ),
    "along the second axis": (
        lambda: linen(lambda x: scan(Block, axis=1)(False, name="body")(x, None)),
        block(qkv="iboo", out="ibio", dense="ibo"),
    ),
    "square, along the second axis": (
        lambda: linen(stack_of(nn.RMSNorm, BARE_DENSE, axis=1)),
        {"*/kernel": "hidden ibo"},
    ),
    "labelled": (
        lambda: linen(
            stack_of(
                partial(BARE_DENSE, kernel_init=LABELLED, name="mix"),
                axis=1,
                metadata_params={nn.PARTITION_NAME: "layers"},
            )
        ),
        {"*/kernel": "hidden ibo"},
    ),
    "vmapped": (
        lambda: linen(lambda x: nn.vmap(nn.Dense, variable_axes={"params": 0}, **SPLIT)(7)(x)),
        {"*/kernel": "hidden bio"},
    ),
    "1-d convolutions": (
        lambda: linen(
            lambda x: nn.Sequential([nn.Conv(8, 3, name="P"), nn.Conv(8, 3, use_bias=False)])(x)
        ),
        {"*/kernel": "hidden kio"},
    ),
    "2-d convolutions": (
        lambda: linen(
            lambda x: nn.Sequential([nn.Conv(3, (3, 3), use_bias=False) for _ in "ab"])(x), IMAGE
        ),
        {"*/kernel": "hidden kkio"},
    ),
    "scanned 1-d convolutions": (
        lambda: linen(stack_of(partial(nn.Conv, 8, 3))),
        {"*/kernel": "hidden bkio"},
    ),
    "scanned 2-d convolutions": (
        lambda: linen(stack_of(partial(nn.Conv, 8, (3, 3), use_bias=False), nn.LayerNorm), IMAGE),
        {"*/kernel": "hidden bkkio"},
    ),
    "several output axes": (
        lambda: linen(lambda x: nn.Sequential([nn.DenseGeneral((3, 2, 4))])(x)),
        {"*/kernel": "hidden iooo"},
    ),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen(name):
    make, expected = LINEN[name]
    assert_routed(make(), {"a/kernel": "head io"} | {"*" + x[2:]: y for x, y in expected.items()})


# Flax NNX


def is_variable(x):
    return isinstance(x, nnx.Variable)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.up = nnx.Linear(8, 12, use_bias=False, rngs=rngs)


class NnxModel(nnx.Module):
    def __init__(self, stacked):
        rngs = nnx.Rngs(0)
        self.tokens = nnx.Embed(20, 8, rngs=rngs)
        if stacked:
            self.trunk = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(KEY, 3))
        else:
            self.trunk = nnx.List([NnxBlock(rngs) for _ in range(3)])
        self.end = nnx.Dict(first=nnx.Linear(8, 8, rngs=rngs), last=nnx.Linear(8, 5, rngs=rngs))


@pytest.mark.parametrize("batch", ["", "b"])
def test_nnx_finds_the_same_head_stacked_or_not(batch):
    params = jax.eval_shape(lambda: nnx.state(NnxModel(batch), nnx.Param))
    ends = {"end/last/kernel": "head io", "end/*/kernel": "hidden io", "tokens/*": "embedding oi"}
    assert_routed(params, ends | block(batch))
    assert routing(jax.tree.map(lambda x: x.get_value(), params, is_leaf=is_variable)) == routing(
        params
    )


# Plain dicts

STACK = "__layer_stack_no_per_layer"
DICTS = {
    "haiku": (
        {
            f"net/{STACK}/linear": {"w": (3, 8, 12), "b": (3, 12)},
            f"net/{STACK}/layer_norm": {"scale": (3, 8), "offset": (3, 8)},
            "net/conv1_d": {"w": (3, 8, 8), "b": (8,)},
            "net/logits": {"w": (8, 5), "b": (5,)},
        },
        {"*linear/w": "hidden bio", "*conv1_d/w": "hidden kio", "*logits/w": "head io"},
    ),
    "flat": (
        {"embed": (20, 8), "wq": (3, 8, 8), "w1": (3, 8, 12), "b1": (3, 12), "ln_g": (3, 8)},
        {"embed": "embedding oi", "w*": "hidden bio"},
    ),
    "named as a stack": (
        {"layers": {"up": (3, 8, 12), "down": (3, 12, 8)}},
        {"*": "hidden bio"},
    ),
    "maxtext": (
        {
            "layers": {
                "mlp": {"wi_0": {"kernel": (8, 3, 12)}, "wo": {"kernel": (12, 3, 8)}},
                "pre_norm": {"scale": (8, 3)},
            },
            "logits_dense": {"kernel": (8, 20)},
        },
        {"layers/*/kernel": "hidden ibo", "logits_dense/kernel": "head io"},
    ),
    "experts": (
        {"moe": {"wi": (4, 8, 12), "wo": (4, 12, 8), "wo_bias": (4, 1, 8)}, "norm": (8,)},
        {"moe/w?": "hidden bio"},
    ),
    "scanned experts": (
        {"body": {"norm": {"scale": (3, 8)}, "experts": {"up": {"kernel": (3, 4, 8, 12)}}}},
        {"*/kernel": "hidden bbio"},
    ),
}


@pytest.mark.parametrize("name", DICTS)
def test_plain_dicts(name):
    tree, expected = DICTS[name]
    assert_routed(shapes(tree), expected)


@pytest.mark.parametrize(
    ("tree", "axes"),
    [
        ({"mix": {"kernel": (4, 8, 12)}}, "kio"),
        ({"mix": {"first": {"kernel": (3, 4, 8)}, "second": {"kernel": (3, 8, 16)}}}, "kio"),
        ({"mix": {"up": (4, 8, 12), "down": (4, 12, 8)}}, "bio"),
        ({"mix": {"kernel": (8, 8, 12), "bias": (8, 12)}}, "bio"),
    ],
)
def test_a_guess_warns_once_and_layouts_settle_it(tree, axes):
    with pytest.warns(UserWarning, match=f"can only guess.*as '{axes}'") as caught:
        routing(shapes(tree))
    assert len(caught) == 1
    routing(shapes(tree), layouts={"*[lpn]": axes})
    tw.jax.explain(tw.AdamW(), shapes(tree))


# Equinox


class Mixer(eqx.Module):
    weight: jax.Array
    bias: jax.Array
    kernel: jax.Array
    norm: eqx.nn.LayerNorm
    attn: eqx.nn.MultiheadAttention

    def __init__(self, key):
        self.weight, self.bias, self.kernel = jnp.ones((6, 8)), jnp.ones(6), jnp.ones((6, 8))
        self.norm, self.attn = eqx.nn.LayerNorm((4, 8)), eqx.nn.MultiheadAttention(2, 8, key=key)


class Zoo(eqx.Module):
    """Its fields are not in the order of the alphabet, and its head is the most deeply nested."""

    tok: eqx.nn.Embedding
    up: eqx.nn.ConvTranspose2d
    down: eqx.nn.Conv1d
    gru: eqx.nn.GRUCell
    lstm: eqx.nn.LSTMCell
    one: Mixer
    many: Mixer
    convs: eqx.nn.Conv2d
    end: eqx.nn.MLP

    def __init__(self):
        keys = jax.random.split(KEY, 3)
        self.tok = eqx.nn.Embedding(20, 8, key=KEY)
        self.up, self.down = (
            eqx.nn.ConvTranspose2d(8, 4, 3, key=KEY),
            eqx.nn.Conv1d(4, 8, 3, key=KEY),
        )
        self.gru, self.lstm = eqx.nn.GRUCell(8, 4, key=KEY), eqx.nn.LSTMCell(4, 8, key=KEY)
        self.one, self.many = Mixer(KEY), eqx.filter_vmap(Mixer)(keys)
        self.convs = eqx.filter_vmap(lambda key: eqx.nn.Conv2d(4, 4, 3, key=key))(keys)
        self.end = eqx.nn.MLP(8, 5, 8, 2, key=KEY)


def abstract(make):
    return jax.eval_shape(lambda: eqx.filter(make(), eqx.is_inexact_array))


def test_equinox():
    expected = {
        "tok/weight": "embedding oi",
        "up/weight": "hidden oikk",
        "down/weight": "hidden oik",
        "convs/weight": "hidden boikk",
        "*/norm/*": "vector",
        "one/kernel": "hidden io",
        "many/kernel": "hidden bio",
        "many/*weight": "hidden boi",
        "end/layers/2/weight": "head oi",
        "*weight*": "hidden oi",
    }
    assert_routed(abstract(Zoo), expected)


@pytest.mark.parametrize("absent", [None, optax.MaskedNode()])
def test_the_layer_before_a_head_that_is_left_out_stays_hidden(absent):
    params = abstract(lambda: eqx.nn.MLP(8, 5, 6, 2, use_bias=False, use_final_bias=False, key=KEY))
    params = eqx.tree_at(lambda x: x.layers[2].weight, params, absent)
    assert set(routing(params).values()) == {"hidden oi"}
    assert routing(params, roles={"layers/0/*": "head"})["layers/0/weight"] == "head oi"


def test_layer_decay_follows_the_fields_of_an_equinox_model_without_params():
    class Model(eqx.Module):
        z: eqx.nn.Linear
        m: eqx.nn.Linear
        a: eqx.nn.Linear

    grads = jax.tree.map(jnp.ones_like, Model(*[eqx.nn.Linear(2, 2, key=KEY)] * 3))
    optimizer = tw.jax.optimizer(tw.Recipe(tw.SGD(lr=1.0), layer_decay=0.5))
    updates, _ = optimizer.update(grads, optimizer.init(grads))
    assert [-float(x.weight[0, 0]) for x in (updates.z, updates.m, updates.a)] == [0.25, 0.5, 1]


def test_an_equinox_model_steps_as_its_transpose_in_a_dict_does():
    model = eqx.filter(eqx.nn.MLP(4, 3, 6, 2, key=KEY), eqx.is_array)

    def as_flax(x):
        return {
            f"Dense_{i}": {"kernel": y.weight.T, "bias": y.bias} for i, y in enumerate(x.layers)
        }

    def step(params):
        labels = lambda tree: jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "rest", tree)  # noqa: E731
        parts = {"matrix": tw.jax.optimizer(tw.Muon(weight_decay=0)), "rest": optax.sgd(0.1)}
        optimizer = optax.multi_transform(parts, labels)
        return optimizer.update(params, optimizer.init(params))[0]

    # optax would call a tree of labels that is a module, so the module goes in a list.
    assert_close(as_flax(step([model])[0]), step(as_flax(model)), 1e-5)


# Training


@pytest.mark.parametrize(
    "rule",
    [
        tw.Muon(lr=0.02),
        tw.SOAP(lr=0.01, refresh_every=2),
        tw.Shampoo(lr=0.01, refresh_every=2),
    ],
    ids=lambda rule: rule.name,
)
def test_a_model_trains_to_the_same_weights_scanned_or_unrolled(rule):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            y = nn.DenseGeneral((2, 3), name="value")(nn.LayerNorm()(x))
            return x + nn.DenseGeneral(6, axis=(-2, -1), name="out")(jnp.tanh(y)), None

    class Model(nn.Module):
        scanned: bool

        @nn.compact
        def __call__(self, x):
            if self.scanned:
                x, _ = scan(Layer, 2)(name="body")(x, None)
            else:
                x, _ = Layer(name="body_1")(Layer(name="body_0")(x)[0])
            return nn.Dense(3)(x)

    def unrolled(params):
        layers = {f"body_{i}": jax.tree.map(lambda x, i=i: x[i], params["body"]) for i in (0, 1)}
        return layers | {"Dense_0": params["Dense_0"]}

    def trained(model, params):
        optimizer = tw.jax.optimizer(rule)

        @quick_jit
        def step(params, state):
            grads = jax.grad(lambda p: jnp.mean((model.apply({"params": p}, x) - y) ** 2))(params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        state = optimizer.init(params)
        for _ in range(5):
            params, state = step(params, state)
        return params

    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((32, 6)), rng.standard_normal((32, 3))
    with jax.enable_x64():
        like = jax.eval_shape(Model(True).init, KEY, x)["params"]
        start = jax.tree.map(lambda x: rng.standard_normal(x.shape) / 2, like)
        scanned, twin = trained(Model(True), start), trained(Model(False), unrolled(start))
        assert_close(unrolled(jax.device_get(scanned)), twin, 1e-7)
        assert (
            np.abs(scanned["body"]["out"]["kernel"] - start["body"]["out"]["kernel"]).max() > 1e-3
        )
