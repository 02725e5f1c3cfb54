"""talweg's schedules on torch's own optimisers."""

import io

import pytest
import torch
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, SequentialLR

import talweg as tw
from talweg.schedules import Cosine, Warmup


def sgd():
    groups = [{"params": [torch.ones(1)], "lr": lr} for lr in (0.5, torch.tensor(2.0))]
    return torch.optim.SGD(groups)


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen += [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def test_cosine_is_torchs():
    ours, theirs = tw.torch.Scheduler(sgd(), Cosine(10)), CosineAnnealingLR(sgd(), 10)
    assert rates(ours, 11) == pytest.approx(rates(theirs, 11), abs=1e-6)


def test_state_loads_with_weights_only_and_restores_the_rates():
    first, second = (tw.torch.Scheduler(sgd(), Cosine(10, warmup=2)) for _ in range(2))
    rates(first, 4)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert rates(second, 6) == rates(first, 6)


def test_it_takes_its_turn_among_torchs_schedulers():
    optimizer = sgd()
    parts = [ConstantLR(optimizer, 0.5), tw.torch.Scheduler(optimizer, Warmup(2))]
    assert rates(SequentialLR(optimizer, parts, [2]), 5)[::2] == [0.25, 0.25, 0, 0.25, 0.5]


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected one of talweg"):
        tw.torch.Scheduler(sgd(), lambda step: 1.0)
    other = tw.torch.Scheduler(torch.optim.SGD([torch.ones(1)]), Warmup(2))
    with pytest.raises(ValueError, match="1 parameter groups, the optimiser 2"):
        tw.torch.Scheduler(sgd(), Warmup(2)).load_state_dict(other.state_dict())
