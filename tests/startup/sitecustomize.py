"""Python runs this as it starts in each of the tests' processes, since conftest.py puts it on the
path. Importing a framework makes a million objects that are never garbage. By default, Python's
collector spends a third of a short process on them, while it imports and again as it exits."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
