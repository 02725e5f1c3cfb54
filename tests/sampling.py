"""Runs a third of each costly grid of cases, unless pytest is given --everything.

Nearly all of the suite's time goes to compiling, once for each rule on each path. A test that is
marked `sampled` keeps a diagonal of its grid. Where it has several arguments, each value of each
still occurs. Tests take different diagonals, so that they fill each other's gaps.
"""

import zlib
from collections import defaultdict

STRIDE = 3


def left_out(items):
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and hasattr(item, "callspec"):
            grids[item.nodeid.partition("[")[0]].append(item)
    return {item for name, grid in grids.items() for item in set(grid) - _sample(name, grid)}


def _sample(name, grid):
    arguments = list(grid[0].callspec.params)
    values = {key: list(dict.fromkeys(_value(item, key) for item in grid)) for key in arguments}

    def diagonal(item):
        return sum(values[key].index(_value(item, key)) for key in arguments)

    kept = {item for item in grid if diagonal(item) % STRIDE == zlib.crc32(name.encode()) % STRIDE}
    for key in arguments if arguments[1:] else ():
        for item in grid:
            if all(_value(item, key) != _value(other, key) for other in kept):
                kept.add(item)
    return kept


def _value(item, key):
    return repr(item.callspec.params[key])
