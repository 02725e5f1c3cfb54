"""Roles and layouts of torch models that are written by hand, and the hints that correct them."""

import json
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import talweg as tw
from talweg.engine.depth import depths
from talweg.engine.parameters import Hints, complete, describe
from talweg.torch._parameters import survey

with_and_without_types = pytest.mark.parametrize("typed", [True, False], ids=["model", "names"])


class Net(nn.Module):
    """Takes modules, and the shapes of bare parameters."""

    def __init__(self, **members):
        super().__init__()
        for name, x in members.items():
            setattr(self, name, x if isinstance(x, nn.Module) else nn.Parameter(torch.randn(x)))


def dense(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def found(model, typed=True, **hints):
    """The role of each matrix, with its axes if it is hidden and a "?" if they are a guess."""
    source = model if typed else model.named_parameters()
    _, parameters = survey(source, Hints.of(hints.get("layouts"), hints.get("roles")))
    assert all(x.reason for x in parameters)
    return {
        x.name.removesuffix(".weight"): (
            x.layout.axes + "?" * (x.doubt == "layout") if x.role == "hidden" else x.role
        )
        for x in parameters
        if len(x.shape) > 1
    }


def warnings_of(model, recipe, **hints):
    with warnings.catch_warnings(record=True, action="always") as caught:
        tw.torch.Optimizer(model, recipe, **hints)
    return [str(x.message) for x in caught]


# Layers


def test_the_type_comes_before_the_name():
    model = Net(
        head=nn.Embedding(50, 8),
        embed_proj=dense(8, 8),
        codebook=dense(8, 8),
        mix=nn.LayerNorm((8, 8), bias=False),
        attend=nn.MultiheadAttention(8, 2, add_bias_kv=True),
        recur=nn.GRU(8, 8),
        pair=nn.Bilinear(8, 6, 4),
        a=nn.Conv1d(8, 8, 3, groups=2),
        b=nn.ConvTranspose2d(8, 4, 2),
        c=nn.ConvTranspose1d(8, 8, 3, groups=8),
    )
    assert found(model) == {
        **{"head": "embedding", "embed_proj": "oi", "codebook": "oi", "mix": "vector"},
        **{"attend.in_proj_weight": "oi", "attend.out_proj": "oi"},
        **{"attend.bias_k": "vector", "attend.bias_v": "vector"},
        **{"recur.weight_ih_l0": "oi", "recur.weight_hh_l0": "oi"},
        **{"pair": "oii", "a": "oik", "b": "iokk", "c": "ook"},
    }


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_a_parametrised_weight_is_still_its_layers(wrap):
    layers = {"t": nn.Embedding(9, 4), "u": nn.ConvTranspose1d(4, 6, 3), "v": dense(6, 6)}
    model = Net(**{name: wrap(x) for name, x in (layers | {"w": dense(6, 2)}).items()})
    before = {name: x.clone() for name, x in model.state_dict().items()}
    roles = found(model)
    gains = [roles.pop(name) for name in list(roles) if name.endswith(("_g", "original0"))]
    assert list(roles.values()) == ["embedding", "iok", "oi", "head"]
    assert set(gains) <= {"vector"}
    torch.testing.assert_close(model.state_dict(), before)


@with_and_without_types
def test_tables_biases_and_state_spaces_are_not_hidden(typed):
    tables = {"pos_embed": (1, 9, 8), "reg_token": (1, 4, 8), "rel_pos_h": (7, 4), "query": (5, 8)}
    tables |= {"relative_position_bias_table": (9, 2), "codebook": (20, 8), "extra": (1, 5, 8)}
    vectors = {"attention_biases": (2, 9), "pos_bias_u": (2, 4), "time_faaaa": (2, 4)}
    vectors |= {"A_log": (8, 4), "D": (2, 4), "dt_bias": (2, 4), "gamma": (2, 8)}
    matrices = {"token_mixer": (9, 9), "time_mix_w1": (8, 4), "embed_proj": (8, 8)}
    model = Net(**tables, **vectors, **matrices, raw=Net(query=(8, 8), key=(8, 8), D=(8, 8)))
    assert found(model, typed) == (
        dict.fromkeys(tables, "embedding")
        | dict.fromkeys(vectors, "vector")
        | dict.fromkeys([*matrices, "raw.query", "raw.key", "raw.D"], "oi")
    )


# Heads


def perceptron(*sizes):
    return nn.Sequential(*map(dense, sizes, sizes[1:]))


HEADS = {
    "a perceptron as a head": (lambda: Net(cls_head=perceptron(16, 32, 16, 3)), ["cls_head.2"]),
    "a list of heads": (
        lambda: Net(heads=nn.ModuleList([dense(16, 3), dense(16, 16), perceptron(16, 8, 2)])),
        ["heads.0", "heads.1", "heads.2.1"],
    ),
    "side by side": (lambda: Net(policy=dense(16, 4), value=dense(16, 1)), ["policy", "value"]),
    "two towers": (
        lambda: Net(actor=perceptron(16, 16, 4), critic=perceptron(16, 16, 1)),
        ["actor.1", "critic.1"],
    ),
    "beside a named head": (
        lambda: Net(output=dense(16, 50), value_head=perceptron(16, 16, 1), head2=dense(16, 5)),
        ["output", "value_head.1", "head2"],
    ),
    "what comes before one": (
        lambda: Net(conv_head=nn.Conv2d(16, 32, 1), pre_logits=dense(32, 32), fc=dense(32, 3)),
        ["fc"],
    ),
    "the heads of attention": (
        lambda: Net(
            heads=nn.ModuleList(Net(key=dense(16, 4), value=dense(16, 4)) for _ in range(4)),
            qkv=dense(16, 48),
            out=dense(16, 16),
            last=dense(16, 3),
        ),
        ["last"],
    ),
    "a gated unit": (
        lambda: Net(gate=dense(16, 32), up=dense(16, 32), down=dense(32, 16), last=dense(16, 3)),
        ["last"],
    ),
}


@with_and_without_types
@pytest.mark.parametrize("case", HEADS)
def test_every_output_is_a_head_and_nothing_before_it(case, typed):
    make, heads = HEADS[case]
    model = Net(trunk=dense(8, 16), **dict(make().named_children()))
    assert [name for name, role in found(model, typed).items() if role == "head"] == heads


# Experts

EXPERTS = {
    "outputs first": (
        lambda: Net(router=dense(8, 4), experts=Net(up=(4, 16, 8), down=(4, 8, 16))),
        {"router": "head", "experts.up": "boi", "experts.down": "boi"},
    ),
    "inputs first, with biases": (
        lambda: Net(w1=(4, 8, 16), b1=(4, 16), w2=(4, 16, 8), b2=(4, 1, 8), gate=dense(8, 4)),
        {"w1": "bio", "b1": "vector", "w2": "bio", "b2": "vector", "gate": "head"},
    ),
    "a bare router": (
        lambda: Net(w_gate=(8, 4), w_in=(4, 8, 8), w_out=(4, 8, 8)),
        {"w_gate": "head", "w_in": "boi", "w_out": "boi"},
    ),
    "layers of experts": (
        lambda: Net(gate=dense(8, 4), fc1=Net(weight=(4, 8, 12)), fc2=Net(weight=(4, 12, 8))),
        {"gate": "head", "fc1": "bio", "fc2": "bio"},
    ),
    "as many experts as inputs": (
        lambda: Net(gate=dense(8, 8), experts=Net(w1=(8, 8, 12), w2=(8, 12, 8))),
        {"gate": "head", "experts.w1": "bio", "experts.w2": "bio"},
    ),
    "a list of gated experts": (
        lambda: Net(
            choose=dense(8, 2),
            experts=nn.ModuleList(Net(gate=dense(8, 2), down=dense(2, 8)) for _ in range(2)),
        ),
        {"choose": "head"} | {f"experts.{i}.{x}": "oi" for i in "01" for x in ("gate", "down")},
    ),
}


@with_and_without_types
@pytest.mark.parametrize("case", EXPERTS)
def test_experts_are_a_batch_of_matrices_and_their_router_a_head(case, typed):
    make, expected = EXPERTS[case]
    model = Net(first=dense(5, 8), ffn=make(), last=dense(8, 3))
    inside = {f"ffn.{name}": x for name, x in expected.items()}
    assert found(model, typed) == {"first": "oi", **inside, "last": "head"}
    assert not warnings_of(model, tw.Recipe(tw.Muon(), layer_decay=0.9))


def test_a_router_is_known_by_its_class():
    class Router(Net):
        pass

    model = Net(first=dense(5, 8), choose=Router(fc=dense(8, 3)), mix=dense(8, 8), last=dense(8, 3))
    assert found(model) == {"first": "oi", "choose.fc": "head", "mix": "oi", "last": "head"}


class Mixture(nn.Module):
    """The same function and first weights, with its experts stored in one of four ways."""

    def __init__(self, storage):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.router = dense(5, 6), dense(6, 3)
        up, down = torch.randn(3, 10, 6) / 3, torch.randn(3, 6, 10) / 3
        self.storage, self.experts = storage, nn.Module()
        if storage == "separate":
            self.experts = nn.ModuleList(Net(up=dense(6, 10), down=dense(10, 6)) for _ in up)
            for expert, a, b in zip(self.experts, up, down, strict=True):
                expert.up.weight.data, expert.down.weight.data = a.clone(), b.clone()
        else:
            flat = up.flatten(0, 1), down.mT.flatten(0, 1)
            stored = {"boi": (up, down), "bio": (up.mT, down.mT), "flattened": flat}[storage]
            self.experts.up, self.experts.down = (nn.Parameter(x.contiguous()) for x in stored)
        torch.manual_seed(1)
        self.last = dense(6, 2)

    def matrices(self):
        if self.storage == "separate":
            pairs = [(x.up.weight, x.down.weight) for x in self.experts]
            return tuple(map(torch.stack, zip(*pairs, strict=True)))
        up, down = self.experts.up, self.experts.down
        if self.storage == "flattened":
            return up.view(3, 10, 6), down.view(3, 10, 6).mT
        return (up.mT, down.mT) if self.storage == "bio" else (up, down)

    def forward(self, x):
        x, (up, down) = self.first(x), self.matrices()
        inner = torch.einsum("ehd,nd->neh", up, x).tanh()
        return self.last(torch.einsum("ne,edh,neh->nd", self.router(x).softmax(1), down, inner))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rule", [tw.Muon(0.02), tw.SOAP(0.02), tw.Shampoo(0.02)], ids=lambda x: x.name
)
def test_fused_experts_train_like_separate_ones(rule):
    def trained(storage):
        model = Mixture(storage).double()
        optimizer = tw.torch.Optimizer(model, rule, fused=False)
        for x in torch.randn(12, 32, 5, dtype=torch.float64):
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().mean().backward()
            optimizer.step()
        return [*model.matrices(), model.router.weight, model.first.weight, model.last.weight]

    separate = trained("separate")
    assert (separate[0] - Mixture("boi").experts.up).abs().max() > 0.01
    for storage in ("boi", "bio", "flattened"):
        torch.testing.assert_close(trained(storage), separate, rtol=0, atol=1e-6)


