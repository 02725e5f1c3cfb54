"""The Triton kernels: on a GPU if there is one, and always interpreted and compiled for sm_90.

Triton reads TRITON_INTERPRET as it is imported, so the interpreter gets a process of its own.
"""

import os
import subprocess
import sys

import pytest
import torch
from harness import RULES
from torch_helpers import assert_identical, every_rule, leaves, set_grads, snapshot

import talweg as tw
from talweg.torch.kernels import cpu, cuda

triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def full_recipe(rule):
    return tw.Recipe(rule, clip=tw.Clip(5.0), prune=tw.Prune(0.25, every=2), kahan=True)


def check_against_eager(recipe, dtype, shapes, device):
    """Four steps and a skipped one, whose verdict stays on the device."""
    runs = []
    for fused in (True, False):
        params = [x.detach().to(device).requires_grad_() for x in leaves(*shapes, dtype=dtype)]
        optimizer = tw.torch.Optimizer(params, recipe, fused=fused)
        for step in range(5):
            set_grads(params, step)
            if step == 2:
                params[-1].grad.view(-1)[-1] = torch.inf
                before = snapshot(optimizer)
            optimizer.step()
            if step == 2:
                assert optimizer.stats()["skipped"] == 1
                assert_identical(snapshot(optimizer), before)
        paths = {row.path for row in optimizer.explain()}
        assert paths == {"fused: Triton" if fused else "eager: fused=False"}, paths
        assert optimizer.stats()["step"] == 4
        runs.append(params)
    tolerance = {torch.float64: 1e-11, torch.float32: 1e-5}.get(dtype, 1e-2)
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)


def check_all(device):
    for rule in RULES.values():
        check_against_eager(full_recipe(rule), torch.float32, [(6, 12), (5,)], device)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        check_against_eager(full_recipe(tw.AdamW(0.1)), dtype, [(6, 6), (5,)], device)
    for rule in (tw.AdamW(), RULES["adafactor"]):  # several tiles, each of several blocks
        check_against_eager(full_recipe(rule), torch.float64, [(35, 130), (17_000,)], device)


def test_interpreted_kernels_match_the_eager_path():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=280)


@needs_gpu
def test_kernels_match_the_eager_path_on_a_gpu():
    check_all("cuda")


@needs_gpu
@pytest.mark.parametrize("rule", [tw.AdamW(), tw.Muon(), tw.Shampoo(root="minimax")])
def test_a_step_never_waits_for_the_gpu(rule):
    params = [torch.randn(64, 64, device="cuda", requires_grad=True)]
    optimizer = tw.torch.Optimizer(params, tw.Recipe(rule, clip=tw.Clip()))
    set_grads(params, 0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.stats()["step"] == 13


@pytest.mark.parametrize("name", ["adamw", "powersign", "adafactor", "shampoo"])
def test_kernels_compile_for_sm_90(name, monkeypatch):
    kernels, build = set(), cpu.build
    monkeypatch.setattr(cpu, "build", lambda kernel, on: kernels.add(kernel) or build(kernel, on))
    params = leaves((6, 12), dtype=torch.bfloat16)
    set_grads(params, 0)
    tw.torch.Optimizer(params, full_recipe(RULES[name])).step()
    assert len(kernels) > 1
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    for kernel in kernels:
        source = triton.compiler.ASTSource(cuda.define(kernel), {"tiles": "*i64", "block": "*i64"})
        assembly = triton.compile(source, target=target).asm
        assert ".target sm_90" in assembly["ptx"]
        assert assembly["cubin"]


@every_rule
def test_no_value_is_read_back_outside_a_refresh(rule):
    """A tensor on the meta device has no values, so any read of one raises."""
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in [(6, 12), (5,)]]
    quiet = {"root": "minimax"} if rule.name == "shampoo" else {}
    optimizer = tw.torch.Optimizer([{"params": params, **quiet}], tw.Recipe(rule, clip=tw.Clip()))
    entered = []
    optimizer._books.enter = lambda counts, *rest: entered.append(counts.__iadd__(1))
    for _ in range(4):
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert len(entered) == 4


if __name__ == "__main__":
    check_all("cpu")
