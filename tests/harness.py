"""Runs a recipe on given gradients in any framework and on any path, from NumPy and back.

Parameters are dicts of arrays in torch's layout. They are moved to each framework's own.
"""

import contextlib
import copy
import io

import numpy as np

import talweg as tw
from talweg.engine import functional
from talweg.engine.parameters import complete, describe
from talweg.engine.plan import Plan
from talweg.ops import host
from talweg.recipe.recipe import as_recipe

PATHS = ("torch-fused", "torch-eager", "jax-jit", "jax-eager", "keras-xla", "keras-eager")
COMPILED = ("torch-fused", "jax-jit", "keras-xla")

OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
"""XLA's own settings, which conftest.py lowers. The path "jax-optimised" has them back."""

# Settings that bring all of a rule's state into play on small tensors within a few steps.
_BUSY = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "momentum": 0.9,
    "beta1": 0.8,
    "nus": (0.7, 0.9),
    "min_dim_to_factor": 4,
    "block_size": 6,
    "refresh_every": 3,
    "start_step": 2,
    "relative_damping": 1e-3,
}


def _busy(cls):
    return cls(**{key: x for key, x in _BUSY.items() if key in cls.__dataclass_fields__})


RULES = {name: _busy(cls) for name, cls in tw.Rule._members.items()}
"""One of each rule that talweg has. A new rule joins by being defined."""


def problem(shapes, steps, seed=0, scale=1.0):
    """Seeded parameters of these shapes, and a gradient for each step, all exact in float32."""
    rng = np.random.default_rng(seed)

    def draw(scale):
        values = {name: scale * rng.standard_normal(shape) for name, shape in shapes.items()}
        return {name: np.float32(x).astype("float64")[...] for name, x in values.items()}

    return draw(1.0), [draw(scale) for _ in range(steps)]


def error(result, expected, start):
    """The worst distance from `expected`, as a share of the distance that it has moved."""
    return max(
        np.linalg.norm(result[name] - x) / max(np.linalg.norm(x - start[name]), 1e-300)
        for name, x in expected.items()
    )


def run(path, recipe, params, grads, dtype="float32"):
    """The parameters after all the gradients, in float64."""
    with start(path, recipe, params, dtype) as training:
        for grad in grads:
            training.step(grad)
        return training.params()


def one_at_a_time(recipe, params, grads):
    """NumPy's result when each parameter runs alone, on the steps that give it a gradient.

    It is what a count for each parameter means, if the recipe has no schedule and no clip.
    """
    result = {}
    for name, x in params.items():
        own = [{name: grad[name]} for grad in grads if name in grad]
        # The second matrix keeps a matrix rule from warning that it has nothing to do.
        result[name] = run("numpy", recipe, {name: x, "z": np.eye(2)}, own, "float64")[name]
    return result


@contextlib.contextmanager
def start(path, recipe, params, dtype="float32", **options):
    """A run with `step(grads)`, `params()`, `stats()`, `save()` and `load(saved)`.

    `restart(params)` gives it fresh state, and keeps what it has compiled. The `options` go to
    the optimiser.
    """
    framework, _, mode = path.partition("-")
    with contextlib.ExitStack() as stack:
        if framework == "jax":
            import jax

            stack.enter_context(jax.enable_x64(dtype == "float64"))
        kind = {"numpy": _NumPy, "torch": _Torch, "jax": _Jax, "keras": _Keras}[framework]
        options |= {"compiler_options": OPTIMISED} if mode == "optimised" else {}
        yield kind(recipe, params, dtype, mode != "eager", **options)


def to_channels_last(name, x):
    flip = x.ndim > 1 and "embed" not in name
    return np.transpose(x, (*range(2, x.ndim), 1, 0)) if flip else x


def from_channels_last(name, x):
    x = np.asarray(x).astype("float64")
    flip = x.ndim > 1 and "embed" not in name
    return np.transpose(x, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))) if flip else x