def test_flattened_experts_need_no_split_of_a_rule_that_has_none():
    assert not warnings_of(Mixture("flattened"), tw.Adafactor())


# Guesses and hints


def mysteries():
    blocks = [Net(a=(2, 3, 4), b=(2, 3, 4, 5), c=(3, 4) if i else (2, 3, 4)) for i in range(2)]
    return Net(blocks=nn.ModuleList(blocks), conv=nn.Conv1d(4, 4, 3), d=(2, 3, 4))


def test_guessed_axes_warn_once_with_a_line_that_settles_them_all():
    (message,) = warnings_of(mysteries(), tw.Muon())
    layouts = json.loads(re.search(r"layouts=(\{.*?\})", message)[1])
    assert list(layouts) == ["d", "blocks.*.a", "blocks.*.b", "blocks.0.c"]
    assert not warnings_of(mysteries(), tw.Muon(), layouts=layouts)
    assert not warnings_of(mysteries(), tw.AdamW())


def test_convolutions_without_their_types_do_not_warn():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.Conv1d(8, 8, 5), nn.Conv3d(8, 8, 1)
    model = Net(features=nn.Sequential(*layers), conv1=nn.Conv1d(8, 8, 3, bias=False))
    assert not warnings_of(model.named_parameters(), tw.Muon())


