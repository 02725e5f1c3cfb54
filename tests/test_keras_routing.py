"""Roles and layouts in Keras, with the model and by name, against tables of what is expected."""

import copy
import gc
import json
import pickle
import warnings
import weakref
from pathlib import Path

import keras
import keras_models as km
import numpy as np
import pytest
import tensorflow as tf

import talweg as tw
from talweg.engine.parameters import Hints
from talweg.keras._survey import Survey

layers = keras.layers
FIXTURES = Path(__file__).parent / "fixtures" / "keras_format1"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def described(model, known=True):
    """Without an optimiser, whose state would take longer to make than the model."""
    return Survey(Hints(), model if known else None).describe(model.trainable_variables)


def table(model, known=True):
    """The role and axes of each matrix, in order, with a "?" for a guess."""
    found = (p for p in described(model, known) if len(p.shape) > 1)
    return [
        p.role if p.role == "vector" else f"{p.role} {p.layout.axes}{'?' * bool(p.doubt)}"
        for p in found
    ]


def heads(model):
    return {p.path[-2] for p in described(model) if p.role == "head"}


def built_for(model, recipe=None, known=True, **options):
    options |= {"model": model if known else None}
    optimizer = tw.keras.Optimizer(recipe or tw.Muon(), jit_compile=False, **options)
    optimizer.build(model.trainable_variables)
    return optimizer


def routing(optimizer):
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return [(x.role, x.layout, x.rule, x.blocks, x.lr, x.weight_decay) for x in optimizer.explain()]


class Projection(layers.Dense):
    pass


class Bank(layers.Layer):
    """A layer of the user's own, with four matrices in one weight."""

    def build(self, shape):
        self.kernel = self.add_weight((4, shape[-1], 6), name="kernel")

    def call(self, x):
        return keras.ops.einsum("...i,eio->...o", x, self.kernel)


class Block(layers.Layer):
    def __init__(self, width, **options):
        super().__init__(**options)
        self.up, self.down = layers.Dense(8), layers.Dense(width, name=f"{self.name}_down")

    def build(self, shape):
        self.up.build(shape)
        self.down.build((*shape[:-1], 8))

    def call(self, x):
        return self.down(self.up(x))


ATTENTION = ["hidden ioo", "vector"] * 3 + ["hidden iio"]
LINE, IMAGE, VOLUME = (5, 4), (5, 5, 4), (5, 5, 5, 4)
BUILT_IN = {
    # A layer, its input, its matrices by class, and by name where that differs.
    "dense": (lambda: layers.Dense(6), LINE, ["hidden io"]),
    "subclass": (lambda: Projection(6), LINE, ["hidden io"]),
    "not a table": (lambda: layers.Dense(6, name="embed"), LINE, ["hidden io"], ["embedding io"]),
    "embedding": (lambda: layers.Embedding(9, 4, name="lookup"), (5,), ["embedding oi"]),
    "conv1d": (lambda: layers.Conv1D(6, 4, name="a"), LINE, ["hidden kio"]),
    "conv2d": (lambda: layers.Conv2D(6, 2, use_bias=False, name="a"), IMAGE, ["hidden kkio"]),
    "conv3d": (lambda: layers.Conv3D(6, 2, groups=2), VOLUME, ["hidden kkkio"]),
    "transposed": (lambda: layers.Conv2DTranspose(6, 2), IMAGE, ["hidden kkoi"]),
    "up": (lambda: layers.Conv1DTranspose(6, 2, name="up"), LINE, ["hidden koi"], ["hidden kio?"]),
    "depthwise": (lambda: layers.DepthwiseConv1D(3), LINE, ["hidden koo"]),
    "dw": (lambda: layers.DepthwiseConv2D(3, name="b_dwconv"), IMAGE, ["hidden kkoo"]),
    "each": (lambda: layers.DepthwiseConv2D(3, name="a"), IMAGE, ["hidden kkoo"], ["hidden kkio?"]),
    "separable": (lambda: layers.SeparableConv1D(6, 2), LINE, ["hidden koo", "hidden kio"]),
    "attention": (lambda: layers.MultiHeadAttention(2, 3), LINE, ATTENTION),
    "grouped query": (lambda: layers.GroupQueryAttention(3, 4, 2), LINE, ATTENTION),
    "rnn": (lambda: layers.SimpleRNN(6), LINE, ["hidden io"] * 2),
    "lstm": (lambda: layers.Bidirectional(layers.LSTM(6)), LINE, ["hidden io"] * 4),
    "gru": (lambda: layers.RNN(layers.GRUCell(6)), LINE, ["hidden io", "hidden io", "vector"]),
    "conv lstm": (lambda: layers.ConvLSTM1D(6, 2), IMAGE, ["hidden kio"] * 2),
    "layer norm": (lambda: layers.LayerNormalization((1, 2)), LINE, ["vector"] * 2),
    "rms norm": (lambda: layers.RMSNormalization([-2, -1]), LINE, ["vector"]),
    "prelu": (layers.PReLU, IMAGE, ["vector"]),
    "spectral": (lambda: layers.SpectralNormalization(layers.Dense(6)), LINE, ["hidden io"]),
    "einsum": (
        lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3), bias_axes="de"),
        LINE,
        ["hidden ioo", "vector"],
        ["hidden kio?", "vector"],
    ),
    "experts": (
        lambda: layers.EinsumDense("aec,edc->aed", (5, 6)),
        LINE,
        ["hidden boi"],
        ["hidden kio?"],
    ),
    "gains": (lambda: layers.EinsumDense("abc,bc->abc", LINE), LINE, ["vector"], ["hidden io"]),
    "the user's own": (Bank, LINE, ["hidden kio?"]),
}


