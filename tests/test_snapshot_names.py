"""How a snapshot's parameters are found: by habits, by `names`, and in stacks and fusions."""

import re
from functools import partial

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from harness import ALL_RULES
from snapshot_helpers import assert_same_snapshot
from torch import nn
from torch_helpers import Tied

import talweg as tw
from talweg.snapshot.habits import key_of

pytestmark = pytest.mark.filterwarnings("error:import_state. (?!.*at a rate of)")


def stepped(model, recipe=ALL_RULES["adamw"], steps=1):
    optimizer, generator = tw.torch.Optimizer(model, recipe, fused=False), torch.Generator()
    for _ in range(steps):
        for x in model.parameters():
            x.grad = torch.randn(x.shape, generator=generator)
        optimizer.step()
    return optimizer


def named(*names, shape=(2, 2)):
    return [(name, torch.zeros(shape, requires_grad=True)) for name in names]


def numbered(*names):
    """A snapshot in which each parameter's momentum is its place among the names."""
    params = named(*names)
    optimizer = tw.torch.Optimizer(params, tw.SGD(momentum=0.9), fused=False)
    for place, (_, x) in enumerate(params):
        x.grad = torch.full_like(x, place)
    optimizer.step()
    return tw.torch.export_state(optimizer)


def places(snapshot, *names_of_target, **options):
    params = named(*names_of_target)
    optimizer = tw.torch.Optimizer(params, tw.SGD(momentum=0.9))
    tw.torch.import_state(optimizer, snapshot, **options)
    return [int(optimizer.state[x]["m"][0, 0]) for _, x in params]


@pytest.mark.parametrize(
    "names",
    [
        ("a.weight", "a/kernel", "a/w", "A/kernel", "a"),
        ("layers.0.fc.bias", "layers_0/fc/bias", "layers/0/fc/b"),
        ("ln.weight", "ln/scale", "ln/gamma"),
        ("ln.bias", "ln/beta"),
        ("wte.weight", "wte/embedding", "wte/embeddings"),
        ("attn.q_proj.weight", "attn/query/kernel", "attn/query_proj/weight"),
        ("attn.k_proj_weight", "attn/key/kernel"),
        ("attn.out_proj.bias", "attn/out/bias", "attn/attention_output/bias", "attn.o_proj.bias"),
    ],
)
def test_habits_make_no_difference(names):
    assert len(set(map(key_of, names))) == 1
    assert key_of(names[0]) != key_of("other." + names[0])


def test_a_common_root_is_passed_over_and_an_exact_name_comes_first():
    assert places(
        numbered("params/a/kernel", "params/b/kernel"), "net.b.weight", "net.a.weight"
    ) == [1, 0]
    with pytest.raises(ValueError, match="Only in the optimiser"):
        places(numbered("encoder.a", "encoder.b"), "decoder.a", "decoder.b")
    with pytest.raises(ValueError, match="Only in the optimiser"):
        places(numbered("fc", "norm"), "adapter.fc", strict=False)
    assert places(numbered("a.weight", "a.scale"), "a.scale", "a.weight") == [1, 0]


def test_names_takes_a_mapping_of_parameters_or_modules_or_a_function():
    snapshot = numbered("enc/a/kernel", "enc/b/kernel", "top/kernel")
    target = ("head.weight", "encoder.c.weight", "encoder.a.weight")
    table = {"enc": "encoder", "enc.b": "encoder.c", "top/kernel": "head.weight"}
    assert places(snapshot, *target, names=table) == [2, 1, 0]
    swap = {"enc/a/kernel": "enc/b/kernel", "enc/b/kernel": "enc/a/kernel"}
    assert places(snapshot, *snapshot.counts, names=swap.get) == [1, 0, 2]
    with pytest.raises(ValueError, match=r"the snapshot has no 'encoder'"):
        places(snapshot, *target, names={"encoder": "enc"})
    with pytest.raises(TypeError, match="a mapping or a function"):
        places(snapshot, *target, names=["enc"])


