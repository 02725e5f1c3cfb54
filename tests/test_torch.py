"""talweg's optimiser as a `torch.optim.Optimizer`."""

import contextlib
import copy
import os
import pickle
import signal
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_helpers import (
    Tied,
    assert_identical,
    every_rule,
    every_separate_rule,
    leaves,
    loss_of,
    set_grads,
    snapshot,
    tokens,
    train,
)

import talweg as tw
from talweg.rules import Slot
from talweg.torch._kernels import native

Optimizer = tw.torch.Optimizer
both_paths = pytest.mark.parametrize("fused", [True, False])


@every_rule
def test_a_model_learns_on_the_fused_path(rule):
    model = Tied()
    rate = 0.03 if hasattr(rule, "eps") or rule.name == "muon" else 0.1
    rate = 0.01 if rule.name == "rmsprop" else rate  # at 0.03, torch's own does not settle either
    optimizer = Optimizer(model, rule.with_checked_settings(lr=rate, weight_decay=0.0))
    first = loss_of(model, tokens(0))
    train(model, optimizer, range(80))
    assert loss_of(model, tokens(0)) < first / 5
    assert {row.path for row in optimizer.explain()} == {"fused: Numba"}


def test_groups_and_schedulers_follow_torch_and_compile_nothing_more():
    def run(make):
        params = leaves((5, 4), (7,), (3,), dtype=torch.float64)
        optimizer = make([{"params": params[:2]}, {"params": params[2], "weight_decay": 0.3}])
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in range(12):
            set_grads(params, step)
            optimizer.step()
            cycle.step() if step < 6 else plateau.step(1.0)
            kernels.append(native.load.cache_info().misses)
        return params

    kernels = []
    ours = run(lambda groups: Optimizer(groups, tw.AdamW()))
    torch.testing.assert_close(ours, run(torch.optim.AdamW), rtol=1e-12, atol=0)
    assert len(set(kernels)) == 1


@every_rule
def test_settings_changed_in_a_group_take_effect_without_a_new_kernel(rule):
    changes = {"lr": 0.003, "weight_decay": 0.05, "momentum": 0.5}
    changes["betas"] = (0.6, 0.9, *getattr(rule, "betas", ())[2:])
    changes = {key: x for key, x in changes.items() if hasattr(rule, key)}
    changed, built = (leaves((6, 6), (4,)) for _ in range(2))
    optimizers = Optimizer(changed, rule), Optimizer(built, rule.with_checked_settings(**changes))
    optimizers[0].explain()
    optimizers[0].param_groups[0].update(changes)
    for step in range(5):
        for params, optimizer in zip((changed, built), optimizers, strict=True):
            set_grads(params, step)
            optimizer.step()
    assert_identical(changed, built)
    compiled = native.load.cache_info().misses
    optimizers[0].param_groups[0].update(lr=torch.tensor(0.5), weight_decay=0.0)
    optimizers[0].step()
    assert optimizers[0].stats()["lr"] == 0.5
    assert native.load.cache_info().misses == compiled


def test_momentum_can_be_turned_on_in_mid_run():
    ours, theirs = leaves((4,)), leaves((4,))
    optimizers = Optimizer(ours, tw.SGD(0.1)), torch.optim.SGD(theirs, 0.1)
    for step in range(4):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.param_groups[0]["momentum"] = 0.9 * (step > 1)
            set_grads(params, step)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_overrides_and_schedules_scale_with_the_groups_rate():
    a, b, c = params = leaves((2,), (2,), (2,))
    recipe = tw.Recipe(tw.SGD(0.1), tw.schedules.Constant(0.5), overrides={"b": tw.SGD(0.3)})
    groups = [{"params": [("a", a), ("b", b)]}]
    groups.append({"params": [("c", c)], "lr": tw.schedules.Constant(0.8)})
    optimizer = Optimizer(groups, recipe)
    for group in optimizer.param_groups:
        group["lr"] *= 2
    before = torch.stack(params).detach()
    torch.stack(params).sum().backward()
    optimizer.step()
    torch.testing.assert_close((before - torch.stack(params))[:, 0], torch.tensor([0.1, 0.3, 0.8]))


