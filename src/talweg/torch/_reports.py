"""What an optimiser tells of its run: `stats()` and `explain()`."""

from collections.abc import Sequence
from typing import Any

import torch

from talweg.engine import report, weight_scale
from talweg.ops.torch import xp
from talweg.torch._groups import Group
from talweg.torch._step.executor import Executor
from talweg.torch._step.run_slots import with_weight_scale
from talweg.torch._training import Training


def stats(training: Training, executor: Executor) -> dict[str, Any]:
    sizes = {name: weight.numel() for name, weight in executor.pruned.items()}
    counts = training.counter.settle().stats() | report.run_stats(training.counter.run)
    return counts | report.sparsity_stats(executor.nonzero.read(), sizes)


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
        weight_scale=_weight_scale(training, executor),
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


def _weight_scale(training: Training, executor: Executor) -> float:
    """The rms that an `auto_rate` follows, or 0 if there is none or it is not known.

    Before the first step it is measured here, unless the weights are sharded or have no values.
    """
    params, known = executor.params, training.counter.run.get(weight_scale.KEY)
    if known != 0 or any(x.is_meta for x in params):
        return float(known or 0)
    if executor.ownership and executor.ownership.sharded:
        return 0.0
    return with_weight_scale(executor.plan, params, training.counter.run, None)[weight_scale.KEY]