def test_square_experts_warn_only_where_their_orientation_matters():
    model = EXPERTS["a bare router"][0]()
    assert not warnings_of(model, tw.SOAP())
    (message,) = warnings_of(model, tw.Recipe(tw.SGD(), prune=tw.Prune(pattern=(2, 4))))
    assert 'layouts={"w_in": "boi", "w_out": "boi"}' in message


def test_bare_tensors_are_known_to_have_no_names():
    _, parameters = survey(nn.Linear(4, 4).parameters())
    assert [x.doubt for x in parameters] == ["role", None]


def test_a_hint_passes_over_biases_unless_it_names_only_them():
    model = Net(stack=Net(up=(4, 8, 6), up_bias=(4, 6)), pos=(5, 8), mix=(8, 8))
    hints = {"layouts": {"stack.*": "bio"}, "roles": {"stack.*": "hidden", "pos": "hidden"}}
    assert list(found(model, **hints).values()) == ["oi", "oi", "bio", "vector"]
    roles = {"*bias": "hidden", "mix": "embedding"}
    assert list(found(model, roles=roles).values()) == ["embedding", "embedding", "bio", "oi"]


def test_a_table_that_is_made_hidden_has_guessed_axes():
    assert found(Net(pos=(2, 5, 8)), roles={"pos": "hidden"}) == {"pos": "ooi?"}


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ({"bias": "hidden"}, ["roles: 'bias' has no effect: one axis is too few for it in bias"]),
        ({"bias": "vector"}, []),
        (
            {"*": "hidden", "weight": "head"},
            ["roles: 'weight' has no effect: an earlier pattern has taken weight"],
        ),
    ],
)
def test_a_role_that_has_no_effect_warns(roles, expected):
    assert warnings_of(nn.Linear(4, 4), tw.AdamW(), roles=roles) == expected


def test_names_mean_the_same_with_the_channels_last():
    shapes = {
        "Embed_0/embedding": ((50, 8), "embedding", "oi"),
        "block/Conv_0/kernel": ((3, 8, 8), "hidden", "kio"),
        "block/embed_proj/kernel": ((8, 8), "hidden", "io"),
        "block/experts/kernel": ((4, 8, 16), "hidden", "bio"),
        "block/experts/bias": ((4, 16), "vector", "io"),
        "block/gate/kernel": ((8, 4), "head", "io"),
        "block/mystery": ((2, 3, 5), "hidden", "kio"),
        "LMHead_0/kernel": ((8, 50), "head", "io"),
    }
    described = [describe([k], x[0], "float32", channels_last=True) for k, x in shapes.items()]
    parameters = complete(described, None)
    assert {x.name: (x.shape, x.role, x.layout.axes) for x in parameters} == shapes
    assert [x.name for x in parameters if x.doubt] == ["block/mystery"]


def test_a_parametrised_layer_is_one_layer_deep():
    model = Net(a=parametrizations.weight_norm(nn.Linear(4, 4)), b=nn.Linear(4, 4))
    assert depths(survey(model)[1]) == [1, 1, 1, 0, 0]