def test_unmatched_and_ambiguous_names_are_listed_and_nothing_changes():
    optimizer = stepped(nn.ParameterDict(dict(named("a", "b", "c"))), tw.SGD(momentum=0.9))
    before = tw.torch.export_state(optimizer)
    with pytest.raises(ValueError, match=r"optimiser:\n  b\n  c\nOnly in the snapshot:\n  d\n"):
        tw.torch.import_state(optimizer, numbered("a", "d"))
    for strict in (True, False):
        with pytest.raises(ValueError, match=r"snapshot's a.scale, a.weight could be .*'s a\n"):
            tw.torch.import_state(optimizer, numbered("a.weight", "a.scale", "b"), strict=strict)
        with pytest.raises(ValueError, match="Only in the snapshot"):
            tw.torch.import_state(optimizer, numbered("x", "y"), strict=strict)
    with pytest.raises(ValueError, match=r"snapshot's a, b could be the optimiser's a\n"):
        tw.torch.import_state(optimizer, numbered("a", "b", "c"), names={"b": "a"})
    assert_same_snapshot(tw.torch.export_state(optimizer), before)

    report = tw.torch.import_state(optimizer, numbered("a", "d"), strict=False)
    assert (report.kept, list(report.fresh), report.unused) == (("a",), ["b", "c"], ("d",))


def test_another_shape_is_refused_with_both_shapes():
    snapshot = tw.torch.export_state(stepped(nn.Linear(3, 2, bias=False)))
    with pytest.raises(ValueError, match=r"shape \(3, 2\) with the axes 'oi'.* \(2, 3\) with 'oi'"):
        tw.torch.import_state(stepped(nn.Linear(2, 3, bias=False)), snapshot)
    snapshot = tw.torch.export_state(stepped(nn.Conv2d(2, 2, (3, 5))))
    with pytest.raises(ValueError, match=r"shape \(2, 2, 5, 3\)"):
        tw.torch.import_state(stepped(nn.Conv2d(2, 2, (5, 3))), snapshot)


def test_a_torch_optimiser_without_names_asks_for_the_model():
    model = nn.Linear(3, 2)
    snapshot = tw.torch.export_state(stepped(model))
    for optimizer in (
        torch.optim.AdamW(model.parameters()),
        tw.torch.Optimizer(model.parameters(), tw.AdamW()),
    ):
        with pytest.raises(ValueError, match="only if it is given the model"):
            tw.torch.import_state(optimizer, snapshot)
        tw.torch.import_state(optimizer, snapshot, model)
        assert_same_snapshot(tw.torch.export_state(optimizer, model), snapshot)
    by_name = torch.optim.AdamW(model.named_parameters())
    assert tw.torch.import_state(by_name, snapshot).kept == ("weight", "bias")


def test_a_tied_weight_answers_to_each_of_its_names():
    model = Tied()
    snapshot = tw.torch.export_state(stepped(model))
    last_names = {x: name for name, x in model.named_parameters(remove_duplicate=False)}
    assert set(last_names.values()) != set(snapshot.counts)
    optimizer = tw.torch.Optimizer([(name, x) for x, name in last_names.items()], tw.AdamW())
    assert len(tw.torch.import_state(optimizer, snapshot).kept) == len(snapshot.counts)


def in_keras(*layers, frozen=()):
    """A model whose momenta are the places of their variables, after one step."""
    model = keras.Sequential([keras.Input([2]), *layers])
    for index in frozen:
        layers[index].trainable = False
    model.compile(keras.optimizers.SGD(0.5, momentum=0.9))
    model.optimizer.build(model.trainable_variables)
    for place, variable in enumerate(model.optimizer.momentums):
        variable.assign(np.full(variable.shape, place + 1))
    model.optimizer.iterations.assign(1)
    return model


def dense(*names):
    return [keras.layers.Dense(2, use_bias=False, name=name) for name in names]


def test_keras_layers_match_whatever_numbers_the_process_has_reached():
    def taken(model, **options):
        tw.keras.import_state(model, snapshot, **options)
        return [x.numpy().flat[0] for x in model.optimizer.momentums]

    snapshot = tw.keras.export_state(in_keras(*dense("dense_1", "dense_2", "last")))
    with pytest.warns(UserWarning, match="anew, so .*dense_2/kernel do not get the state that"):
        assert taken(in_keras(*dense("last", "dense_2", "dense_3"))) == [3, 1, 2]
    longer = in_keras(*dense("dense_4", "dense_5", "dense_6", "last"))
    assert taken(longer, strict=False) == [1, 2, 0, 3]
    other = in_keras(*dense("first", "dense_7", "dense_9"))
    names = {name: other.weights[0].path for name in snapshot.counts if "last" in name}
    assert taken(other, names=names) == [3, 1, 2]

    params = {"params": {x: {"kernel": jnp.zeros((2, 2))} for x in ("Dense_0", "Dense_1", "last")}}
    state = tw.jax.import_state(optax.sgd(0.5, 0.9).init(params), snapshot, params)
    assert [x[0, 0] for x in jax.tree.leaves(state)] == [-2, -4, -6]


