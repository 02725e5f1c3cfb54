"""Overrides by role, tables of settings, layer-wise decay and split matrices, in each framework."""

import warnings

import numpy as np
import pytest
import torch
from harness import COMPILED, PATHS, RULES, error, problem, run
from torch import nn

import talweg as tw

SHAPES = {"embed.table": (9, 4), "layers.0.w": (4, 4), "layers.0.bias": (4,)}
SHAPES |= {"layers.1.w": (4, 4), "layers.1.bias": (4,), "head.w": (3, 4)}
PARAMS, GRADS = problem(SHAPES, steps=5)
MATRIX_RULES = ["muon", "shampoo", "soap"]


def each_alone(rules, params=PARAMS, grads=GRADS):
    """NumPy's result when each parameter has a run of its own, under a bare rule."""
    result = {}
    for name, rule in rules.items():
        own = [{"w": grad[name]} for grad in grads]
        result[name] = run("numpy", rule, {"w": params[name]}, own, "float64")["w"]
    return result


def rates(recipe, names):
    params = [(name, torch.zeros(4, 4) if "norm" not in name else torch.zeros(4)) for name in names]
    params = [(name, x.requires_grad_()) for name, x in params]
    return [round(row.lr, 9) for row in tw.torch.Optimizer(params, recipe).explain()]


@pytest.mark.parametrize("path", ["numpy", *PATHS])
def test_the_first_rule_wins_and_then_every_table_applies(path):
    overrides = {
        "role:vector": {"weight_decay": 0, "lr_scale": 2},
        "role:embedding": tw.AdamW(0.003, weight_decay=0.5),
        "embed*": tw.SGD(),
        "*layers.0.*": {"lr_scale": 0.1, "momentum": 0.5},
        "role:head": {"lr": 0.007, "betas": (0.7, 0.8)},
        "*table": {"weight_decay": 0.25},
    }
    recipe = tw.Recipe(tw.Muon(0.02, 0.9, weight_decay=0.1), overrides=overrides)
    expected = each_alone(
        {
            "embed.table": tw.AdamW(0.003, weight_decay=0.25),
            "layers.0.w": tw.Muon(0.002, 0.5, weight_decay=0.1),
            "layers.0.bias": tw.AdamW(0.004, (0.5, 0.99), weight_decay=0),
            "layers.1.w": tw.Muon(0.02, 0.9, weight_decay=0.1),
            "layers.1.bias": tw.AdamW(0.04, (0.9, 0.99), weight_decay=0),
            "head.w": tw.AdamW(0.007, (0.7, 0.8), weight_decay=0.1),
        }
    )
    assert error(run(path, recipe, PARAMS, GRADS, "float64"), expected, PARAMS) < 1e-9


@pytest.mark.parametrize("name", ["adamw", "adafactor", *MATRIX_RULES])
@pytest.mark.parametrize("path", [*COMPILED, "torch-eager"])
@pytest.mark.sampled
def test_layer_decay_scales_the_rate_of_each_layer(name, path):
    rule, depths = RULES[name], dict(zip(SHAPES, (3, 2, 2, 1, 1, 0), strict=True))
    scaled = {key: rule.with_settings(lr=rule.lr * 0.5**depth) for key, depth in depths.items()}
    for key in ("embed.table", "layers.0.bias", "layers.1.bias", "head.w"):
        scaled[key] = scaled[key].companion() if name in MATRIX_RULES else scaled[key]
    result = run(path, tw.Recipe(rule, layer_decay=0.5), PARAMS, GRADS, "float64")
    assert error(result, each_alone(scaled), PARAMS) < 1e-8


