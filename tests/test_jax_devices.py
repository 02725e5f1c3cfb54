"""JAX on two, three and four devices. The checks are in jax_devices.py."""

import json

from jax_devices import CHECKS
from jax_helpers import run_script


def test_replicas_and_meshes():
    failures = json.loads(run_script("jax_devices.py", quick=True))
    assert list(failures) == list(CHECKS)
    report = "\n".join(f"{name}:\n{trace}" for name, trace in failures.items() if trace)
    assert not report, report