def test_a_scheduler_on_top_of_a_schedule_warns_once():
    params = leaves((2,))
    optimizer = Optimizer(params, tw.Recipe(tw.SGD(), tw.schedules.Warmup(3)))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    with pytest.warns(UserWarning, match="keep only one") as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == 1


def test_closures_hooks_and_version_counters():
    (x,) = params = leaves((3,))
    optimizer, calls = Optimizer(params, tw.AdamW()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    stale = (x * x).sum()

    def closure():
        (loss := x.sum()).backward()
        return loss

    with torch.no_grad():
        assert float(x.sum()) == float(optimizer.step(closure)) != float(x.sum())
    assert calls == ["before", "after"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_separate_rule
def test_a_parameter_without_a_gradient_stands_still_count_included(rule):
    together, apart = leaves((6, 6), (6, 6), (6, 6)), leaves((6, 6), (6, 6), (6, 6))
    optimizers = [Optimizer(together, rule), *(Optimizer([x], rule) for x in apart)]
    for step in range(9):
        for params in (together, apart):
            set_grads(params, step)
            params[1].grad = params[1].grad if step % 3 == 1 else None
            params[2].grad = params[2].grad if step != 4 else None
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart)
    assert [int(optimizers[0].state[x]["step"]) for x in together] == [9, 3, 8]


@every_separate_rule
def test_frozen_parameters_and_new_groups_join_later(rule):
    early, frozen, late = params = leaves((6, 6), (6, 6), (6, 6))
    expected = leaves((6, 6), (6, 6), (6, 6))
    frozen.requires_grad_(False)
    optimizer, separate = Optimizer([early, frozen], rule), [Optimizer([x], rule) for x in expected]
    assert frozen not in optimizer.state
    for step in range(6):
        if step == 2:
            frozen.requires_grad_()
            optimizer.add_param_group({"params": late})
        for each in (params, expected):
            set_grads(each[: 1 if step < 2 else 3], step)
        for each in (optimizer, *separate):
            each.step()
    torch.testing.assert_close(params, expected)


@every_rule
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_like_the_original(rule, clone):
    model = Tied()
    optimizer = Optimizer(model, tw.Recipe(rule, tw.schedules.Warmup(6), tw.Clip()))
    train(model, optimizer, range(4))
    twin = clone((model, optimizer))
    train(model, optimizer, range(4, 8))
    train(*twin, range(4, 8))
    assert_identical(snapshot(twin[1]), snapshot(optimizer))
    assert twin[1].stats() == optimizer.stats()


def test_the_default_routing_and_layouts():
    class Conv1D(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4, 12))

    layers = {"table": nn.Embedding(9, 4), "up": nn.ConvTranspose1d(4, 6, 3), "gpt": Conv1D()}
    layers |= {"norm": nn.LayerNorm((4, 4)), "experts": Conv1D(), "last": nn.Linear(4, 2)}
    model = torch.compile(nn.ModuleDict(layers))
    rows = Optimizer(model, tw.Shampoo(block_size=8), layouts={"experts.*": "oi"}).explain().rows
    assert {x.name: (x.rule, x.layout, x.blocks) for x in rows if x.name.endswith("weight")} == {
        "table.weight": ("AdamW", "oi", ""),
        "up.weight": ("Shampoo", "iok", "1 of 6x8 + 1 of 6x4"),
        "gpt.weight": ("Shampoo", "io", "1 of 8x4 + 1 of 4x4"),
        "norm.weight": ("AdamW", "oi", ""),
        "experts.weight": ("Shampoo", "oi", "1 of 4x8 + 1 of 4x4"),
        "last.weight": ("AdamW", "oi", ""),
    }


