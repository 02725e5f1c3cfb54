"""JAX on two, three and four devices. The checks are in jax_devices.py."""

import json

import pytest
from jax_devices import CHECKS
from jax_helpers import run_script


@pytest.fixture(scope="module")
def failures():
    return json.loads(run_script("jax_devices.py", quick=True))


@pytest.mark.parametrize("name", CHECKS)
def test_replicas_and_meshes(name, failures):
    assert failures[name] is None, failures[name]
