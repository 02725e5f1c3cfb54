"""Runs a recipe on given gradients in any framework and on any path, from NumPy and back.

A path is "numpy", or a framework with a mode, such as "torch-fused" or "jax-eager". Parameters are
dicts of arrays in torch's layout. They are moved to each framework's own.
"""

import contextlib
import copy
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

import talweg as tw
from talweg.engine import averages, functional
from talweg.engine.parameters import complete, describe
from talweg.engine.plan import Plan
from talweg.layout import Shape
from talweg.ops import Array, host
from talweg.recipe.recipe import Recipe, as_recipe
from talweg.rules.base import TO_AVERAGE, Rule

Table: TypeAlias = dict[str, Array]

# XLA's own settings, for the path "jax-optimised" of a test suite that has lowered them.
_OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


def problem(
    shapes: Mapping[str, Shape], steps: int, seed: int = 0, scale: float = 1.0
) -> tuple[Table, list[Table]]:
    """Seeded parameters of these shapes, and a gradient for each step, all exact in float32."""
    rng = np.random.default_rng(seed)

    def draw(scale: float) -> Table:
        values = {name: scale * rng.standard_normal(shape) for name, shape in shapes.items()}
        return {name: np.asarray(x, "float32").astype("float64") for name, x in values.items()}

    return draw(1.0), [draw(scale) for _ in range(steps)]


def error(result: Table, expected: Table, start: Table) -> float:
    """The worst distance from `expected`, as a share of the distance that it has moved."""
    return max(
        float(
            np.linalg.norm(result[name] - x) / np.maximum(np.linalg.norm(x - start[name]), 1e-300)
        )
        for name, x in expected.items()
    )


def run(
    path: str, recipe: Recipe | Rule, params: Table, grads: Iterable[Table], dtype: str = "float32"
) -> Table:
    """The parameters after all the gradients, in float64."""
    with start(path, recipe, params, dtype) as training:
        for grad in grads:
            training.step(grad)
        return training.params()


@contextlib.contextmanager
def start(
    path: str, recipe: Recipe | Rule, params: Table, dtype: str = "float32", **options: Any
) -> Iterator[Any]:
    """A run with `step(grads)`, `params()`, `averaged()`, `stats()`, `save()` and `load(saved)`.

    `restart(params)` gives it fresh state, and keeps what it has compiled. The `options` go to
    the optimiser.
    """
    framework, _, mode = path.partition("-")
    with contextlib.ExitStack() as stack:
        if framework == "jax":
            import jax

            stack.enter_context(jax.enable_x64(dtype == "float64"))
        kind = {"numpy": _NumPy, "torch": _Torch, "jax": _Jax, "keras": _Keras}[framework]
        if mode == "optimised":
            emitters = (
                {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
            )
            options["compiler_options"] = _OPTIMISED | emitters
        yield kind(as_recipe(recipe), params, dtype, mode != "eager", **options)


def to_channels_last(name: str, x: Array) -> Array:
    flip = x.ndim > 1 and "embed" not in name
    return np.transpose(x, (*range(2, x.ndim), 1, 0)) if flip else x


def from_channels_last(name: str, x: Array) -> Array:
    x = np.asarray(x).astype("float64")
    flip = x.ndim > 1 and "embed" not in name
    return np.transpose(x, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))) if flip else x


class _NumPy:
    def __init__(self, recipe: Recipe, params: Table, dtype: str, _: bool) -> None:
        found = [describe([k], x.shape, dtype, channels_last=False) for k, x in params.items()]
        self.plan = Plan.make(recipe, complete(found, None))
        self.values = {name: x.astype(dtype) for name, x in params.items()}
        self.state = functional.initial_state(host, self.plan, list(self.values.values()))

    def step(self, grads: Table) -> None:
        values = list(self.values.values())
        with np.errstate(all="ignore"):
            given = [grads.get(name) for name in self.values]
            deltas, self.state = functional.step(host, self.plan, given, values, self.state)
        self.values = {k: x + d for (k, x), d in zip(self.values.items(), deltas, strict=True)}

    def params(self) -> Table:
        return {name: np.asarray(x, "float64") for name, x in self.values.items()}

    def stats(self) -> dict[str, Any]:
        return self.state.stats(host, self.plan)

    def averaged(self) -> Table:
        rows = zip(self.plan.entries, self.state.arrays, self.state.counts, strict=True)
        found = {}
        for entry, arrays, count in rows:
            arrays = arrays | {TO_AVERAGE: averages.offset_of(host, entry, arrays)}
            found[entry.name] = averages.averaged(host, self.values[entry.name], count, arrays)
        return found


