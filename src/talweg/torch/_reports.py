"""What an optimiser tells of its run: `stats()` and `explain()`."""

from collections.abc import Sequence
from typing import Any

import torch

from talweg.engine import report
from talweg.ops.torch import xp
from talweg.torch._groups import Group
from talweg.torch._step.executor import Executor
from talweg.torch._training import Training


def stats(training: Training, executor: Executor) -> dict[str, Any]:
    sizes = {name: weight.numel() for name, weight in executor.pruned.items()}
    return training.counter.settle().stats() | report.sparsity_stats(executor.nonzero.read(), sizes)


@torch.no_grad()
def explain(training: Training, executor: Executor, groups: Sequence[Group]) -> report.Explanation:
    rules, routes = training.rules, [entry.route for entry in executor.plan.entries]
    unscheduled = rules.anew(rules.base_lr)
    unscheduled.read([group | {"lr": group.get("initial_lr", group["lr"])} for group in groups])
    moment = report.Moment(
        training.recipe,
        training.counter.settle().step,
        executor.state.counts.tolist(),
        list(map(rules.rule, routes)),
        base_rules=list(map(unscheduled.rule, routes)),
    )
    return report.explain(
        executor.plan.entries,
        executor.paths(rules.rule, training.counter),
        map(xp.on_accelerator, executor.params),
        executor.nonzero.read(),
        moment,
        executor.held_bytes(),
        sum(executor.workspace.sizes.values()),
    )
