"""Which optimiser trains this fastest on my machine?"""

from talweg._extras import needs

with needs("race"):
    from talweg.race.workload import Workload

__all__ = ["Workload"]