@every_rule
def test_tied_weights_have_one_state_one_mask_and_one_update(rule):
    recipe = tw.Recipe(rule, prune=tw.Prune(0.5, include="head.*"), overrides={"head.*": rule})
    models = Tied(), Tied()
    twice = models[1].named_parameters(remove_duplicate=False)
    optimizers = Optimizer(models[0], recipe), Optimizer(twice, recipe)
    for pair in zip(models, optimizers, strict=True):
        train(*pair, range(4))
    assert_identical(*map(snapshot, optimizers))
    assert int(optimizers[0].state[models[0].head.weight]["step"]) == 4
    assert optimizers[0].stats()["sparsity_by_tensor"] == {"embedding.weight": 0.5}


@every_rule
def test_sparse_gradients_equal_dense_ones_under_clipping(rule):
    tables = leaves((6, 6)), leaves((6, 6))
    optimizers = [Optimizer(x, tw.Recipe(rule, clip=tw.Clip(0.5))) for x in tables]
    for step in range(4):
        ids, weights = torch.tensor([1, 1, 3, step]), torch.randn(4, 6)
        for sparse, (table,), optimizer in zip((True, False), tables, optimizers, strict=True):
            optimizer.zero_grad()
            (nn.functional.embedding(ids, table, sparse=sparse) * weights).sum().backward()
            optimizer.step()
    torch.testing.assert_close(*tables)


@every_separate_rule
def test_lazy_mode_touches_only_the_rows_present(rule):
    if rule.name.startswith(("lamb", "cautious")):
        with pytest.raises(ValueError, match="needs all the weights in every step"):
            tw.Recipe(rule, lazy=True)
        return
    (table,) = leaves((6, 6))
    start, rows = table.detach().clone(), table.detach()[[1, 3]].requires_grad_()
    lazy = Optimizer([table], tw.Recipe(rule, clip=tw.Clip(0.5), lazy=True))
    dense = Optimizer([rows], tw.Recipe(rule, clip=tw.Clip(0.5)))
    for _ in range(3):
        values = torch.randn(3, 6)
        table.grad = torch.sparse_coo_tensor([[1, 1, 3]], values, (6, 6), check_invariants=True)
        rows.grad = torch.stack([values[0] + values[1], values[2]])
        if lazy.explain().rows[0].blocks:
            with pytest.raises(ValueError, match="lazy=True cannot serve param0"):
                lazy.step()
            return
        lazy.step(), dense.step()
    torch.testing.assert_close(table[[1, 3]], rows)
    assert_identical(table[[0, 2, 4, 5]], start[[0, 2, 4, 5]])
    assert "lazy" in lazy.explain().rows[0].path


@every_rule
def test_a_step_is_the_same_in_any_of_torchs_modes(rule):
    modes = [
        contextlib.nullcontext,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        torch.profiler.profile,
    ]
    runs = [leaves((6, 9), (4,)) for _ in range(len(modes) + 1)]
    optimizers = [Optimizer(params, tw.Recipe(rule, clip=tw.Clip())) for params in runs]
    compiled = torch.compile(lambda: optimizers[-1].step(), backend="eager")
    for step in range(4):
        for params in runs:
            set_grads(params, step)
        for mode, optimizer in zip(modes, optimizers, strict=False):
            with mode():
                optimizer.step()
        compiled()
    for params in runs[1:]:
        assert_identical(params, runs[0])


def test_global_hooks_and_the_profiler_see_the_step():
    optimizer, calls = Optimizer(leaves((3,)), tw.SGD()), []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: calls.append(1)):
            optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert len(calls) == 2
    assert any(event.name.startswith("Optimizer.step#") for event in profile.events())


@dataclass(frozen=True)
class Fragile(tw.Rule, abstract=True):
    lr: float = 0.1
    weight_decay: float = 0.0

    def slots(self, shape):
        return {"total": Slot(shape)}

    def update(self, xp, grad, param, state, c):
        if xp.max(grad) > 100:
            raise ArithmeticError("too steep")
        return -c.lr * grad, {"total": state["total"] + grad}


