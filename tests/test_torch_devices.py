"""Every rule on a second device, through its failure paths too: see fake_accelerator.py."""

import contextlib
import warnings
from dataclasses import replace

import pytest
import torch
from fake_accelerator import DEVICE, accelerator
from harness import RULES
from torch_helpers import Tied, assert_identical, leaves, loss_of, set_grads, tokens

import talweg as tw
from talweg.torch import _kernels

VARIANTS = RULES | {
    "muon": replace(RULES["muon"], precision="float32"),
    "muon in half": replace(RULES["muon"], precision="half", rounds=3),
    **{x: replace(RULES["shampoo"], root=x) for x in ("svd", "newton", "minimax")},
}
every_variant = pytest.mark.parametrize("rule", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture
def with_kernels(monkeypatch):
    """The CPU's kernels stand in for the device's, and work on the shadows of its tensors."""
    monkeypatch.setattr(_kernels, "backend_for", lambda device: _kernels.cpu)


def on(device, dtype=torch.float32):
    with torch.device("cpu"):
        params = leaves((6, 12), (6, 6), (5,), dtype=dtype)
    return [x.detach().to(device).requires_grad_() for x in params]


@contextlib.contextmanager
def failing_solvers():
    def fail(a):
        raise torch.linalg.LinAlgError("the algorithm failed to converge")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("eigh", "svd", "qr"):
            patch.setattr(torch.linalg, name, fail)
        yield


def eventful_run(rule, device, fused):
    """Steps, refreshes too, are tried with a NaN first. The solvers fail, and the run resumes."""
    params = on(device)
    recipe = tw.Recipe(rule, clip=tw.Clip(5.0), prune=tw.Prune(0.25, every=4))
    optimizer = tw.torch.Optimizer(params, recipe, fused=fused)
    for step in range(7):
        for scale in (torch.nan, 1.0) if step < 5 else (1.0,):
            with torch.device("cpu"):
                set_grads(params, step, scale)
            with failing_solvers() if step in (2, 3) else contextlib.nullcontext():
                optimizer.step()
        if step == 4:
            optimizer.load_state_dict(optimizer.state_dict())
    assert {row.path.partition(":")[0] for row in optimizer.explain()} == {
        "fused" if fused else "eager"
    }
    return [x.detach().cpu() for x in params], optimizer.stats()


def assert_like_the_cpu(found, rule):
    weights, stats = eventful_run(rule, "cpu", fused=False)
    tolerance = 1e-4 if getattr(rule, "precision", "") == "half" else 1e-5  # steps are about 1e-2
    torch.testing.assert_close(found[0], weights, rtol=0, atol=tolerance)
    assert found[1] == stats | {"grad_norm": pytest.approx(stats["grad_norm"])}
    assert (stats["step"], stats["skipped"]) == (7, 5)


def test_the_fake_device_is_as_strict_as_cuda():
    with accelerator() as device:
        x, number = torch.arange(3.0).to(DEVICE), torch.tensor(1.0)
        for mixed in (lambda: x + torch.ones(3), lambda: x.clamp(min=number)):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()
        x[1:].mul_(number + 1)
        assert device.reads == 0
        assert (x.tolist(), bool(x[0]), device.reads) == ([0, 2, 4], False, 2)


@every_variant
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.sampled
def test_a_run_with_failures_mixes_no_devices_and_equals_the_cpus(rule, fused, with_kernels):
    with accelerator():
        found = eventful_run(rule, DEVICE, fused)
    assert_like_the_cpu(found, rule)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "shampoo", "svd", "soap", "muon"])
def test_mps_needs_neither_float64_nor_a_solver(name):
    with accelerator(mps=True):
        found = eventful_run(VARIANTS[name], DEVICE, fused=False)
    assert_like_the_cpu(found, VARIANTS[name])


@every_variant
@pytest.mark.parametrize("fused", [True, False])
def test_the_default_device_is_never_used(rule, fused):
    with torch.device("meta"):
        found = eventful_run(rule, "cpu", fused)
    assert_identical(found[0], eventful_run(rule, "cpu", fused)[0])


def test_the_helpers_ignore_the_default_device_too():
    model, batch, a = Tied(), tokens(0), torch.eye(3) * 16
    with torch.device("meta"):
        optimizer = tw.torch.Optimizer(model, tw.Recipe(tw.AdamW(), prune=tw.Prune(0.5)))
        results = [*tw.torch.train_step(loss_of, model, optimizer)(batch)]
        results += tw.torch.to_sparse(optimizer).values()
        results += tw.linalg.inverse_root(a, 4, method="newton", damping=a[0, 0])
        results.append(tw.schedules.Cosine(10, warmup=2)(batch[0]))
    assert {x.device.type for x in results} == {"cpu"}


def test_inverse_root_takes_its_damping_from_the_cpu():
    with accelerator():
        a = (torch.eye(3) * 15).to(DEVICE)
        root = tw.linalg.inverse_root(a, 4, damping=torch.tensor(1.0)).root.cpu()
    torch.testing.assert_close(root, torch.eye(3) / 2)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("svd", "newton")])
@pytest.mark.parametrize("fused", [True, False])
def test_a_step_reads_nothing_back_outside_a_refresh(name, fused, with_kernels):
    """Its outcome is read afterwards, here by `stats`, and otherwise by the step that follows."""
    with accelerator() as device:
        params, waits = on(DEVICE), []
        recipe = tw.Recipe(VARIANTS[name], clip=tw.Clip())
        optimizer = tw.torch.Optimizer(params, recipe, fused=fused)
        for step in range(5):
            set_grads(params, step)
            optimizer.grad_scale = torch.tensor(4.0).to(DEVICE)
            optimizer.found_inf = torch.tensor(0.0).to(DEVICE)
            before = device.reads
            optimizer.step()
            waits += [step] * (device.reads > before)
            assert optimizer.stats()["step"] == step + 1
    assert waits == {"shampoo": [1, 2], "soap": [1, 4]}.get(name, [])


@pytest.mark.parametrize("name", ["shampoo", "svd", "soap"])
def test_a_fault_of_the_device_in_a_solver_is_raised_and_changes_nothing(name, monkeypatch):
    def fault(a):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    params = on("cpu")
    optimizer = tw.torch.Optimizer(params, VARIANTS[name])
    set_grads(params, 0)
    optimizer.step()
    before = [x.detach().clone() for x in params]
    for solver in ("eigh", "svd", "qr"):
        monkeypatch.setattr(torch.linalg, solver, fault)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        optimizer.step()
    assert_identical([x.detach() for x in params], before)


def test_no_step_can_be_captured_in_a_cuda_graph(monkeypatch):
    model = Tied()
    optimizer, pruner = tw.torch.Optimizer(model, tw.AdamW()), tw.torch.Pruner(model, tw.Prune(0.5))
    loss_of(model, tokens(0)).backward()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    train_step = tw.torch.train_step(loss_of, model, optimizer)
    for step in (optimizer.step, pruner.step, lambda: train_step(tokens(0))):
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            step()
    assert_identical(model.state_dict(), Tied().state_dict())


def test_the_eager_path_on_a_cpu_gives_no_warning():
    params = [torch.ones(8)[::2].requires_grad_()]
    set_grads(params, 0)
    with warnings.catch_warnings(action="error"):
        (optimizer := tw.torch.Optimizer(params, tw.AdamW())).step()
    assert optimizer.explain().rows[0].path == "eager: its strides leave gaps"
