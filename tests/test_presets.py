"""Each preset against the library that it reproduces."""

import functools
import inspect

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from harness import COMPILED, error, from_channels_last, problem, run, to_channels_last
from transformers.optimization import Adafactor as TransformersAdafactor

import talweg as tw
from talweg._config import hints
from talweg.recipe.presets import PRESETS

SHAPES = {"vector": (7,), "matrix": (12, 8), "convolution": (6, 5, 3, 2)}
DECAY = tw.schedules.Cosine(50, warmup=5, final=0.1) * 0.1

ORIGINALS = {
    "torch.adam": torch.optim.Adam,
    "torch.adamw": torch.optim.AdamW,
    "torch.sgd": torch.optim.SGD,
    "torch.adafactor": torch.optim.Adafactor,
    "transformers.adafactor": TransformersAdafactor,
    "optax.adam": optax.adam,
    "optax.adamw": optax.adamw,
    "optax.sgd": optax.sgd,
    "optax.adafactor": optax.adafactor,
    "keras.adam": keras.optimizers.Adam,
    "keras.adamw": keras.optimizers.AdamW,
    "keras.sgd": keras.optimizers.SGD,
    "keras.adafactor": keras.optimizers.Adafactor,
    "torch.rmsprop": torch.optim.RMSprop,
    "torch.adagrad": torch.optim.Adagrad,
    **{f"optax.{x}": getattr(optax, x) for x in ("amsgrad", "lion", "lamb", "rmsprop", "adagrad")},
    "optax.ademamix": optax.contrib.ademamix,
    "optax.prodigy": optax.contrib.prodigy,
    "optax.schedule_free_adamw": optax.contrib.schedule_free_adamw,
    "optax.schedule_free_sgd": optax.contrib.schedule_free_sgd,
    **{
        f"keras.{x.lower()}": getattr(keras.optimizers, x)
        for x in ("Lion", "Lamb", "RMSprop", "Adagrad")
    },
}

