"""The Triton kernels without a GPU: run in the interpreter, and compiled for real cards."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import RULES
from torch_helpers import leaves

import talweg as tw
from talweg.torch._kernels import cpu, cuda

triton = pytest.importorskip("triton")

KINDS = ("scattered", "gathered", "stack")
BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "uint8": 1}


def test_the_cuda_tests_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_cuda.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:]


def kernels_of(recipe, dtype, monkeypatch):
    kernels = {}
    monkeypatch.setattr(cpu, "build", lambda kernel, device: kernels.setdefault(kernel))
    params = leaves((64, 72), dtype=dtype)
    optimizer = tw.torch.Optimizer(params, recipe)
    optimizer.explain()
    return [*kernels, tw.torch._step.gradients._squares(str(dtype).removeprefix("torch."))]


def spilled_bytes(cubin, folder):
    (file := folder / "kernel.cubin").write_bytes(cubin)
    tool = next(Path(triton.__file__).parent.glob("backends/nvidia/bin/cuobjdump"))
    usage = subprocess.run([tool, "-res-usage", file], capture_output=True, text=True, check=True)
    stack, local = re.findall(r"(?:STACK|LOCAL):(\d+)", usage.stdout)
    return int(stack) + int(local)


def wide_bytes(ptx, access):
    """How many bytes a thread moves in vector accesses."""
    vectors = re.findall(rf"{access}\.global\S*\.v(\d)\.[bf](\d+)", ptx)
    return sum(int(count) * int(bits) // 8 for count, bits in vectors)


@pytest.mark.parametrize(
    ("name", "dtype", "architecture", "width"),
    [
        *((x, torch.float32, 80, "float32") for x in ("adamw", "adafactor", "shampoo", "muon")),
        *((x, torch.bfloat16, 90, "float32") for x in ("adamw", "powersign", "adafactor", "muon")),
        *((x, torch.bfloat16, 90, "float32") for x in ("shampoo", "soap")),
        *((x, torch.float32, 90, "float32") for x in ("adamw", "auto")),
        ("shampoo", torch.bfloat16, 80, "float32"),
        ("shampoo", torch.float64, 90, "float32"),
        *((x, torch.bfloat16, 90, "int8") for x in ("adamw", "auto", "soap")),
        *((x, torch.float32, 80, "int8") for x in ("adamw", "adafactor")),
        ("adamw", torch.bfloat16, 80, "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_kernels_compile_to_wide_accesses_and_no_spills(
    name, dtype, architecture, width, monkeypatch, tmp_path
):
    rule = tw.auto(100).rule if name == "auto" else RULES[name]
    rule = replace(rule, precision="half") if rule.name == "muon" else rule
    recipe = tw.Recipe(rule, clip=tw.Clip(5.0), prune=tw.Prune(0.25), kahan=True, state_dtype=width)
    kernels = kernels_of(recipe, dtype, monkeypatch)
    assert len(kernels) > 1
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    for kernel in kernels:
        signature = {"tiles": "*i64"} | dict.fromkeys(cuda.arguments(kernel), "i64")
        source = triton.compiler.ASTSource(cuda.define(kernel), signature)
        assembly = triton.compile(source, target, {"num_warps": cuda.warps(kernel)}).asm
        assert f".target sm_{architecture}" in assembly["ptx"]
        assert spilled_bytes(assembly["cubin"], tmp_path) == 0
        # A thread takes eight numbers of each full-size operand, and all of them go in vectors.
        loaded = [line.static[0] for line in kernel.lines if line.op == "load"]
        stored = [write.operand for write in kernel.writes if write.how == "store"]
        for access, indices in (("ld", loaded), ("st", stored)):
            operands = [kernel.operands[index] for index in indices]
            full = [x.dtype for x in operands if x.kind in KINDS and not x.by_strip]
            assert wide_bytes(assembly["ptx"], access) >= 8 * sum(BYTES.get(x, 0) for x in full)
