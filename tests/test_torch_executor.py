"""Counts as data, work in bounded buckets, and what is left when a step fails."""

import math
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
from harness import RULES
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import assert_identical, every_separate_rule, leaves, set_grads, snapshot

import talweg as tw
from talweg.engine import memory
from talweg.rules import Scalars, Slot
from talweg.torch._kernels import threads
from talweg.torch._step import tensors, workspace

Optimizer = tw.torch.Optimizer
both_paths = pytest.mark.parametrize("fused", [True, False])


@pytest.fixture
def launches(monkeypatch):
    found, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *arguments: found.append(run(*arguments)))
    return found


@pytest.fixture
def tiny_buckets(monkeypatch):
    """Two blocks of Shampoo's to a bucket, and no room to hold results back."""
    monkeypatch.setattr(memory, "bucket_limit", lambda entries, accelerated: 4200)
    monkeypatch.setattr(
        workspace.Workspace, "may_hold", property(lambda _: 0, lambda *_: None), False
    )


def groups_of(params):
    return [
        {"params": [x], "lr": 0.01 * (i + 1), "weight_decay": 0.1 + i / 8}
        for i, x in enumerate(params)
    ]


def stagger(params, step):
    """The parameters begin one step after another."""
    set_grads(params, step)
    for param in params[step + 1 :]:
        param.grad = None


@every_separate_rule
@both_paths
@pytest.mark.parametrize("grouped", [False, True])
def test_other_counts_and_other_groups_equal_separate_optimisers(rule, fused, grouped):
    if hasattr(rule, "betas"):
        beta2 = tw.schedules.Warmup(9, start=0.5) * 0.99
        rule = rule.with_checked_settings(betas=(0.9, beta2, *rule.betas[2:]))
    together, apart = (leaves(*[(6, 6)] * 5, dtype=torch.float64) for _ in range(2))
    optimizers = [Optimizer(groups_of(together) if grouped else together, rule, fused=fused)]
    optimizers += [
        Optimizer([x], rule, fused=False) for x in (groups_of(apart) if grouped else apart)
    ]
    for step in range(9):
        stagger(together, step), stagger(apart, step)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["adamw", "qhadam", "adafactor", "muon"])
def test_other_counts_and_other_groups_take_no_more_launches(name, launches):
    def count(groups, prepare):
        params = leaves(*[(6, 6)] * 5)
        optimizer = Optimizer(groups(params), RULES[name])
        for step in range(6):
            prepare(params, step)
            launches.clear()
            optimizer.step()
        return len(launches)

    assert count(groups_of, stagger) == count(list, stagger) == count(list, set_grads) > 0


@dataclass(frozen=True)
class Branching(tw.Rule, abstract=True):
    """It takes its count for a Python number, or else its `update` takes a flag for one."""

    lr: float = 0.1
    weight_decay: float = 0.0
    in_scalars: bool = True

    def slots(self, shape):
        return {"m": Slot(shape)}

    def scalars(self, xp, step):
        return Scalars(
            rate=self.lr / math.sqrt(step + 1) if self.in_scalars else self.lr, early=step < 2
        )

    def update(self, xp, grad, param, state, c):
        m = grad if c.early else state["m"] + grad
        return -c.rate * m, {"m": m}


@pytest.mark.parametrize("in_scalars", [True, False])
def test_a_rule_that_cannot_take_arrays_of_counts_is_still_fused_and_right(in_scalars):
    rule, together, apart = Branching(in_scalars=in_scalars), *(leaves(*[(3,)] * 4) for _ in "ab")
    optimizers = [Optimizer(together, rule), *(Optimizer([x], rule) for x in apart)]
    for step in range(4):
        stagger(together, step), stagger(apart, step)
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(together, apart)
    assert {row.path for row in optimizers[0].explain()} == {"fused: Numba"}


@both_paths
@pytest.mark.parametrize("name", ["adafactor", "shampoo", "soap", "muon"])
def test_small_buckets_change_no_number(name, fused, request):
    def run():
        params = leaves((13, 20), (13, 20), (20, 13), (5, 6, 2, 2), (9, 6, 8), dtype=torch.float64)
        params[1].data = params[1].data.t().contiguous().t()
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        recipe = tw.Recipe(RULES[name], clip=tw.Clip(), prune=tw.Prune(0.25, every=2))
        layouts = {"param2": "io", "param4": "boi"}
        optimizer = Optimizer(params, recipe, layouts=layouts, fused=fused)
        for step in range(6):
            stagger(params, step + 2)
            optimizer.step()
        return params

    expected = run()
    request.getfixturevalue("tiny_buckets")
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-10)


