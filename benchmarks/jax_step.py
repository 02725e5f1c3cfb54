"""talweg's step in JAX beside optax's, under jit; and the matrix rules' memory and compile time."""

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


def compiled(rule: tw.Rule, named: shapes.Shapes) -> jax.stages.Compiled:
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in named.items()}
    optimizer = tw.jax.optimizer(rule)
    return jitted(optimizer).lower(params, jax.eval_shape(optimizer.init, params), params).compile()


def temporaries() -> None:
    """By XLA's own plan of a step that writes over its parameters and state."""
    rows = []
    for rule, target in ((tw.Muon(), 60), (tw.SOAP(), 200), (tw.Shampoo(), 200)):
        size = compiled(rule, shapes.matrices(256, 13)).memory_analysis().temp_size_in_bytes
        rows.append([type(rule).__name__, at_most(size / 2**20, target)])
    show("Temporaries of a step on 10M weights in 52 matrices", ["rule", "MiB"], rows)


def compile_time() -> None:
    cases = [(f"Shampoo, {n} layers", tw.Shampoo(), shapes.matrices(64, n)) for n in (2, 8, 32)]
    rows = []
    for title, rule, named in [*cases, ("SOAP, ResNet-50 at quarter width", tw.SOAP(), resnet(16))]:
        start = time.perf_counter()
        compiled(rule, named)
        rows.append([title, len(named), time.perf_counter() - start])
    show("Compiling a step", ["rule and model", "tensors", "seconds"], rows)


def resnet(width: int) -> shapes.Shapes:
    """ResNet-50, whose full width is 64, in Flax's layout."""
    kernels, channels = {"stem": (7, 7, 3, width)}, width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner = width * 2**stage
        kernels[f"stage{stage}/shortcut"] = (1, 1, channels, 4 * inner)
        for block in range(blocks):
            layers = (1, 1, channels, inner), (3, 3, inner, inner), (1, 1, inner, 4 * inner)
            kernels |= {f"stage{stage}/block{block}/conv{i}": x for i, x in enumerate(layers)}
            channels = 4 * inner
    named: shapes.Shapes = {"head/kernel": (channels, 1000), "head/bias": (1000,)}
    for name, shape in kernels.items():
        named |= {f"{name}/kernel": shape, f"{name}/scale": shape[-1:], f"{name}/bias": shape[-1:]}
    return named


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    adamw()
    guard()
    temporaries()
    compile_time()
