"""Advances the slots of the whole run, which torch keeps on the host beside the counters."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from talweg.engine import phases, weight_scale
from talweg.engine.plan import Plan
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch._distributed.ownership import Ownership
from talweg.torch._step.inputs import Inputs, StepInputs
from talweg.torch._step.state import InPlaceState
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


def advance_run(
    plan: Plan, weights: Weights, state: InPlaceState, step: StepInputs, ownership: Ownership | None
) -> State:
    """The run's slots after this step. It writes nothing, and waits for the device."""

    def inputs_of(index: int) -> Inputs:
        return step.of_one(index, plan.entries[index].route, weights["param"][index].device)

    def summands(indices: Sequence[int]) -> Iterator[State]:
        for index in indices:
            if (grad := weights["grad"][index]) is None:
                continue
            entry, (rule, c, verdict, *_) = plan.entries[index], inputs_of(index)
            grad = verdict.clip(xp, grad, entry.dtype)
            param = xp.astype(weights["param"][index], entry.dtype)
            slots = {} if entry.view else state.slots(index)
            table = rule.summands(xp, grad, param, slots, c)
            share = ownership.shares[index] if ownership else 1
            yield {name: share * x.sum().to(device) for name, x in table.items()}

    run, device = dict(step.run), weights["param"][0].device
    for sharers in plan.run_sharers:
        rule, c = inputs_of(sharers[0])[:2]
        sums = phases.add_up(xp, rule, summands(sharers), xp.widest_float(weights["param"][0]))
        totals = ownership.total(*sums.values()) if ownership else sums.values()
        run |= phases.advance_run(host, rule, dict(zip(sums, map(float, totals), strict=True)), c)
    applied = step.verdict.ok is None or step.verdict.ok
    return {key: float(x) for key, x in run.items()} if applied else step.run
