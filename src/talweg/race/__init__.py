"""Which optimiser trains this fastest on my machine?"""

from talweg._extras import needs

with needs("race"):
    from talweg.race.api import race
    from talweg.race.figures import plot, plot_samples
    from talweg.race.results import Result, Run, Standing
    from talweg.race.tables import report
    from talweg.race.verdict import Verdict
    from talweg.race.workload import Workload

__all__ = [
    "Result",
    "Run",
    "Standing",
    "Verdict",
    "Workload",
    "plot",
    "plot_samples",
    "race",
    "report",
]