@pytest.mark.parametrize(
    ("names", "as_they_stand"),
    [
        (("dense_4", "dense_2", "dense_3"), [0, 2, 3]),  # the first layer is replaced
        (("dense_2", "dense_3"), [2, 3]),  # it is dropped
        (("dense_1", "dense_3", "dense_4"), [1, 3, 0]),  # the second is dropped, and a head added
        (("dense", "dense_1", "dense_2", "dense_3"), [0, 1, 2, 3]),  # one is put before it
    ],
)
def test_keras_numbers_that_can_be_read_in_two_ways_are_ambiguous(names, as_they_stand):
    snapshot = tw.keras.export_state(in_keras(*dense("dense_1", "dense_2", "dense_3")))
    model = in_keras(*dense(*names))
    for strict in (True, False):
        with pytest.raises(ValueError, match="ambiguous"):
            tw.keras.import_state(model, snapshot, strict=strict)
    tw.keras.import_state(model, snapshot, names=lambda name: name, strict=False)
    assert [x.numpy().flat[0] for x in model.optimizer.momentums] == as_they_stand


def test_a_new_keras_head_does_not_get_the_state_of_the_old_one():
    snapshot = tw.keras.export_state(in_keras(*dense("dense_1", "dense_2", "dense_3")))
    model = in_keras(*dense("dense_1", "dense_2", "dense_4"))
    with pytest.raises(ValueError, match="do not match"):
        tw.keras.import_state(model, snapshot)
    tw.keras.import_state(model, snapshot, strict=False)
    assert [x.numpy().flat[0] for x in model.optimizer.momentums] == [1, 2, 0]

    snapshot = tw.keras.export_state(in_keras(*dense("body", "dense_1")))
    model = in_keras(*dense("body", "dense_2"))
    tw.keras.import_state(model, snapshot, names=lambda name: name, strict=False)
    assert [x.numpy().flat[0] for x in model.optimizer.momentums] == [1, 0]


def test_keras_layers_are_counted_among_their_siblings():
    class Block(keras.Layer):
        def build(self, shape):
            (self.inner,) = dense("dense")  # as BERT's blocks name theirs

        def call(self, x):
            return self.inner(x)

    snapshot = tw.keras.export_state(in_keras(Block(), *dense("dense")))
    model = in_keras(Block(), *dense("dense_1"))
    for momentum in model.optimizer.momentums:
        momentum.assign(np.zeros(momentum.shape))
    tw.keras.import_state(model, snapshot)
    assert [x.numpy().flat[0] for x in model.optimizer.momentums] == [1, 2]


@pytest.mark.parametrize("outputs", [3, 5])
def test_the_keras_model_shows_the_axes_to_an_optimiser_that_was_made_without_it(outputs):
    def compiled(rule):
        layer = keras.layers.Conv2DTranspose(outputs, 2, use_bias=False, name="up")
        model = keras.Sequential([keras.Input([4, 4, 3]), layer])
        model.compile(tw.keras.Optimizer(rule))
        return model

    layer = nn.ConvTranspose2d(3, outputs, 2, bias=False)
    optimizer, model = stepped(nn.ModuleDict({"up": layer})), compiled(tw.AdamW())
    tw.keras.import_state(model, snapshot := tw.torch.export_state(optimizer))
    expected = optimizer.state[layer.weight]["m"].permute(2, 3, 1, 0)
    assert any(np.array_equal(x.numpy(), expected) for x in model.optimizer.variables)
    back = tw.keras.export_state(model).arrays(model.weights[0].path)
    np.testing.assert_equal(back, snapshot.arrays("up.weight"))
    with pytest.warns(UserWarning, match="guessed the axes of .*up/kernel wrongly"):
        tw.keras.export_state(compiled(tw.Shampoo()))


