"""What the JAX tests share."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import problem

import talweg as tw

SHAPES = {"w": (6, 12), "b": (6,)}
RAMP = tw.Prune(tw.schedules.SparsityRamp(final=0.5, end=6), every=2)

# Nearly all of these tests' time goes to the compiler.
_QUICK_COMPILER = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):  # later compilers have only the slower emitters
    _QUICK_COMPILER["xla_cpu_use_fusion_emitters"] = False
QUICK_FLAGS = " ".join(f"--{key}={str(x).lower()}" for key, x in _QUICK_COMPILER.items())
quick_jit = partial(jax.jit, compiler_options=_QUICK_COMPILER)


def arrays(shapes=SHAPES, steps=4, dtype="float32"):
    """Seeded parameters, and a gradient for each step."""
    return jax.tree.map(lambda x: jnp.asarray(x.astype(dtype)), problem(shapes, steps))


def stepper(optimizer):
    """`step(params, state, grads) -> (params, state)`."""

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def advance(step, params, state, grads):
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


def train(optimizer, params, grads, jit=True):
    if isinstance(optimizer, tw.Recipe | tw.Rule):
        optimizer = tw.jax.optimizer(optimizer)
    step = quick_jit(stepper(optimizer)) if jit else stepper(optimizer)
    return advance(step, params, optimizer.init(params), grads)


def assert_close(result, expected, tolerance=1e-6):
    check = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(lambda a, b: check(np.float64(a), np.float64(b)), result, expected)


def bits(tree):
    """Equal only for trees of the same structure, types and bits."""
    return jax.tree.map(lambda x: (str(x.dtype), x.shape, np.asarray(x).tobytes()), tree)


def run_script(name, *arguments, quick=False):
    """The output of a script of these tests, from a process of its own."""
    done = subprocess.run(
        [sys.executable, str(Path(__file__).with_name(name)), *map(str, arguments)],
        env=os.environ | {"XLA_FLAGS": QUICK_FLAGS if quick else ""},
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
