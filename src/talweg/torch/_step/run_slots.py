"""Advances the slots of the whole run, which torch keeps on the host beside the counters."""

import operator
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from talweg.engine import phases, weight_scale
from talweg.engine.plan import Entry, Plan
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch._distributed.ownership import Ownership
from talweg.torch._step.inputs import StepInputs
from talweg.torch._step.passes import Passes
from talweg.torch._step.sums import Sums
from talweg.torch._step.tensors import Weights


def with_weight_scale(
    plan: Plan, params: Sequence[Tensor], run: State, ownership: Ownership | None
) -> State:
    """The run's slots with the scale that an `auto_rate` follows, which is measured only once."""
    if run.get(weight_scale.KEY) != 0:
        return run
    parameters = plan.parameters
    squares = weight_scale.hidden_squares(xp, parameters, params)
    if ownership and squares:
        shares = [ownership.shares[i] for i, p in enumerate(parameters) if p.role == "hidden"]
        squares = ownership.total(*map(operator.mul, map(float, squares), shares)).tolist()
    scale = weight_scale.from_squares(host, parameters, [np.float64(float(x)) for x in squares])
    return run | {weight_scale.KEY: float(scale)}


def advance_run(plan: Plan, weights: Weights, step: StepInputs, passes: Passes) -> State:
    """The run's slots after this step. It writes nothing."""
    entries, run = plan.entries, dict(step.run)
    for sharers in plan.run_sharers:
        first = entries[sharers.indices[0]]
        rule, c = step.of_run(sharers, first.route)
        totals = dict.fromkeys(rule.run_slots(), 0.0)
        if names := first.needs.summands:
            sums, members = Sums(len(names), len(entries), of_run=True), set(sharers.indices)
            for index in sharers.indices:
                if entries[index].view and weights["grad"][index] is not None:
                    sums.add(index, _summands_of_matrix(entries[index], index, weights, step))
            table = passes.add_up(sums, step, [x for x in passes.jobs if x.indices[0] in members])
            totals |= zip(names, table.sum(1).tolist(), strict=True)
        run |= phases.advance_run(host, rule, totals, c)
    applied = step.verdict.ok is None or step.verdict.ok
    return {key: float(x) for key, x in run.items()} if applied else step.run


def _summands_of_matrix(
    entry: Entry, index: int, weights: Weights, step: StepInputs
) -> list[Tensor]:
    """The summands of this rank's shard of a matrix, which no job has: jobs take whole blocks."""
    grad, param = weights["grad"][index], weights["param"][index]
    rule, c, verdict, *_ = step.of_one(index, entry.route, param.device)
    grad, param = verdict.clip(xp, grad, entry.dtype), xp.astype(param, entry.dtype)
    return list(rule.summands(xp, grad, param, {}, c).values())