def test_attention_with_keys_of_another_width_has_three_weights_and_one_bias():
    attention = nn.MultiheadAttention(4, 2, kdim=3, vdim=5)
    optimizer = stepped(attention)
    theirs = linen.MultiHeadDotProductAttention(2)
    params = theirs.init(jax.random.key(0), *(jnp.ones((1, width)) for width in (4, 3, 5)))
    state = optax.adam(0.1).init(params)
    moments = tw.jax.import_state(state, tw.torch.export_state(optimizer), params)[0].mu["params"]
    key, bias = (optimizer.state[x]["m"] for x in (attention.k_proj_weight, attention.in_proj_bias))
    np.testing.assert_array_equal(moments["key"]["kernel"], key.T.reshape(3, 2, 2))
    np.testing.assert_array_equal(moments["key"]["bias"], bias[4:8].reshape(2, 2))


def test_numbers_that_keras_shares_with_another_framework_stand_only_if_all_match():
    snapshot = numbered("dense_1.weight", "dense_2.weight", "dense_3.weight")
    model = in_keras(*dense("dense_1", "dense_2", "dense_3"))
    assert len(tw.keras.import_state(model, snapshot).kept) == 3
    assert [x.numpy().flat[0] for x in model.optimizer.momentums] == [0, -0.5, -1]
    snapshot = numbered("Dense_0/kernel", "Dense_1/kernel", "Dense_2/kernel")
    with pytest.raises(ValueError, match="ambiguous"):
        tw.keras.import_state(in_keras(*dense("dense_1", "dense_2", "new")), snapshot, strict=False)


def test_keras_numbers_variables_and_the_directions_of_a_layer_too():
    class Shift(keras.Layer):
        def build(self, shape):
            self.first, self.second = self.add_weight([2]), self.add_weight([2])

        def call(self, x):
            return (x * self.first + self.second)[:, None]

    first, second = (
        in_keras(Shift(), keras.layers.Bidirectional(keras.layers.SimpleRNN(2))) for _ in range(2)
    )
    for momentum in second.optimizer.momentums:
        momentum.assign(np.zeros(momentum.shape))
    tw.keras.import_state(second, tw.keras.export_state(first))
    assert [x.numpy().flat[0] for x in second.optimizer.momentums] == list(range(1, 9))


@pytest.mark.parametrize("names", [("block_0", "block_1", "block_2"), (None, None, None)])
def test_keras_layers_are_not_shifted_past_frozen_ones(names):
    snapshot = tw.keras.export_state(in_keras(*dense(*names), frozen=[2]))
    with pytest.raises(ValueError, match="do not match"):
        tw.keras.import_state(in_keras(*dense(*names), frozen=[0]), snapshot)


def test_keras_variables_of_one_path_keep_their_order():
    def part():
        return keras.Model(x := keras.Input([2]), dense("fc")[0](x))

    snapshot = tw.keras.export_state(in_keras(part(), part()))
    assert list(snapshot.counts) == ["fc/kernel", "fc/kernel#2"]
    model = in_keras(part(), part())
    tw.keras.import_state(model, snapshot)
    assert_same_snapshot(tw.keras.export_state(model), snapshot)


def test_within_one_framework_nothing_is_turned_round():
    model = nn.ConvTranspose2d(3, 3, 2)
    snapshot, theirs = (
        tw.torch.export_state(ours := stepped(model)),
        torch.optim.AdamW(model.named_parameters(), 0.01),
    )
    tw.torch.import_state(theirs, snapshot)
    assert torch.equal(theirs.state[model.weight]["exp_avg"], ours.state[model.weight]["m"])