def around(layer, shape):
    """The layer, and a head after it."""
    x = keras.Input(shape)
    attends = isinstance(layer, layers.MultiHeadAttention | layers.GroupQueryAttention)
    return keras.Model(x, layers.Dense(2)(layer(x, x) if attends else layer(x)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_layer_is_known_by_its_class_and_else_by_its_name(name):
    make, shape, by_class, *by_name = BUILT_IN[name]
    model = around(make(), shape)
    assert table(model)[:-1] == by_class
    assert table(model, known=False)[:-1] == (by_name[0] if by_name else by_class)
    assert all(p.reason for p in described(model) if p.role != "vector" and "own" not in name)


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("dense", ["hidden io"] * 2),
        ("conv2d", ["hidden kkio", "hidden io"]),
        ("embedding", ["embedding oi"] * 2),
        ("einsum", ["vector", "hidden ioo", "hidden io"]),
    ],
)
def test_the_factors_of_lora_follow_their_kernel(name, factors):
    make, shape, *_ = BUILT_IN[name]
    model = around(make(), shape)
    for layer in model.layers[1:]:
        layer.enable_lora(2)
    assert table(model) == [*factors, "head io", "head io"]


def test_slopes_are_vectors_under_any_name():
    assert table(around(layers.PReLU(name="act"), IMAGE))[0] == "vector"


def test_the_factors_of_a_quantised_head_are_the_head():
    model = around(layers.Dense(6), LINE)
    model.layers[-1].quantize("int8")
    model.layers[-1].enable_lora(2)
    assert table(model) == ["hidden io", "head io", "head io"]


# The smallest of each family: its side, its head, and the kernels that names alone misread.
APPLICATIONS = {
    "ConvNeXtTiny": (32, "convnext_tiny_head_dense", "depthwise_conv"),  # these are grouped Conv2D
    "DenseNet121": (32, "predictions", None),
    "EfficientNetB0": (32, "predictions", None),
    "EfficientNetV2B0": (32, "predictions", None),
    "InceptionResNetV2": (75, "predictions", None),
    "InceptionV3": (75, "predictions", None),
    "MobileNet": (32, "conv_preds", "conv_preds"),
    "MobileNetV2": (32, "predictions", None),
    "MobileNetV3Small": (32, "logits", None),
    "NASNetMobile": (32, "predictions", None),
    "ResNet50": (32, "predictions", None),
    "ResNet50V2": (32, "predictions", None),
    "VGG16": (32, "predictions", None),
    "Xception": (71, "predictions", None),
}
AXES = {
    ("Dense", "kernel"): "io",
    ("Conv2D", "kernel"): "kkio",
    ("DepthwiseConv2D", "kernel"): "kkoo",
    ("SeparableConv2D", "depthwise_kernel"): "kkoo",
    ("SeparableConv2D", "pointwise_kernel"): "kkio",
}


@pytest.fixture
def without_values():
    with keras.StatelessScope(initialize_variables=False):
        yield
    keras.backend.clear_session(free_memory=False)  # or the next scope would make the values