# The first case of each preset is far from its defaults.
CASES = {
    "torch.adam": [
        {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "foreach": True},
        {"amsgrad": True, "betas": (0.9, 0.8)},
        {},
    ],
    "torch.adamw": [{"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.1, "fused": True}, {}],
    "torch.sgd": [
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
        {"lr": 0.1, "momentum": 0.9},
        {"lr": 0.1, "momentum": 0.9, "dampening": 0.3},
        {"lr": 0.1, "dampening": 0.3},
    ],
    "torch.adafactor": [
        {"lr": 0.3, "beta2_decay": -0.5, "d": 1.1, "weight_decay": 0.1},
        {"eps": (1e-15, 0.01)},
        {},
    ],
    "transformers.adafactor": [
        {"beta1": 0.9, "weight_decay": 0.1, "decay_rate": -0.5, "clip_threshold": 0.8},
        {"lr": 0.01, "relative_step": False, "scale_parameter": False, "weight_decay": 0.1},
        {"warmup_init": True, "scale_parameter": False, "eps": (1e-14, 1e-3)},
        {},
    ],
    "optax.adam": [
        {"learning_rate": 0.01, "b1": 0.8, "b2": 0.99, "eps": 1e-6},
        {"learning_rate": 0.01, "b2": 0.99, "eps_root": 1e-3, "nesterov": True},
    ],
    "optax.adamw": [
        {"learning_rate": DECAY, "b2": 0.99, "mu_dtype": jnp.float32, "weight_decay": 0.1}
    ],
    "optax.sgd": [{"learning_rate": DECAY, "momentum": 0.9, "nesterov": True}],
    "optax.adafactor": [
        {
            "learning_rate": 0.1,
            "min_dim_size_to_factor": 4,
            "decay_rate": 0.5,
            "momentum": 0.9,
            "weight_decay_rate": 0.01,
            "clipping_threshold": 0.8,
        },
        {
            "min_dim_size_to_factor": 4,
            "factored": False,
            "multiply_by_parameter_scale": False,
            "clipping_threshold": None,
            "eps": 1e-14,
        },
    ],
    "keras.adam": [{"learning_rate": 0.01, "weight_decay": 0.1, "global_clipnorm": 2.0}],
    "keras.adamw": [{"beta_1": 0.8, "beta_2": 0.99}, {"beta_2": 0.8, "amsgrad": True}],
    "keras.sgd": [{"learning_rate": DECAY, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}],
    "keras.adafactor": [{"learning_rate": 0.3, "weight_decay": 0.1, "relative_step": False}, {}],
    "torch.rmsprop": [
        {"alpha": 0.9, "momentum": 0.8, "centered": True},
        {"weight_decay": 0.1},
    ],
    "torch.adagrad": [{"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}, {}],
    "optax.amsgrad": [{"learning_rate": 0.01, "b2": 0.8, "eps_root": 1e-4}],
    "optax.lion": [{"learning_rate": DECAY, "b1": 0.8, "b2": 0.9, "weight_decay": 0.1}],
    "optax.lamb": [{"learning_rate": DECAY, "b2": 0.99, "eps_root": 1e-9, "weight_decay": 0.1}],
    "optax.rmsprop": [
        {
            "learning_rate": DECAY,
            "initial_scale": 1.0,
            "momentum": 0.8,
            "nesterov": True,
            "centered": True,
        },
        {"learning_rate": 0.01, "eps_in_sqrt": False, "bias_correction": True},
    ],
    "optax.adagrad": [{"learning_rate": DECAY, "initial_accumulator_value": 0.0}],
    "optax.ademamix": [
        {"learning_rate": 0.01, "b2": 0.99, "b3": 0.995, "eps_root": 1e-9, "weight_decay": 0.1}
    ],
    "optax.prodigy": [
        {"betas": (0.8, 0.99), "estim_lr0": 0.01, "weight_decay": 0.1, "safeguard_warmup": True}
    ],
    "optax.schedule_free_adamw": [{"learning_rate": 0.05, "b2": 0.99, "weight_decay": 0.1}],
    "optax.schedule_free_sgd": [{"learning_rate": 0.1, "b1": 0.8, "weight_decay": 0.1}],
    "keras.lion": [{"learning_rate": 0.01, "beta_2": 0.9, "weight_decay": 0.1}],
    "keras.lamb": [{"learning_rate": 0.05, "beta_2": 0.99, "weight_decay": 0.1}],
    "keras.rmsprop": [
        {"learning_rate": DECAY, "momentum": 0.8, "centered": True, "weight_decay": 0.1}
    ],
    "keras.adagrad": [{"learning_rate": 0.1, "weight_decay": 0.1}],
    "transformer": [{"learning_rate_warmup_steps": 20, "hidden_size": 64, "learning_rate": 0.5}],
}


@functools.cache
def data():
    """Each shape twice: with ordinary gradients, and with tiny ones on small weights."""
    params, grads = problem(SHAPES, 50)
    small, tiny = problem(SHAPES, 50, seed=1, scale=1e-7)
    params |= {f"tiny_{name}": x * 2.0**-16 for name, x in small.items()}
    return params, [
        g | {f"tiny_{k}": x for k, x in t.items()} for g, t in zip(grads, tiny, strict=True)
    ]


def in_torch(make, params, grads, dtype=torch.float32):
    values = {name: torch.tensor(x, dtype=dtype) for name, x in params.items()}
    optimizer = make(values.values())
    for grad in grads:
        for name, x in values.items():
            x.grad = torch.tensor(grad[name], dtype=dtype)
        optimizer.step()
    return {name: x.double().numpy() for name, x in values.items()}


def channels_last(table):
    return {name: to_channels_last(name, x).astype("float32") for name, x in table.items()}


def in_optax(transformation, params, grads):
    @jax.jit
    def step(grad, state, values):
        updates, state = transformation.update(grad, state, values)
        return optax.apply_updates(values, updates), state

    values = channels_last(params)
    state = jax.jit(transformation.init)(values)
    for grad in grads:
        values, state = step(channels_last(grad), state, values)
    return {name: from_channels_last(name, x) for name, x in values.items()}


def in_keras(optimizer, params, grads):
    values = {name: keras.Variable(x) for name, x in channels_last(params).items()}
    optimizer.build(list(values.values()))
    step = tf.function(lambda grad: optimizer.apply(grad, list(values.values())), autograph=False)
    for grad in grads:
        step([tf.constant(x) for x in channels_last(grad).values()])
    return {name: from_channels_last(name, x.numpy()) for name, x in values.items()}


class KerasSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, function):
        self.function = function

    def __call__(self, step):
        return self.function(tf.convert_to_tensor(step))


def transformer_adam(learning_rate, hidden_size, learning_rate_warmup_steps):
    def rate(step):
        step, warmup = tf.cast(step, tf.float32), learning_rate_warmup_steps
        shape = tf.minimum(1.0, step / warmup) / tf.sqrt(tf.maximum(step, warmup))
        return learning_rate * hidden_size**-0.5 * shape

    return keras.optimizers.Adam(KerasSchedule(rate), beta_1=0.9, beta_2=0.997, epsilon=1e-9)


@functools.cache
def original(name, case):
    arguments = CASES[name][case]
    if name == "transformer":
        return in_keras(transformer_adam(**arguments), *data())
    if name.startswith("keras"):
        arguments = {k: KerasSchedule(x) if x is DECAY else x for k, x in arguments.items()}
        return in_keras(ORIGINALS[name](**arguments), *data())
    if name.startswith("optax"):
        return in_optax(ORIGINALS[name](**arguments), *data())
    return in_torch(functools.partial(ORIGINALS[name], **arguments), *data())


def check(path, name, case):
    params, grads = data()
    result, expected = (
        run(path, tw.preset(name, **CASES[name][case]), params, grads),
        original(name, case),
    )
    assert error(result, expected, dict.fromkeys(params, 0)) < 1e-5
    assert error(result, expected, params) < 1e-3  # of the way travelled, however short that is


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in PRESETS for case in range(len(CASES[name]))]
)
def test_a_preset_follows_its_library(name, case):
    check("numpy", name, case)


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize("name", [name for name in PRESETS if "adafactor" in name])
@pytest.mark.sampled
def test_adafactor_follows_its_library_in_every_frameworks_layout(name, path):
    check(path, name, 0)


def test_torchs_adafactor_takes_its_eps_from_the_type():
    expected = in_torch(torch.optim.Adafactor, *data(), torch.float64)
    result = run("numpy", tw.preset("torch.adafactor"), *data(), "float64")
    assert error(result, expected, data()[0]) < 1e-12


def test_optaxs_rounding_of_its_default_b2_stays_within_1e_5():
    # optax takes 1 − 0.999^t in float32, which alone moves each of its early steps by about 1e-5.
    params, grads = data()
    expected = in_optax(optax.adamw(0.01), params, grads)
    result = run("numpy", tw.preset("optax.adamw", learning_rate=0.01), params, grads)
    for name, x in expected.items():
        np.testing.assert_allclose(result[name], x, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ORIGINALS)
def test_arguments_and_defaults_are_the_librarys_own(name):
    theirs = dict(inspect.signature(ORIGINALS[name]).parameters)
    ours = inspect.signature(PRESETS[name].__init__).parameters
    for key in theirs.keys() - {"params", "name", "kwargs", "dtype_momentum"}:
        assert ours[key].default == theirs[key].default, key
    assert hints(PRESETS[name]).keys() - theirs.keys() <= {"decoupled_weight_decay"}


def test_a_live_optimisers_settings_can_be_passed_whole():
    defaults = torch.optim.AdamW([torch.ones(1)], lr=torch.tensor(0.5)).defaults
    assert tw.preset("torch.adamw", **defaults) == tw.Recipe(tw.AdamW(0.5))
    config = keras.optimizers.Adam(0.5).get_config()
    assert tw.preset("keras.adam", **config) == tw.Recipe(tw.Adam(0.5, eps=1e-7, eps_on="raw"))


def test_the_rate_of_transformers_warm_up_to_its_end_and_beyond():
    recipe = tw.preset("transformers.adafactor", warmup_init=True)
    for t in (1, 2, 9_999, 10_000, 10_001, 10**6):
        rule = recipe.rule.with_settings(lr=recipe.rule.lr * recipe.schedule(t - 1))
        assert rule.scalars(tw.ops.host, t - 1).rate == pytest.approx(min(1e-6 * t, t**-0.5))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("torch.optim.AdamW", "torch.adamw"),
        ("torch_adamw", "torch.adamw"),
        ("PyTorch/SGD", "torch.sgd"),
        ("tf.keras.optimizers.Adam", "keras.adam"),
        ("keras-adafactor", "keras.adafactor"),
        ("transformers.optimization.Adafactor", "transformers.adafactor"),
        ("optax.contrib.schedule_free_sgd", "optax.schedule_free_sgd"),
        ("Transformer", "transformer"),
    ],
)
def test_spellings(spelling, name):
    assert tw.preset(spelling) == tw.preset(name)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("torch.adm", {}, "unknown preset 'torch.adm'; did you mean 'torch.adam'"),
        ("torch.adam", {"maximize": True}, "torch.adam: cannot honour maximize=True"),
        ("torch.adamw", {"maximize": True}, "cannot honour maximize"),
        ("torch.sgd", {"dampening": 0.1, "nesterov": True}, "nesterov needs a dampening of 0"),
        ("torch.adam", {"learning_rate": 0.1}, "no argument 'learning_rate'"),
        ("torch.adafactor", {"beta2_decay": 0.8}, r"beta2_decay must be in \(-inf, 0\)"),
        ("optax.adam", {}, "needs the argument 'learning_rate'"),
        ("optax.adam", {"learning_rate": 1, "b1": 1.5}, r"b1 must be in \[0, 1\)"),
        ("optax.schedule_free_sgd", {"warmup_steps": 5}, "cannot honour warmup_steps.*Warmup"),
        ("optax.adam", {"learning_rate": 1, "mu_dtype": jnp.float16}, "cannot honour mu_dtype"),
        ("optax.adamw", {"learning_rate": 1, "mask": {"w": False}}, "mask.*overrides"),
        ("optax.sgd", {"learning_rate": lambda step: 1}, "learning_rate must be a number or a Sch"),
        ("keras.sgd", {"clipnorm": 1.0}, "cannot honour clipnorm.*global_clipnorm"),
        ("keras.adam", {"use_ema": True, "ema_overwrite_frequency": 5}, "cannot honour ema_over"),
        ("keras.adamw", {"weight_decay": None}, "weight_decay must be"),
        ("transformers.adafactor", {"lr": 0.1}, "relative_step"),
        ("transformers.adafactor", {"relative_step": False}, "give lr"),
    ],
)
def test_refusals(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.preset(name, **arguments)
