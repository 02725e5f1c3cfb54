"""A Keras model with a layer for every rule, and the same training run in NumPy float64."""

import contextlib

import keras
import numpy as np
from harness import RULES, error, start

import talweg as tw

WIDTH = 6  # square layers keep the statistics of full rank, so SOAP's bases are unambiguous
SCHEDULE = tw.schedules.Cosine(steps=12, warmup=0)
RAMP = tw.Prune(tw.schedules.SparsityRamp(final=0.5, begin=1, end=4), every=2, include="*kernel")


def recipe(rules=RULES, **changes):
    """Each rule on the layer of its name, with a schedule, clipping that bites, and a ramp."""
    overrides = {f"*by_{name}/*": RULES[name] for name in rules}
    settings = {"schedule": SCHEDULE, "clip": tw.Clip(0.3), "prune": RAMP, "overrides": overrides}
    return tw.Recipe(tw.SGD(lr=0.01), **settings | changes)


@keras.saving.register_keras_serializable(package="tests")
class Branches(keras.Model):
    """A subclassed model: one dense layer for each name, side by side."""

    def __init__(self, names, **options):
        super().__init__(**options)
        self.names = tuple(names)
        self.branches = [keras.layers.Dense(WIDTH, name=f"by_{name}") for name in names]

    def call(self, x):
        return keras.ops.concatenate([branch(x) for branch in self.branches], axis=-1)

    def get_config(self):
        return {**super().get_config(), "names": self.names}


def model(rules=RULES, optimizer=None, **compiling):
    made = Branches(list(rules))
    made(np.zeros((1, WIDTH), keras.config.floatx()))
    made.set_weights([x.T for x in first_weights(rules).values()])
    if optimizer is not None:
        made.compile(optimizer, "mse", **compiling)
    return made


def stack(recipe, frozen=(), scaled=False, **options):
    """Three layers of one shape, which Keras numbers: neither names nor shapes tell them apart."""
    layers = [keras.layers.Dense(WIDTH, trainable=index not in frozen) for index in range(3)]
    made = keras.Sequential([keras.Input((WIDTH,)), *layers])
    made.set_weights([x.T for x in first_weights("abc").values()])
    optimizer = tw.keras.Optimizer(recipe, jit_compile=False, **options)
    if scaled:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 4.0, dynamic_growth_steps=2)
    made.compile(optimizer, "mse", run_eagerly=True)
    return made


def misread(optimizer=None):
    """A model whose names hid three things from release 0.1.0: slopes, an axis order and a head."""
    layers = [
        keras.layers.Conv1DTranspose(3, 2, name="up"),
        keras.layers.PReLU(name="p_re_lu"),
        keras.layers.Conv1D(4, 3, name="mix"),
        keras.layers.Conv1D(2, 1, name="paint"),
    ]
    made, rng = (
        keras.Sequential([keras.Input((4, 4)), *layers], name="net"),
        np.random.default_rng(0),
    )
    made.set_weights([_draw(rng, x.shape) for x in made.weights])
    if optimizer is not None:
        made.compile(optimizer(made), "mse", run_eagerly=True)
    return made


MISREAD_RECIPE = tw.Recipe(tw.Muon(), prune=tw.Prune(0.5))


def nudge(trained, steps=2):
    """Steps on the trainable weights, with gradients that depend on each weight alone."""
    variables = trained.trainable_variables
    for _ in range(steps):
        trained.optimizer.apply([np.cos(3 * x) for x in snapshot(variables)], variables)


def first_weights(rules=RULES):
    rng, shapes = np.random.default_rng(0), {"kernel": (WIDTH, WIDTH), "bias": (WIDTH,)}
    return {f"by_{name}.{key}": _draw(rng, shapes[key]) for name in rules for key in shapes}


def batches(count, rules=RULES, size=12):
    rng = np.random.default_rng(1)
    shapes = (size, WIDTH), (size, WIDTH * len(rules))
    dtype = keras.config.floatx()
    return [tuple(_draw(rng, shape).astype(dtype) for shape in shapes) for _ in range(count)]


def fit(trained, data, **options):
    x, y = map(np.concatenate, zip(*data, strict=True))
    options.setdefault("batch_size", len(data[0][0]))
    return trained.fit(x, y, shuffle=False, verbose=0, **options)


def mse(trained, batch):
    difference = trained(batch[0]) - batch[1]
    return keras.ops.mean(difference * difference)


def tape_step(trained, batch):
    """One step of a custom TensorFlow loop."""
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = mse(trained, batch) / tf.distribute.get_strategy().num_replicas_in_sync
    trained.optimizer.apply(tape.gradient(loss, trained.weights), trained.weights)


def loss_and_gradient(params, batch):
    """Of the mean squared error, in closed form."""
    x, y = (np.float64(part) for part in batch)
    layers = [name.removesuffix(".kernel") for name in params if name.endswith(".kernel")]
    loss, grads = 0.0, {}
    for layer, target in zip(layers, np.split(y, len(layers), axis=1), strict=True):
        residual = x @ params[f"{layer}.kernel"].T + params[f"{layer}.bias"] - target
        loss += np.sum(residual**2) / y.size
        grads[f"{layer}.kernel"] = 2 * residual.T @ x / y.size
        grads[f"{layer}.bias"] = 2 * residual.sum(0) / y.size
    return loss, grads


def norm(grads):
    return np.sqrt(sum(np.sum(x**2) for x in grads.values()))


def expected(run, data, rules=RULES, absent_at_first=None):
    """The weights after NumPy has run the recipe on these batches. A layer may miss the first."""
    with start("numpy", run, first_weights(rules), "float64") as training:
        for index, batch in enumerate(data):
            grads = loss_and_gradient(training.params(), batch)[1]
            absent = None if index else absent_at_first
            training.step({k: x for k, x in grads.items() if k.partition(".")[0] != absent})
        return training.params()


def weights(trained):
    values = (np.float64(x).T for x in trained.get_weights())
    return dict(zip(first_weights(trained.names), values, strict=True))


def assert_trained(trained, wanted, tolerance):
    """Each weight's distance from `wanted` is that share of its way, and its zeros are exact."""
    found = weights(trained)
    assert error(found, wanted, first_weights(trained.names)) < tolerance
    for name, x in wanted.items():
        np.testing.assert_array_equal(found[name] == 0, x == 0, err_msg=name)


def snapshot(variables):
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def assert_identical(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert a.dtype == b.dtype
        assert a.tobytes() == b.tobytes()


@contextlib.contextmanager
def policy(name):
    """Keras' global types, which are put back afterwards."""
    keras.config.set_dtype_policy(name)
    keras.config.set_floatx("float64" if name == "float64" else "float32")
    try:
        yield
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


def _draw(rng, shape):
    return np.float32(rng.standard_normal(shape)).astype("float64")