@pytest.mark.parametrize("name", APPLICATIONS)
def test_the_applications(name, without_values):
    side, head, misread = APPLICATIONS[name]
    model = getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
    expected = {
        x.path: ("head" if layer.name == head else "hidden", AXES[type(layer).__name__, x.name])
        for layer in model._flatten_layers()
        for x in layer._trainable_variables
        if len(x.shape) > 1
    }
    for known in (True, False):
        found = [p for p in described(model, known) if p.role != "vector"]
        assert not [p.name for p in found if p.doubt]
        assert {p.name for p in found} == expected.keys()
        wrong = [p.name for p in found if (p.role, p.layout.axes) != expected[p.name]]
        assert not [x for x in wrong if known or not misread or misread not in x]


def test_every_output_has_its_head_whatever_follows_it():
    x = keras.Input(IMAGE)
    trunk = layers.Conv2D(4, 3, padding="same", name="trunk")(x)
    flat = layers.Dense(6, name="neck")(layers.GlobalAveragePooling2D()(trunk))
    scales = [layers.Conv2D(2, 1, name=name)(trunk) for name in ("near", "far")]
    nested = keras.Sequential([layers.Dense(6, name="inner"), layers.Dense(2, name="nested")])
    outputs = {
        "mask": layers.Softmax()(layers.Conv2DTranspose(1, 1, name="mask")(trunk)),
        "boxes": layers.Concatenate()(scales) * 2,
        "steps": layers.TimeDistributed(layers.Dense(2, name="steps"))(trunk),
        "nested": nested(flat),
        "own": Block(3, name="own")(flat),
    }
    assert heads(keras.Model(x, outputs)) == {"mask", "near", "far", "steps", "nested", "own_down"}


@pytest.mark.parametrize(
    "ending",
    [
        lambda x: x + layers.Dense(4)(x),
        lambda x: layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(4, 3)(x))),
        lambda x: layers.LSTM(4)(x),
        lambda x: layers.MultiHeadAttention(2, 2)(x, x),
        lambda x: Block(4)(Block(4)(x)),
    ],
    ids=["residual", "backbone", "recurrent", "attention", "repeated block"],
)
def test_a_model_that_gives_features_has_no_head(ending):
    x = keras.Input(LINE)
    assert heads(keras.Model(x, ending(layers.Dense(4)(layers.Dense(4)(x))))) == set()


def test_a_model_of_one_layer_has_no_head_and_a_wrapper_has_that_of_its_network():
    assert heads(keras.Sequential([keras.Input((4,)), layers.Dense(2)])) == set()

    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.outputs = km.misread()

    assert heads(Trainer()) == {"paint"}


@pytest.mark.parametrize("subclassed", [False, True])
def test_freezing_does_not_move_the_head(subclassed):
    model = km.model("abc") if subclassed else km.stack(tw.SGD())
    model.layers[-1].trainable = False
    assert table(model) == ["hidden io"] * 2
    assert table(model, known=False) == ["hidden io", "head io"]


def test_a_guess_warns_once_with_the_line_that_settles_it():
    model = around(Bank(name="bank"), LINE)
    with pytest.warns(UserWarning, match='layouts={"bank/kernel": "kio"}') as caught:
        built_for(model)
    assert len(caught) == 1
    rows = built_for(model, layouts={"bank/kernel": "bio"}).explain().rows
    assert rows[0].blocks == "4 of 6x4"
    built_for(model, tw.AdamW())  # to which the axes mean nothing


def test_hints_come_before_the_model():
    model = km.misread()
    hints = {"roles": {"role:head": "hidden", "*mix*": "head"}, "layouts": {"*up*": "kio"}}
    rows = [row for row in built_for(model, **hints).explain() if len(row.shape) == 3]
    assert [(row.role, row.layout) for row in rows] == [
        ("hidden", "kio"),
        ("head", "kio"),
        ("hidden", "kio"),
    ]


def test_a_wrong_model_is_refused():
    with pytest.raises(TypeError, match="model must be a Keras model or layer, got <class"):
        tw.keras.Optimizer(tw.Muon(), model=keras.Sequential)
    model, other = km.misread(), km.misread()
    with pytest.raises(ValueError, match="none of the variables to train: net/up/kernel"):
        tw.keras.Optimizer(tw.Muon(), model=other).build(model.trainable_variables)