class _Torch:
    def __init__(
        self, recipe: Recipe, params: Table, dtype: str, fused: bool, **options: Any
    ) -> None:
        import torch

        self.torch, self.recipe, self.dtype = torch, recipe, dtype
        self.options: Any = options | {"fused": fused}
        self.restart(params)

    def restart(self, params: Table) -> None:
        tensor, dtype = self.torch.tensor, getattr(self.torch, self.dtype)
        self.values = {k: tensor(x, dtype=dtype, requires_grad=True) for k, x in params.items()}
        self.optimizer = tw.torch.Optimizer(self.values.items(), self.recipe, **self.options)
        self.stats, self.diagnostics = self.optimizer.stats, self.optimizer.diagnostics

    def step(self, grads: Table) -> None:
        for name, x in self.values.items():
            x.grad = self.torch.tensor(grads[name], dtype=x.dtype) if name in grads else None
        self.optimizer.step()

    def params(self) -> Table:
        return {name: x.detach().double().numpy().copy() for name, x in self.values.items()}

    def averaged(self) -> Table:
        with self.optimizer.averaged():
            return self.params()

    def save(self) -> Any:
        self.torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def load(self, saved: Any) -> None:
        state = self.torch.load(io.BytesIO(saved), weights_only=True, map_location="cpu")
        self.optimizer.load_state_dict(state)


class _Jax:
    def __init__(
        self,
        recipe: Recipe,
        params: Table,
        dtype: str,
        jit: bool,
        compiler_options: Any = None,
        **options: Any,
    ) -> None:
        import jax
        import optax

        self.jax, self.dtype, transformation = jax, dtype, tw.jax.optimizer(recipe, **options)
        self._init = transformation.init
        self.restart(params)

        def step(grads: Table, state: Any, values: Table) -> tuple[Table, Any]:
            updates, state = transformation.update(grads, state, values)
            return optax.apply_updates(values, updates), state

        self._step = jax.jit(step, compiler_options=compiler_options) if jit else step

    def restart(self, params: Table) -> None:
        self.values = self._arrays(params)
        self.state = self._init(self.values)

    def _arrays(self, table: Table) -> Table:
        convert = self.jax.numpy.asarray
        return {name: convert(to_channels_last(name, x), self.dtype) for name, x in table.items()}

    def step(self, grads: Table) -> None:
        given = dict.fromkeys(self.values) | self._arrays(grads)
        self.values, self.state = self._step(given, self.state, self.values)

    def params(self) -> Table:
        return {name: from_channels_last(name, x) for name, x in self.values.items()}

    def stats(self) -> dict[str, Any]:
        return tw.jax.stats(self.state)

    def diagnostics(self) -> Any:
        return tw.jax.diagnostics(self.state)

    def averaged(self) -> Table:
        found = tw.jax.averaged(self.state, self.values)
        return {name: from_channels_last(name, x) for name, x in found.items()}

    def save(self) -> Any:
        return [np.array(x) for x in self.jax.tree.leaves(self.state)]

    def load(self, saved: Any) -> None:
        arrays = map(self.jax.numpy.asarray, saved)
        self.state = self.jax.tree.unflatten(self.jax.tree.structure(self.state), arrays)


class _Keras:
    def __init__(
        self, recipe: Recipe, params: Table, dtype: str, jit: bool, **options: Any
    ) -> None:
        import keras

        self.keras, self.dtype = keras, dtype
        self.values = {
            name: keras.Variable(self._tensor(name, x), dtype=dtype, name=name)
            for name, x in params.items()
        }
        self.optimizer = tw.keras.Optimizer(recipe, jit_compile=jit, **options)
        self.optimizer.build(list(self.values.values()))
        self.stats, self._fresh = self.optimizer.stats, self.save()

        def apply(grads: list[Array]) -> None:
            self.optimizer.apply(grads, list(self.values.values()))

        self._apply = apply
        if jit and keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            self._apply = tf.function(apply, jit_compile=True)

    def restart(self, params: Table) -> None:
        self.load(self._fresh)
        for name, x in params.items():
            self.values[name].assign(self._tensor(name, x))

    def diagnostics(self) -> Any:
        return self.optimizer.diagnostics()

    def _tensor(self, name: str, x: Array) -> Array:
        return self.keras.ops.cast(
            self.keras.ops.convert_to_tensor(to_channels_last(name, x)), self.dtype
        )

    def step(self, grads: Table) -> None:
        self._apply([self._tensor(k, grads[k]) if k in grads else None for k in self.values])

    def params(self) -> Table:
        return {name: from_channels_last(name, x.numpy()) for name, x in self.values.items()}

    def averaged(self) -> Table:
        with self.optimizer.averaged():
            return self.params()

    def save(self) -> Any:
        store: dict[str, Any] = {}
        self.optimizer.save_own_variables(store)
        return copy.deepcopy(store)

    def load(self, saved: Any) -> None:
        self.optimizer.load_own_variables(saved)