LAYERED = {
    "a perceptron": {"0.weight": 2, "2.weight": 1, "4.weight": 0},
    "no numbers": {"embed.weight": 2, "mix.weight": 1, "out.weight": 0},
    "BERT": {
        "bert.embeddings.word_embeddings.weight": 3,
        "bert.embeddings.norm.weight": 3,
        "bert.encoder.layer.0.attention.query.weight": 2,
        "bert.encoder.layer.0.output.norm.weight": 2,
        "bert.encoder.layer.1.attention.query.weight": 1,
        "bert.pooler.dense.weight": 0,
        "classifier.weight": 0,
    },
    "a number in the model's name, and experts": {
        "gpt2.wte.weight": 3,
        "gpt2.h.0.experts.0.weight": 2,
        "gpt2.h.0.experts.1.weight": 2,
        "gpt2.h.1.experts.0.weight": 1,
        "gpt2.norm.weight": 0,
        "lm_head.weight": 0,
    },
    "stages of blocks": {
        "conv1.weight": 4,
        "layer1.0.conv1.weight": 3,
        "layer1.0.conv2.weight": 3,
        "layer1.1.conv1.weight": 2,
        "layer2.0.conv1.weight": 1,
        "fc.weight": 0,
    },
    "an encoder in a Sequential": {
        "0.embedding.weight": 3,
        "1.layers.0.linear1.weight": 2,
        "1.layers.1.linear1.weight": 1,
        "2.weight": 0,
    },
    "Keras' numbers": {
        "dense/kernel": 2,
        "norm/gamma": 2,
        "dense_1/kernel": 1,
        "dense_2/kernel": 0,
    },
    "a chain, numbered in part": {"a/w": 3, "b/w": 2, "dense_8/w": 1, "dense_9/w": 0},
    "thawed from the top": {"head.weight": 0, "h.10.a.w": 1, "h.9.a.w": 2, "h.2.a.w": 3},
    "vectors first": {"norm.weight": 0, "h.0.norm.weight": 2, "h.0.a.w": 2, "h.1.a.w": 1},
    "blocks alone": {"layers.0.mix.weight": 1, "layers.1.mix.weight": 0},
}


@pytest.mark.parametrize("model", LAYERED)
def test_the_layers_are_found_from_the_names(model):
    depths = LAYERED[model]
    assert rates(tw.Recipe(tw.SGD(1), layer_decay=0.5), depths) == [0.5**x for x in depths.values()]


