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
@pytest.mark.sampled
def test_a_preset_passes(test, monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(alias, name, stand_in(name))
    result = unittest.TestResult()
    alias_test.AliasTest(test).run(result)
    assert result.wasSuccessful(), "\n".join(trace for _, trace in result.errors + result.failures)


@pytest.mark.parametrize(
    "name",
    ["amsgrad", "lion", "lamb", "rmsprop", "adagrad", "ademamix", "prodigy", "schedule_free_adamw"],
)
def test_the_other_presets_take_injected_numbers(name):
    original = getattr(optax, name, None) or getattr(optax.contrib, name)

    @functools.wraps(original)
    def ours(**arguments):
        return tw.jax.optimizer(tw.preset(f"optax.{name}", **arguments))

    params, updates = jnp.linspace(-0.01, 0.02, 4), []
    for make in (original, ours):
        optimizer = optax.inject_hyperparams(make)(learning_rate=0.1)
        updates.append(jax.jit(optimizer.update)(params + 1, optimizer.init(params), params)[0])
    assert updates[1].tolist() == pytest.approx(updates[0].tolist(), rel=1e-4)


def test_an_injected_eps_root_is_never_ignored():
    optimizer, ones = optax.inject_hyperparams(stand_in("adam"))(learning_rate=0.1), jnp.ones(2)
    state = optimizer.init(ones)
    state.hyperparams["eps_root"] = jnp.float32(1e-3)
    for update in (optimizer.update, jax.jit(optimizer.update)):
        assert update(ones, state, ones)[0].tolist() == pytest.approx([-0.1 / 1.001**0.5] * 2)