class Allocations(TorchDispatchMode):
    """Notes the peak of the bytes that operations have made and that are still held."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if (
            isinstance(result, torch.Tensor)
            and not function._schema.is_mutable
            and not function.is_view
        ):
            self._live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


@pytest.mark.parametrize("name", ["shampoo", "soap", "muon"])
def test_the_temporaries_do_not_grow_with_the_depth_and_explain_counts_the_workspace(
    name, tiny_buckets
):
    def measure(layers):
        params = leaves(*[(12, 12)] * layers)
        optimizer = Optimizer(params, RULES[name])
        set_grads(params, 0)
        with Allocations() as seen:
            for _ in range(3):
                optimizer.step()
        assert "workspace" in optimizer.explain()
        return seen.peak, optimizer.explain().workspace_bytes

    assert measure(8) == measure(24)
    assert 4200 < measure(8)[0] <= 1.5 * measure(8)[1]


def no_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("recipe", [tw.Muon(), tw.Recipe(tw.AdamW(), prune=tw.Prune(0.5, every=1))])
def test_memory_that_is_not_there_is_missed_before_the_first_write(
    recipe, tiny_buckets, monkeypatch
):
    optimizer = Optimizer(params := leaves(*[(12, 12)] * 9), recipe)
    set_grads(params, 0)
    before = snapshot(optimizer)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(workspace, "_reserve", no_memory)
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    assert optimizer.stats()["step"] == 1


def test_a_late_failure_says_so_and_blocks_all_until_state_is_loaded(tiny_buckets, monkeypatch):
    params, expected = (leaves(*[(6, 6)] * 9) for _ in range(2))
    optimizer, reference = (Optimizer(x, tw.Shampoo()) for x in (params, expected))
    set_grads(params, 0), set_grads(expected, 0)
    saved, solves, eigh = pickle.dumps((params, optimizer.state_dict())), [], torch.linalg.eigh
    with (
        monkeypatch.context() as patch,
        pytest.raises(RuntimeError, match=r"partly applied.*out of memory"),
    ):
        patch.setattr(
            torch.linalg,
            "eigh",
            lambda a: solves.append(a) or (no_memory if solves[2:] else eigh)(a),
        )
        optimizer.step()
    for blocked in (optimizer.step, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
        with pytest.raises(RuntimeError, match=r"partly applied.*neither step nor save"):
            blocked()
    weights, state = pickle.loads(saved)
    for param, weight in zip(params, weights, strict=True):
        param.data.copy_(weight)
    optimizer.load_state_dict(state)
    optimizer.step(), reference.step()
    assert_identical(snapshot(optimizer), snapshot(reference))


@pytest.mark.parametrize("victim", ["param", "m"])
def test_a_storage_that_comes_back_smaller_at_its_old_address_is_refused(victim, monkeypatch):
    (param,) = params = leaves((64,))
    optimizer = Optimizer(params, tw.AdamW())
    set_grads(params, 0)
    monkeypatch.setattr(
        tensors, "addresses", lambda xs: [known.setdefault(id(x), x.data_ptr()) for x in xs]
    )
    known = {}
    optimizer.step()
    optimizer.state[param].get(victim, param).untyped_storage().resize_(4 * 63)
    with pytest.raises(ValueError, match="has been freed"):
        optimizer.step()


def test_a_gradient_that_is_only_marked_as_negated_has_that_sign():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = Optimizer([weight], tw.SGD(1.0))
    for grad in (torch.ones(1), torch.tensor([3j]).conj().imag):
        weight.grad = grad
        optimizer.step()
    assert weight.item() == 2.0


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("clip", [None, tw.Clip()])
def test_a_gradient_whose_storage_shrank_a_little_is_refused(offset, clip):
    (param,) = params = leaves((16,))
    optimizer = Optimizer(params, tw.Recipe(tw.AdamW(), clip=clip))
    param.grad = torch.ones(16 + offset)[offset:]
    optimizer.step()
    param.grad.untyped_storage().resize_(4 * (15 + offset))
    with pytest.raises(ValueError, match="memory of param0's gradient has been freed"):
        optimizer.step()