@both_paths
@every_separate_rule
def test_nothing_is_half_applied_when_a_step_raises(rule, fused):
    params = leaves((6, 6), (4,), (3,))
    optimizer = Optimizer(params, tw.Recipe(rule, overrides={"param2": Fragile()}), fused=fused)
    for step in range(5):
        set_grads(params, step)
        before, good = snapshot(optimizer), params[2].grad
        params[2].grad = good * 0 + 1000
        with pytest.raises(ArithmeticError):
            optimizer.step()
        params[2].grad.data = torch.zeros(2)
        with pytest.raises(ValueError, match=r"param2 is float32 of shape \(3,\).*\(2,\)"):
            optimizer.step()
        assert_identical(snapshot(optimizer), before)
        params[2].grad = good
        optimizer.step()
    assert optimizer.stats()["step"] == 5
    assert not fused or optimizer.explain().rows[2].path == "eager: the rule uses max"


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    params, expected = leaves((6, 6), (4,)), leaves((6, 6), (4,))
    optimizers = Optimizer(params, tw.Muon()), Optimizer(expected, tw.Muon())
    set_grads(params, 0), set_grads(expected, 0)
    optimizers[1].step()
    interrupt = lambda _: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
    monkeypatch.setattr(torch.autograd.graph, "increment_version", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        optimizers[0].step()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert_identical(*map(snapshot, optimizers))
    assert optimizers[0].stats()["step"] == 1


def flattened():
    (param,) = leaves((64,))
    param._is_flat_param = True
    return [param]


@pytest.mark.parametrize(
    ("params", "recipe", "message"),
    [
        ([{"params": leaves((2,)), "lr": -1}], tw.SGD(), "lr must be finite and at least 0"),
        ([{"params": leaves((2,)), "betas": (1.5, 0.9)}], tw.Adam(), r"betas\[0\] must be in"),
        (leaves((2,), dtype=torch.complex64), tw.Adam(), "param0 is complex64"),
        (leaves((2,)), "adam", "expected a Recipe or a rule"),
        ([], tw.Adam(), "empty parameter list"),
        (nn.LazyLinear(3), tw.Adam(), "weight has no shape yet"),
        (flattened(), tw.Shampoo(), "flattened shard.*Shampoo"),
        (flattened(), tw.Adafactor(), "flattened shard.*Adafactor"),
        (flattened(), tw.Recipe(tw.Adam(), clip=tw.Clip()), "flattened shard.*norm"),
        (
            [torch.zeros(1).expand(10**6, 2).requires_grad_()],
            tw.SOAP(block_size=10**6),
            r"param0 \(1000000, 2\). Lower block_size",
        ),
    ],
)
def test_bad_input_is_refused_when_the_optimiser_is_built(params, recipe, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Optimizer(params, recipe)


def test_likely_mistakes_warn():
    with pytest.warns(UserWarning, match=r"'\*embd\*' matches no parameter"):
        Optimizer(Tied(), tw.Recipe(tw.Adam(), overrides={"*embd*": tw.SGD()}))
    with pytest.warns(UserWarning, match="did you mean 'weight_decay'"):
        Optimizer([{"params": leaves((2,)), "weight_decy": 0}], tw.Adam())
    with pytest.warns(UserWarning, match="none takes Muon; all take AdamW"):
        Optimizer(leaves((64,)), tw.Muon())


def test_a_refused_group_or_setting_leaves_the_optimiser_usable():
    params = leaves((6, 6))
    optimizer = Optimizer(params, tw.Shampoo())
    set_grads(params, 0)
    with pytest.raises(TypeError, match="complex64"):
        optimizer.add_param_group({"params": leaves((2,), dtype=torch.complex64)})
    optimizer.param_groups[0]["block_size"] = 4
    with pytest.raises(ValueError, match="param0 has the state"):
        optimizer.step()
    optimizer.param_groups[0]["block_size"] = 512
    optimizer.step()
    assert (optimizer.stats()["step"], len(optimizer.param_groups)) == (1, 1)