def test_the_model_may_be_unbuilt_and_is_neither_tracked_nor_kept():
    model = keras.Sequential([layers.Conv1DTranspose(3, 2, name="up"), layers.Conv1D(2, 1)])
    optimizer, late = (tw.keras.Optimizer(tw.Muon(), model=model) for _ in range(2))
    model.build((None, *LINE))
    optimizer.build([*model.trainable_variables, keras.Variable(1.0, name="temperature")])
    assert [x[:2] for x in routing(optimizer)[::2]] == [
        ("hidden", "koi"),
        ("head", "kio"),
        ("vector", ""),
    ]
    tracked = tf.train.TrackableView(optimizer).descendants()
    assert not any(isinstance(x, keras.Layer) for x in tracked)
    config, variables, alive = optimizer.get_config(), model.weights, weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert optimizer.get_config() == config
    with pytest.raises(ValueError, match="no longer exists"):
        late.build(variables)


TABLES = tw.Recipe(
    tw.Muon(weight_decay=0.1),
    overrides={
        "role:vector": {"weight_decay": 0},
        "role:head": tw.SGD(lr=0.5),
        "*mix/kernel": {"split": (1, 3), "lr_scale": 0.5, "momentum": 0.8},
        "*up/kernel": {"split": 3},
    },
    layer_decay=0.5,
)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("way", ["file", "scaled", "pickle", "deepcopy"])
def test_the_routing_and_the_tables_survive_saving(way, steps, tmp_path):
    def optimizer(model):
        made = tw.keras.Optimizer(TABLES, model=model, jit_compile=False)
        return keras.optimizers.LossScaleOptimizer(made, 4.0) if way == "scaled" else made

    model = km.misread(optimizer)
    km.nudge(model, steps)
    if way in ("file", "scaled"):
        model.save(tmp_path / "model.keras")
        with warnings.catch_warnings():  # the wrapper says so if it was saved unbuilt
            warnings.filterwarnings("ignore", "Skipping variable loading")
            loaded = keras.saving.load_model(tmp_path / "model.keras")
    else:
        loaded = pickle.loads(pickle.dumps(model)) if way == "pickle" else copy.deepcopy(model)
    for each in (model, loaded):
        km.nudge(each)
    km.assert_identical(loaded.get_weights(), model.get_weights())
    assert routing(loaded.optimizer) == routing(model.optimizer)
    assert [x[2:5] for x in routing(loaded.optimizer) if len(x[1]) == 3] == [
        ("Muon", "3 of 1x8", 0.25 * TABLES.rule.lr),
        ("Muon", "1 of 1x9 + 1 of 3x9", 0.25 * TABLES.rule.lr),
        ("SGD", "", 0.5),
    ]


@pytest.mark.parametrize("frozen", [[], [2]])
def test_a_config_keeps_the_routing_for_layers_that_are_numbered_anew(frozen):
    first, second = (km.stack(tw.SGD(), frozen) for _ in range(2))
    text = json.dumps(keras.optimizers.serialize(tw.keras.Optimizer(tw.Muon(), model=first)))
    clone = keras.optimizers.deserialize(json.loads(text))
    clone.build(second.trainable_variables)
    assert routing(clone) == routing(built_for(second))
    stranger = keras.optimizers.deserialize(json.loads(text))
    with pytest.warns(UserWarning, match="did not have w. They are routed by their names"):
        stranger.build([keras.Variable(np.eye(2), name="w")])


def of_the_old_run(model, **options):
    return tw.keras.Optimizer(
        km.MISREAD_RECIPE, model=model, jit_compile=False, use_ema=True, **options
    )


