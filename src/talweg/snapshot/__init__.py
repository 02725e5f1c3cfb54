"""A run's state in a form that no framework owns, and how it gets into another optimiser.

A driver describes each parameter with a `Record`. To export, it hands its arrays to `capture`. To
import, it makes a `Transfer`, which checks everything first and then gives the arrays one by one.
"""

from talweg.snapshot.contents import Snapshot
from talweg.snapshot.report import ImportReport

__all__ = ["ImportReport", "Snapshot"]
