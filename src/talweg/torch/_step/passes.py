"""Passes over the weights that only add up, for the rules that need sums before they update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from talweg.engine.plan import Plan
from talweg.torch._distributed.ownership import Ownership
from talweg.torch._step.inputs import StepInputs
from talweg.torch._step.jobs import Job, Task
from talweg.torch._step.sums import Sums
from talweg.torch._step.tensors import Weights


def widths_of_totals(plan: Plan) -> list[int]:
    """For each call of `xp.totals`, the most arrays that an element-wise rule gives it."""
    calls = {entry.needs.totals for entry in plan.entries if entry.stacks and not entry.view}
    depth = max(map(len, calls), default=0)
    return [max(x[call] for x in calls if len(x) > call) for call in range(depth)]


class Passes(NamedTuple):
    """Finds the sums for the element-wise `jobs` of one step. `ready` uploads the tasks' tables."""

    jobs: Sequence[Job]
    weights: Weights
    ownership: Ownership | None
    ready: Callable[[Sequence[Task]], None]

    def find_totals(self, widths: Sequence[int], step: StepInputs) -> None:
        """Find the result of every call of `xp.totals`, and store them in `step.totals`."""
        step.totals = []
        for call, width in enumerate(widths):
            asking = [job for job in self.jobs if len(job.like.needs.totals) > call]
            sums = Sums(width, len(step.counts), of_run=False)
            step.totals.append(self.add_up(sums, step, asking))

    def add_up(self, sums: Sums, step: StepInputs, jobs: Sequence[Job]) -> np.ndarray:
        """Have these jobs add to `sums`, and total them over the shards. Every rank must call."""
        tasks = [task for job in jobs for task in job.tasks(self.weights, step, sums)]
        self.ready(tasks)
        for task in tasks:
            for staged in task.run([]):
                staged.commit()
        table, ownership = sums.read(), self.ownership
        if ownership and ownership.sharded:
            table = ownership.total(torch.from_numpy(table * ownership.shares))[0].cpu().numpy()
        return table
