"""What talweg does where a release of JAX lacks a name. `make versions` runs the old names."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import RULES, error, problem, run

import talweg as tw
from talweg.ops.jax_versions import is_traced, varying_axes


def test_a_step_needs_no_tracer_class(monkeypatch):
    monkeypatch.delattr(jax.core, "Tracer")
    assert not any(map(is_traced, [1.0, np.ones(1), jnp.ones(1)]))
    params, grads = problem({"w": (3, 5)}, steps=4)
    expected = run("numpy", RULES["soap"], params, grads, "float64")
    assert error(run("jax-jit", RULES["soap"], params, grads, "float64"), expected, params) < 1e-8
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(tw.jax.stats)(tw.jax.optimizer(tw.SGD()).init(jnp.ones(2)))


def test_types_that_do_not_say_what_varies_are_refused_only_under_shard_map():
    assert varying_axes(object()) == frozenset()
    spec, mesh = jax.sharding.PartitionSpec(), jax.make_mesh((1,), ("data",))
    mapped = jax.shard_map(lambda: varying_axes(object()), mesh=mesh, in_specs=(), out_specs=spec)
    with pytest.raises(RuntimeError, match=re.escape(f"JAX {jax.__version__}")):
        jax.jit(mapped)()