def test_within_one_framework_layers_of_other_types_are_turned_round():
    class Conv1D(nn.Module):
        """As in GPT-2, its weight is (inputs, outputs)."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(3, 3))

    old, new = Conv1D(), nn.Linear(3, 3, bias=False)
    before, after = stepped(old), stepped(new)
    tw.torch.import_state(after, tw.torch.export_state(before))
    assert torch.equal(after.state[new.weight]["m"], before.state[old.weight]["m"].T)

    models = [nn.Sequential(x, nn.Linear(3, 2)) for x in (old, new)]
    before, after = (stepped(x, ALL_RULES["soap"], steps=4) for x in models)
    tw.torch.import_state(after, tw.torch.export_state(before))
    old.weight.data.zero_(), new.weight.data.zero_()
    new.weight.grad = old.weight.grad.T.clone()
    before.step(), after.step()
    torch.testing.assert_close(new.weight, old.weight.T)

    layer, tx = eqx.nn.Linear(3, 3, use_bias=False, key=jax.random.key(0)), optax.adam(0.1)
    _, state = tx.update(layer, tx.init(layer))
    params = {"kernel": layer.weight.T}
    moved = tw.jax.import_state(tx.init(params), tw.jax.export_state(state, layer), params)
    np.testing.assert_array_equal(moved[0].mu["kernel"], state[0].mu.weight.T)


def test_a_bare_matrix_is_turned_round_only_with_a_warning_or_by_layouts():
    model = nn.ParameterDict({"square": torch.zeros(4, 4), "oblong": torch.zeros(4, 6)})
    snapshot = tw.torch.export_state(stepped(model))
    params = {name: jnp.zeros(x.shape) for name, x in model.items()}
    m = {name: snapshot.arrays(name)["m"] for name in params}
    with pytest.warns(UserWarning, match="state of square is transposed on a guess; layouts="):
        state = tw.jax.import_state(optax.adam(0.1).init(params), snapshot, params)
    np.testing.assert_equal(jax.device_get(state[0].mu), m | {"square": m["square"].T})
    state = tw.jax.import_state(state, snapshot, params, layouts={"square": "oi"})
    np.testing.assert_equal(jax.device_get(state[0].mu), m)


def test_parameters_without_names_go_by_order_with_a_warning():
    first, second = (torch.optim.AdamW(nn.Linear(2, 2).parameters()) for _ in range(2))
    with pytest.warns(UserWarning, match="param0, param1 are matched by their order alone"):
        tw.torch.import_state(second, tw.torch.export_state(first))


def test_empty_and_frozen_parameters_do_not_stand_in_the_way():
    model = nn.ParameterDict(
        {"empty": torch.zeros(0, 3), "late": torch.ones(2), "other": torch.ones(2)}
    )
    ours = stepped(model)
    snapshot, theirs = tw.torch.export_state(ours), torch.optim.AdamW(model.parameters(), 0.01)
    model["late"].requires_grad_(False).grad = None
    tw.torch.import_state(theirs, snapshot, model)
    theirs.step()
    assert torch.equal(theirs.state[model["late"]]["exp_avg"], ours.state[model["late"]]["m"])
    assert len(tw.torch.import_state(ours, tw.torch.export_state(theirs, model)).kept) == 3


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x = linen.MultiHeadDotProductAttention(2, name="attn")(x)
        return linen.Dense(6, name="down")(linen.Dense(10, name="up")(x)), None


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        scan = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return linen.Dense(2, name="head")(scan(name="blocks")(x, None)[0])


@pytest.mark.parametrize("name", ["adamw", "soap", "adafactor"])
def test_stacked_layers_answer_to_unrolled_ones_and_three_projections_to_a_fused_one(name):
    def block():
        layers = {
            "attn": nn.MultiheadAttention(6, 2),
            "up": nn.Linear(6, 10),
            "down": nn.Linear(10, 6),
        }
        return nn.ModuleDict(layers)

    model = nn.ModuleDict(
        {"blocks": nn.ModuleList(block() for _ in range(3)), "head": nn.Linear(6, 2)}
    )
    shapes = jax.eval_shape(Scanned().init, jax.random.key(0), jnp.ones((4, 6)))
    params = jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)
    attention = {"*attn*": tw.AdamW()} if name == "adafactor" else {}
    recipe = tw.Recipe(ALL_RULES[name], overrides=attention)
    optimizer = stepped(model, recipe, steps=3)
    snapshot = tw.torch.export_state(optimizer)
    state = tw.jax.import_state(tw.jax.optimizer(recipe).init(params), snapshot, params)

    def momenta(path):
        return np.stack([optimizer.state[x.get_parameter(path)]["m"] for x in model["blocks"]])

    if name == "adamw":
        found = state.slots["adamw"]["m"]["params"]["blocks"]
        np.testing.assert_array_equal(found["up"]["kernel"], momenta("up.weight").mT)
        keys = momenta("attn.in_proj_weight")[:, 6:12].mT.reshape(3, 6, 2, 3)
        np.testing.assert_array_equal(found["attn"]["key"]["kernel"], keys)
        values = momenta("attn.in_proj_bias")[:, 12:].reshape(3, 2, 3)
        np.testing.assert_array_equal(found["attn"]["value"]["bias"], values)
    if name == "soap":
        (stacks,) = state.statistics["params/blocks/up/kernel"].values()
        lefts = [optimizer.state[x.up.weight]["left_1"] for x in model["blocks"]]
        np.testing.assert_array_equal(stacks["left_1"], np.concatenate(lefts))

    back = tw.torch.Optimizer(model, recipe)
    tw.torch.import_state(back, tw.jax.export_state(state, params, recipe))
    for key in snapshot.counts:
        for slot, x in tw.torch.export_state(back).arrays(key).items():
            rtol = 1e-5 if slot in ("rows", "columns") else 0
            np.testing.assert_allclose(x, snapshot.arrays(key)[slot], rtol=rtol)


def test_stacks_in_a_list_match_unless_their_numbers_could_be_swapped():
    def found(size, **options):
        snapshot = numbered(*(f"layers.{i}.{j}.weight" for i in range(2) for j in range(size)))
        params = {"layers": [{"kernel": jnp.zeros((size, 2, 2))} for _ in range(2)]}
        state = optax.sgd(0.1, 0.9).init(params)
        state = tw.jax.import_state(state, snapshot, params, layouts={"*": "bio"}, **options)
        return [x[:, 0, 0].tolist() for x in jax.tree.leaves(state)]

    assert found(3) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="ambiguous"):
        found(2)
    inner_first = partial(re.sub, r"(layers\.\d+)\.(\d+)", r"\2.\1")
    assert found(2, names=inner_first) == [[0, 1], [2, 3]]


def test_a_matrix_rule_needs_torchs_fused_projection_split():
    def moved(rule, **overrides):
        attention, head = nn.MultiheadAttention(4, 2, bias=False), nn.Linear(4, 4, bias=False)
        model = nn.ModuleDict({"attn": attention, "head": head})
        snapshot = tw.torch.export_state(stepped(model, tw.Recipe(rule, overrides=overrides)))
        names = [f"attn.{x}_proj.weight" for x in ("q", "k", "v", "out")]
        optimizer = tw.torch.Optimizer(named(*names, "head.weight", shape=(4, 4)), rule)
        return tw.torch.import_state(optimizer, snapshot).kept

    with pytest.raises(ValueError, match="in_proj_weight the override split=3"):
        moved(tw.SOAP())
    with pytest.warns(UserWarning, match="will differ, since .* split=3"):
        moved(tw.Muon())
    for rule in (tw.SOAP(), tw.Muon()):
        assert len(moved(rule, **{"*in_proj_weight": {"split": 3}})) == 5


def test_a_stack_needs_all_its_layers():
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(4, 4) for _ in range(2))})
    params = {"layers": {"kernel": jnp.zeros((3, 4, 4)), "bias": jnp.zeros((3, 4))}}
    with pytest.raises(ValueError, match=r"(?s)optimiser:.*layers/kernel.*snapshot:.*layers.0"):
        tw.jax.import_state(
            optax.adam(0.1).init(params), tw.torch.export_state(stepped(model)), params
        )


def test_jax_refuses_other_parameters_and_forgotten_layouts():
    params = {"a": {"kernel": jnp.zeros((4, 6))}, "head": {"kernel": jnp.zeros((6, 2))}}
    state = tw.jax.optimizer(tw.Muon(), layouts={"a/*": "oi"}).init(params)
    with pytest.raises(ValueError, match="pass the optimiser's layouts="):
        tw.jax.export_state(state, params)
    with pytest.raises(ValueError, match="its rule is muon, and the recipe gives it soap"):
        tw.jax.export_state(state, params, tw.SOAP(), layouts={"a/*": "oi"})
    with pytest.raises(ValueError, match="it has a/kernel, which params lacks"):
        tw.jax.export_state(state, {"b": params["a"], "head": params["head"]})
    with pytest.raises(ValueError, match="lacks 'weight_average', which the recipe gives it"):
        recipe = tw.Recipe(tw.Muon(), average=tw.Average())
        tw.jax.export_state(state, params, recipe, layouts={"a/*": "oi"})
    for wrong in (None, "state", optax.adam(0.1), {"mu": params}):
        with pytest.raises(TypeError, match="Pass that state alone"):
            tw.jax.export_state(wrong, params)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tw.jax.export_state)(state, params)
