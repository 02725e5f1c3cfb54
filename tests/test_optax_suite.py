"""optax's own tests of its optimisers, as installed, with the `optax.*` presets standing in."""

import functools
import unittest

import jax
import jax.numpy as jnp
import optax
import pytest
from optax._src import alias, alias_test

import talweg as tw

NAMES = ("adam", "adamw", "sgd", "adafactor")


def stand_in(name):
    """It has the original's signature, which `inject_hyperparams` reads."""

    @functools.wraps(getattr(alias, name))
    def factory(**arguments):
        return tw.jax.optimizer(tw.preset(f"optax.{name}", **arguments))

    return factory


def applicable():
    """The tests of the four optimisers on real types, apart from that of narrower state."""
    for test in unittest.TestLoader().getTestCaseNames(alias_test.AliasTest):
        arguments = alias_test.AliasTest(test).id().partition(test.rstrip("0123456789"))[2]
        ours = any(f"opt_name={name!r}" in arguments for name in NAMES)
        if ours and "complex" not in arguments and "explicit_dtype" not in test:
            yield test


TESTS = list(applicable())


def test_the_suite_was_found():
    assert len(TESTS) >= 10 * len(NAMES)


@pytest.mark.parametrize("test", TESTS)
def test_a_preset_passes(test, monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(alias, name, stand_in(name))
    result = unittest.TestResult()
    alias_test.AliasTest(test).run(result)
    assert result.wasSuccessful(), "\n".join(trace for _, trace in result.errors + result.failures)


def test_an_injected_eps_root_is_never_ignored():
    optimizer, ones = optax.inject_hyperparams(stand_in("adam"))(learning_rate=0.1), jnp.ones(2)
    state = optimizer.init(ones)
    state.hyperparams["eps_root"] = jnp.float32(1e-3)
    with pytest.raises(ValueError, match="cannot honour eps_root"):
        optimizer.update(ones, state, ones)
    assert jnp.isnan(jax.jit(optimizer.update)(ones, state, ones)[0]).all()