class _NumPy:
    def __init__(self, recipe, params, dtype, _):
        found = [describe([k], x.shape, dtype, channels_last=False) for k, x in params.items()]
        self.plan = Plan.make(as_recipe(recipe), complete(found, None))
        self.values = {name: x.astype(dtype) for name, x in params.items()}
        self.state = functional.initial_state(host, self.plan, list(self.values.values()))

    def step(self, grads):
        values = list(self.values.values())
        with np.errstate(all="ignore"):
            given = [grads.get(name) for name in self.values]
            deltas, self.state = functional.step(host, self.plan, given, values, self.state)
        self.values = {k: x + d for (k, x), d in zip(self.values.items(), deltas, strict=True)}

    def params(self):
        return {name: np.asarray(x, "float64") for name, x in self.values.items()}

    def stats(self):
        return self.state.stats(host, self.plan)


class _Torch:
    def __init__(self, recipe, params, dtype, fused, **options):
        import torch

        self.torch, self.recipe, self.dtype = torch, recipe, dtype
        self.options = options | {"fused": fused}
        self.restart(params)

    def restart(self, params):
        tensor, dtype = self.torch.tensor, getattr(self.torch, self.dtype)
        self.values = {k: tensor(x, dtype=dtype, requires_grad=True) for k, x in params.items()}
        self.optimizer = tw.torch.Optimizer(self.values.items(), self.recipe, **self.options)
        self.stats, self.diagnostics = self.optimizer.stats, self.optimizer.diagnostics

    def step(self, grads):
        for name, x in self.values.items():
            x.grad = self.torch.tensor(grads[name], dtype=x.dtype) if name in grads else None
        self.optimizer.step()

    def params(self):
        return {name: x.detach().double().numpy().copy() for name, x in self.values.items()}

    def save(self):
        self.torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def load(self, saved):
        state = self.torch.load(io.BytesIO(saved), weights_only=True, map_location="cpu")
        self.optimizer.load_state_dict(state)


class _Jax:
    def __init__(self, recipe, params, dtype, jit, compiler_options=None, **options):
        import jax
        import optax

        self.jax, self.dtype, transformation = jax, dtype, tw.jax.optimizer(recipe, **options)
        self._init = transformation.init
        self.restart(params)

        def step(grads, state, values):
            updates, state = transformation.update(grads, state, values)
            return optax.apply_updates(values, updates), state

        self._step = jax.jit(step, compiler_options=compiler_options) if jit else step

    def restart(self, params):
        self.values = self._arrays(params)
        self.state = self._init(self.values)

    def _arrays(self, table):
        convert = self.jax.numpy.asarray
        return {name: convert(to_channels_last(name, x), self.dtype) for name, x in table.items()}

    def step(self, grads):
        given = dict.fromkeys(self.values) | self._arrays(grads)
        self.values, self.state = self._step(given, self.state, self.values)

    def params(self):
        return {name: from_channels_last(name, x) for name, x in self.values.items()}

    def stats(self):
        return tw.jax.stats(self.state)

    def diagnostics(self):
        return tw.jax.diagnostics(self.state)

    def save(self):
        return [np.array(x) for x in self.jax.tree.leaves(self.state)]

    def load(self, saved):
        arrays = map(self.jax.numpy.asarray, saved)
        self.state = self.jax.tree.unflatten(self.jax.tree.structure(self.state), arrays)


class _Keras:
    def __init__(self, recipe, params, dtype, jit, **options):
        import keras
        import tensorflow as tf

        self.tf, self.dtype = tf, dtype
        self.values = {
            name: keras.Variable(self._tensor(name, x), dtype=dtype, name=name)
            for name, x in params.items()
        }
        self.optimizer = tw.keras.Optimizer(recipe, jit_compile=jit, **options)
        self.optimizer.build(list(self.values.values()))
        self.stats, self._fresh = self.optimizer.stats, self.save()

        def apply(grads):
            self.optimizer.apply(grads, list(self.values.values()))

        self._apply = tf.function(apply, jit_compile=True) if jit else apply

    def restart(self, params):
        self.load(self._fresh)
        for name, x in params.items():
            self.values[name].assign(self._tensor(name, x))

    def diagnostics(self):
        return self.optimizer.diagnostics()

    def _tensor(self, name, x):
        return self.tf.cast(self.tf.constant(to_channels_last(name, x)), self.dtype)

    def step(self, grads):
        self._apply([self._tensor(k, grads[k]) if k in grads else None for k in self.values])

    def params(self):
        return {name: from_channels_last(name, x.numpy()) for name, x in self.values.items()}

    def save(self):
        self.optimizer.save_own_variables(store := {})
        return copy.deepcopy(store)

    def load(self, saved):
        self.optimizer.load_own_variables(saved)