@pytest.mark.parametrize("name", MATRIX_RULES)
@pytest.mark.parametrize("path", ["numpy", *COMPILED, "torch-eager"])
@pytest.mark.parametrize("split", [3, (8, 5, 8)], ids=str)
@pytest.mark.sampled
def test_a_split_matrix_moves_as_its_parts_would(name, path, split):
    """With blocks of 6, the second split has stacks of one shape twice."""
    params, grads = problem({"qkv": (21, 7), "qkv_bias": (21,)}, steps=5)
    ends = split if split == 3 else np.cumsum(split)[:-1]

    def parts(table):
        return dict(zip("qkv", np.split(table["qkv"], ends), strict=True))

    apart = each_alone(dict.fromkeys("qkv", RULES[name]), parts(params), list(map(parts, grads)))
    recipe = tw.Recipe(RULES[name], overrides={"qkv*": {"split": split}})
    assert error(parts(run(path, recipe, params, grads, "float64")), apart, parts(params)) < 1e-8


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_tables_go_through_files(suffix, tmp_path):
    overrides = {
        "role:vector": {"weight_decay": 0, "betas": (0.8, 0.9)},
        "role:embedding": tw.AdamW(),
        "*qkv*": {"split": [8, 2, 2], "lr": tw.schedules.Cosine(10) * 0.1, "rounds": None},
        "*up*": {"split": 2, "lr_scale": 0.5},
    }
    recipe = tw.Recipe(tw.Muon(), overrides=overrides, layer_decay=0.9)
    recipe.save(path := tmp_path / f"recipe.{suffix}")
    assert tw.load(path) == recipe and hash(tw.load(path)) == hash(recipe)
    assert tw.load(path) != tw.Recipe(tw.Muon(), overrides=dict(reversed(overrides.items())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"role:embeding": tw.SGD()}}, "did you mean 'role:embedding'"),
        ({"overrides": {"*": {"weight_decy": 0}}}, "did you mean 'weight_decay'"),
        ({"overrides": {"*": {"nmae": "sgd"}}}, "did you mean 'name'"),
        ({"overrides": {"*": {"weight_decay": -1}}}, r"overrides\['\*'\]: weight_decay must be"),
        ({"overrides": {"*": {"precision": "haf"}}}, "did you mean 'half'"),
        ({"overrides": {"*": {"lr_scale": -1}}}, "lr_scale must be finite and at least 0"),
        ({"overrides": {"*": {"split": 0}}}, "split must be finite and at least 1"),
        ({"overrides": {"*": {"split": [2, 0]}}}, r"split\[1\] must be"),
        ({"overrides": {"*": {}}}, "is empty"),
        ({"layer_decay": 0}, r"layer_decay must be in \(0, 1\]"),
    ],
)
def test_a_wrong_value_fails_when_the_recipe_is_built(arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.Recipe(tw.Muon(), **arguments)


def model():
    layers = {"wte": nn.Embedding(9, 4), "mix": nn.Linear(4, 6), "head": nn.Linear(6, 9)}
    return nn.ModuleDict(layers)


@pytest.mark.parametrize(
    ("rule", "overrides", "message"),
    [
        (tw.Muon(), {"mix*": {"split": 4}}, "6 outputs, which split=4 does not divide"),
        (tw.Muon(), {"mix*": {"split": [4, 4]}}, "does not add up to"),
        (tw.Muon(), {"*bias": {"split": 2}}, "matches only vectors"),
        (tw.Adafactor(), {"mix*": {"split": 2}}, "Adafactor cannot split mix.weight"),
        (tw.Muon(), {"role:hidden": {"eps": 1e-9}}, "Muon has no argument 'eps'"),
        (tw.Shampoo(), {"*": {"betas": (0.9, 1)}}, r"for wte.weight: AdamW: betas\[1\] must be"),
    ],
)
def test_a_table_that_cannot_be_applied_fails_when_the_optimiser_is_built(rule, overrides, message):
    with pytest.raises(ValueError, match=message):
        tw.torch.Optimizer(model(), tw.Recipe(rule, overrides=overrides))


def test_wrong_roles_and_nameless_layers_are_refused():
    with pytest.raises(ValueError, match="did you mean 'embedding'"):
        tw.torch.Optimizer(model(), tw.Muon(), roles={"mix*": "embeding"})
    with pytest.raises(ValueError, match="did you mean 'embedding'"):
        tw.jax.optimizer(tw.Muon(), roles={"mix*": "embeding"})
    with pytest.raises(ValueError, match="did you mean 'embedding'"):
        tw.keras.Optimizer(tw.Muon(), roles={"mix*": "embeding"})
    with pytest.raises(ValueError, match="finds the layers by their names"):
        tw.torch.Optimizer(model().parameters(), tw.Recipe(tw.SGD(), layer_decay=0.9))
    with pytest.raises(TypeError, match="groups= goes with a model"):
        tw.torch.Optimizer(model().parameters(), tw.SGD(), groups=[])


def said(build):
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer = build()
        for param in (x for group in optimizer.param_groups for x in group["params"]):
            param.grad = torch.ones_like(param)
        optimizer.step(), optimizer.load_state_dict(optimizer.state_dict()), optimizer.step()
    assert {x.filename for x in caught} <= {__file__}
    return optimizer, [str(x.message) for x in caught]


def decay_groups(net, **settings):
    return [
        {"params": [x for x in net.parameters() if x.ndim > 1], "weight_decay": 0.1, **settings},
        {"params": [x for x in net.parameters() if x.ndim < 2], "weight_decay": 0.0},
    ]


def test_a_model_with_its_groups_keeps_its_layers_and_their_settings():
    net = model()
    optimizer, messages = said(lambda: tw.torch.Optimizer(net, tw.Muon(), groups=decay_groups(net)))
    assert {row.name: (row.rule, row.weight_decay) for row in optimizer.explain()} == {
        "wte.weight": ("AdamW", 0.1),
        "mix.weight": ("Muon", 0.1),
        "head.weight": ("AdamW", 0.1),
        "mix.bias": ("AdamW", 0),
        "head.bias": ("AdamW", 0),
    }
    assert not messages


def test_a_parameter_that_is_in_no_group_is_named():
    net = model()
    _, messages = said(lambda: tw.torch.Optimizer(net, tw.Muon(), groups=decay_groups(net)[:1]))
    assert messages == ["no group has mix.bias, head.bias, which will not be trained"]


@pytest.mark.parametrize(
    ("rule", "roles", "warns"),
    [(tw.Muon(), None, True), (tw.Muon(), {"param*": "hidden"}, False), (tw.AdamW(), None, False)],
)
def test_unnamed_matrices_warn_once_under_a_matrix_rule(rule, roles, warns):
    _, messages = said(lambda: tw.torch.Optimizer(decay_groups(model()), rule, roles=roles))
    assert ["groups=groups" in message for message in messages] == [True] * warns


@pytest.mark.parametrize(
    ("settings", "overrides", "expected"),
    [
        ({"betas": (0.9, 0.95), "eps": 1e-9}, {}, ["'betas' in a group", "'eps' in a group"]),
        ({"lr_scale": 0.1}, {}, ["does not read 'lr_scale' in a group"]),
        ({}, {"wte*": tw.AdamW()}, ["weight_decay=0.1 does not reach wte.weight"]),
        ({}, {"*bias": tw.AdamW()}, ["weight_decay=0.0 does not reach mix.bias, head.bias"]),
        ({}, {"wte*": tw.AdamW(weight_decay=0.1)}, []),
        ({}, {"wte*": {"weight_decay": 0}}, []),
        ({}, {"*weight": {"weight_decay": 0}}, ["weight_decay=0.1 does not reach"]),
        ({}, {"mix*": {"eps": 1e-9}}, ["Muon has no argument 'eps', so that does not reach mix.w"]),
    ],
)
def test_a_setting_that_has_no_effect_warns_once(settings, overrides, expected):
    net, recipe = model(), tw.Recipe(tw.Muon(), overrides=overrides)
    groups = decay_groups(net, **settings)
    _, messages = said(lambda: tw.torch.Optimizer(net, recipe, groups=groups))
    assert len(messages) == len(expected)
    assert all(part in message for part, message in zip(expected, messages, strict=True))


def test_a_setting_that_is_written_later_warns_too():
    optimizer = tw.torch.Optimizer(model(), tw.Recipe(tw.Muon(), overrides={"wte*": tw.AdamW()}))
    optimizer.param_groups[0]["weight_decay"] = 0.3
    with pytest.warns(UserWarning, match="weight_decay=0.3 does not reach wte.weight"):
        optimizer.step()


def test_scaled_and_own_rates_follow_a_scheduler():
    overrides = {"wte*": {"lr": 0.5}, "mix*": {"lr_scale": 3}}
    optimizer = tw.torch.Optimizer(model(), tw.Recipe(tw.SGD(0.1), overrides=overrides))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    assert [row.lr for row in optimizer.explain()] == pytest.approx([0.25, 0.15, 0.15, 0.05, 0.05])


@pytest.mark.parametrize("names", [("Dense_0", "Dense_1"), ("up", "down")])
def test_layer_decay_refuses_layers_that_are_stacked_in_one_tensor(names):
    layer = {"kernel": np.ones((3, 4, 4), "float32"), "bias": np.ones((3, 4), "float32")}
    stack, recipe = dict.fromkeys(names, layer), tw.Recipe(tw.SGD(1), layer_decay=0.5)
    with pytest.raises(ValueError, match="stacks several"):
        tw.jax.optimizer(recipe).init({"layers": stack})
    experts = {f"layers_{i}": {"experts": stack} for i in range(2)}
    assert [row.lr for row in tw.jax.explain(recipe, experts)] == [0.5] * 4 + [1] * 4


def jax_rates(shapes):
    params = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    rows = tw.jax.explain(tw.Recipe(tw.SGD(1), layer_decay=0.5), params)
    return [{row.name: row.lr for row in rows}[name] for name in shapes]


@pytest.mark.filterwarnings("error")
def test_a_dict_has_its_vectors_beside_their_layers_and_its_decoder_last():
    chain = {"w1": (4, 4), "b1": (4,), "w2": (4, 4), "b2": (4,), "w3": (4, 2), "b3": (2,)}
    assert jax_rates(chain) == [0.25, 0.25, 0.5, 0.5, 1, 1]
    halves = {f"{x}/Dense_{i}/kernel": (4, 4) for x in ("encoder", "decoder") for i in range(2)}
    assert jax_rates(halves) == [0.125, 0.25, 0.5, 1]


def test_layers_that_flax_numbers_by_class_warn():
    names = [f"{kind}_{i}/kernel" for kind in ("Attention", "Dense") for i in range(3)]
    with pytest.warns(UserWarning, match="can only guess the order"):
        jax_rates(dict.fromkeys(names, (4, 4)))


@pytest.mark.parametrize(
    ("shapes", "heads"),
    [
        ({"conv_in": (8, 3, 3, 3), "conv_out": (3, 8, 3, 3), "time_mlp.0": (8, 2)}, ["conv_out"]),
        ({"down.conv": (8, 3, 3, 3), "outc.conv": (2, 8, 1, 1)}, ["outc.conv"]),
        ({"value.0": (8, 4), "value.2": (1, 8), "a.0": (8, 4), "a.2": (3, 8)}, ["value.2", "a.2"]),
        ({"Dense_0": (10, 16), "Dense_1": (16, 128)}, ["Dense_0"]),
    ],
)
def test_role_head_reaches_the_outputs_wherever_they_are_listed(shapes, heads):
    params = [(f"{name}.weight", torch.ones(x, requires_grad=True)) for name, x in shapes.items()]
    recipe = tw.Recipe(tw.SGD(1), overrides={"role:head": {"lr": 0.5}})
    rows = tw.torch.Optimizer(params, recipe).explain()
    assert [row.name.removesuffix(".weight") for row in rows if row.lr == 0.5] == heads
