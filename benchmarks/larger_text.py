"""The text workload made longer and wider, to see whether `auto` stays ahead as a run grows.

    talweg race auto --workload benchmarks/larger_text.py:long --steps 3000 --share 0.8 --seeds 3
    talweg race auto --workload benchmarks/larger_text.py:wide --steps 300 --share 0.6 --seeds 3

Each baseline is the best of a few runs with seed 0, which started from the text workload's own.
"""

from dataclasses import replace

from talweg import AdamW
from talweg.race import Workload
from talweg.race.text import text


def long() -> Workload:
    return replace(text(), name="long text", baseline=AdamW(6e-3, (0.88, 0.98), weight_decay=0.1))


def wide() -> Workload:
    baseline = AdamW(3.5e-3, (0.75, 0.9), weight_decay=0.02)
    return replace(text(width=256), name="wide text", baseline=baseline)
