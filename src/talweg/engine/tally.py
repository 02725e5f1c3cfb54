"""The two classes that a pickled JAX state of format 1 names, so that it can still be unpickled.

`talweg.jax.upgrade` takes it from there. Nothing else uses them.
"""

from collections import namedtuple

from talweg.engine.counters import Counters

Tally = Counters
RunState = namedtuple("RunState", ["format", "tally", "slots", "masks", "carries"])
