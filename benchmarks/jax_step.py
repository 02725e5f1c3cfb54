"""talweg's step in JAX beside optax's, under jit; and Shampoo's compile time against depth."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import talweg as tw
from benchmarks import shapes
from benchmarks.timing import at_most, interleave, show


def arrays(named: shapes.Shapes, seed: int) -> dict[str, jax.Array]:
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.standard_normal(s, "float32")) for name, s in named.items()}


def jitted(optimizer: optax.GradientTransformation) -> jax.stages.Wrapped:
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def stepper(optimizer: optax.GradientTransformation, named: shapes.Shapes) -> Callable[[], None]:
    params, grads = arrays(named, 0), arrays(named, 1)
    step, run = jitted(optimizer), [params, optimizer.init(params)]

    def call() -> None:
        run[:] = step(*run, grads)
        next(iter(run[0].values())).block_until_ready()

    return call


def race(contestants: dict[str, optax.GradientTransformation], named: shapes.Shapes) -> list[float]:
    """Milliseconds a step, as the mean over both orders: what is compiled first runs faster."""
    ms = dict.fromkeys(contestants, 0.0)
    for order in (list(contestants), list(contestants)[::-1]):
        steppers = {name: stepper(contestants[name], named) for name in order}
        for name, median in interleave(steppers, calls=1 if named is shapes.LARGE else 5).items():
            ms[name] += median / 2
    return list(ms.values())


def adamw() -> None:
    contestants = {
        "optax": optax.adamw(1e-3, weight_decay=0.01),
        "talweg": tw.jax.optimizer(tw.AdamW(1e-3, weight_decay=0.01)),
    }
    rows = []
    for title, named in shapes.SETS.items():
        theirs, ours = race(contestants, named)
        rows.append([title, theirs, ours, at_most(ours / theirs, 1.05)])
    show("AdamW under jit, ms per step", ["parameters", *contestants, "ratio"], rows)


def guard() -> None:
    """What the guard and its warning cost, on the set where a fixed cost shows most."""
    recipe, clip = tw.Recipe(tw.AdamW(), clip=tw.Clip(1.0)), optax.clip_by_global_norm(1.0)
    contestants = {
        "optax, clip": optax.chain(clip, optax.adamw(1e-3, weight_decay=0.01)),
        "talweg, clip and guard, warn=False": tw.jax.optimizer(recipe, warn=False),
        "talweg, clip and guard": tw.jax.optimizer(recipe),
    }
    rows = zip(contestants, race(contestants, shapes.SETS["1M in 52"]), strict=True)
    show("Clipped AdamW on 1M in 52", ["optimiser", "ms per step"], rows)


def compile_time() -> None:
    rows = []
    for layers in (2, 8, 32):
        params, optimizer = arrays(shapes.matrices(64, layers), 0), tw.jax.optimizer(tw.Shampoo())
        state, start = optimizer.init(params), time.perf_counter()
        jitted(optimizer).lower(params, state, params).compile()
        rows.append([layers, len(params), time.perf_counter() - start])
    show("Shampoo on four shapes of matrix", ["layers", "tensors", "seconds to compile"], rows)


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    adamw()
    guard()
    compile_time()