def assert_goes_on_as_it_did(model):
    """Release 0.1.0 saved `km.misread` after two nudges, and its weights after three more."""
    km.nudge(model, steps=5 - model.optimizer.stats()["step"])
    later = np.load(FIXTURES / "misread_later.npz").values()
    for found, wanted in zip(model.get_weights(), later, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("way", ["weights", "checkpoint"])
def test_an_old_run_keeps_its_routing_and_says_how_to_ask_for_it(way, is_built):
    def resumed(**hints):
        model = km.misread(lambda model: of_the_old_run(model, **hints))
        if is_built:
            model.optimizer.build(model.trainable_variables)
        if way == "weights":
            model.load_weights(FIXTURES / "misread.keras")
        else:
            tf.train.Checkpoint(model=model).read(str(FIXTURES / "misread")).expect_partial()
        model.optimizer.build(model.trainable_variables)
        assert model.optimizer.stats()["step"] == 2
        return model

    with pytest.warns(UserWarning, match="routing that it was saved with") as caught:
        model = resumed()
    assert_goes_on_as_it_did(model)
    (warning,) = caught
    hints = {
        "roles": {"net/p_re_lu/alpha": "hidden", "net/paint/kernel": "hidden"},
        "layouts": {"net/up/kernel": "kio"},
    }
    assert str(warning.message).endswith(
        f"pass roles={json.dumps(hints['roles'])}, layouts={json.dumps(hints['layouts'])}"
    )
    assert_goes_on_as_it_did(resumed(**hints))


def test_an_old_run_keeps_its_routing_when_it_is_saved_and_loaded_again(tmp_path):
    file = FIXTURES / "misread.keras"
    for _ in range(2):
        with pytest.warns(UserWarning, match="would give net/p_re_lu/alpha the role 'vector'"):
            warnings.filterwarnings("ignore", "talweg can only guess")  # it had no model=
            model = keras.saving.load_model(file)
        km.nudge(model, steps=1)
        model.save(file := tmp_path / "model.keras")
    assert_goes_on_as_it_did(model)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"roles": {"*paint*": "head"}}, "paint/kernel: its rule was muon and is now adamw"),
        ({"layouts": {"*up*": "koi"}}, "up/kernel: its order of axes was"),
    ],
)
def test_hints_that_contradict_a_file_are_refused(hints, message):
    model = km.misread(lambda model: of_the_old_run(model, **hints))
    model.optimizer.build(model.trainable_variables)
    before = routing(model.optimizer)
    with pytest.raises(ValueError, match=message):
        model.load_weights(FIXTURES / "misread.keras")
    assert routing(model.optimizer) == before


def test_a_step_that_has_run_cannot_be_rerouted():
    model = km.misread(of_the_old_run)
    km.nudge(model)
    with pytest.warns(UserWarning, match="starts afresh.*before the optimiser's first step"):
        model.load_weights(FIXTURES / "misread.keras")


def test_a_routing_that_differs_without_effect_does_not_warn():
    model = km.misread()
    plain, informed = (built_for(model, tw.AdamW(), known) for known in (False, True))
    plain.apply([tf.ones(x.shape) for x in model.weights])
    plain.save_own_variables(store := {})
    informed.load_own_variables(store)
    assert (routing(informed), informed.stats()["step"]) == (routing(plain), 1)


def test_a_grouped_convolution_that_was_read_as_depthwise_has_the_same_matrix():
    model = around(layers.Conv2D(4, 3, groups=4, name="depthwise_conv"), IMAGE)
    plain, informed = (built_for(model, known=known) for known in (False, True))
    assert [routing(x)[0][1] for x in (plain, informed)] == ["kkoo", "kkio"]
    plain.save_own_variables(store := {})
    informed.load_own_variables(store)
    assert routing(informed) == routing(plain)


def test_the_pruner_knows_the_layers():
    model, pruner = km.misread(lambda _: keras.optimizers.SGD()), tw.keras.Pruner(tw.Prune(0.5))
    km.fit(model, [(np.ones((2, 4, 4)), np.ones((2, 3, 2)))], callbacks=[pruner])
    assert list(pruner.stats()["sparsity_by_tensor"]) == ["net/up/kernel", "net/mix/kernel"]


def test_layer_decay_follows_the_order_of_the_layers():
    x = keras.Input((5,))
    stack = [
        layers.Embedding(9, 4),
        layers.Conv1D(4, 1),
        layers.LayerNormalization(),
        layers.Conv1D(4, 1),
        layers.LSTM(4),
        layers.Dense(4),
        layers.Dense(2),
    ]
    y = x
    for layer in stack:
        y = layer(y)
    functional = keras.Model(x, y)
    sequential = keras.Sequential([x, *(type(z).from_config(z.get_config()) for z in stack)])
    recipe = tw.Recipe(tw.SGD(lr=1.0), layer_decay=0.5)
    for model in (functional, sequential):
        depths = [-np.log2(row.lr) for row in built_for(model, recipe).explain()]
        assert depths == [5, 4, 4, 4, 4, 3, 3, 2, 2, 2, 1, 1, 0, 0]
