"""The private parts of torch, Python and llvmlite that talweg uses, and life without each."""

import ast
import re
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch_helpers import leaves, set_grads

import talweg as tw
from talweg.torch import _internals
from talweg.torch._kernels import cpu, native
from talweg.torch._step import tensors

WITHOUT_THEM = """
import sys, torch, torch.utils._pytree
import signal  # before the module that it is built on is hidden
from torch.optim.optimizer import register_optimizer_step_pre_hook
optimizers = sys.modules["torch.optim.optimizer"]
private = [
    (vars(torch._C._dynamo.guards), "TensorGuards"),
    (vars(torch.autograd), "_profiler_enabled"),
    (vars(optimizers), "_global_optimizer_pre_hooks"),
    (vars(optimizers), "_global_optimizer_post_hooks"),
    (vars(torch), "_foreach_mul_"),
    (vars(torch.utils._pytree), "tree_map"),
    (sys.modules, "_signal"),
]
import torch._dynamo  # torch itself needs them, so they are gone only while talweg looks
hidden = [table.pop(name) for table, name in private]
import talweg as tw, talweg.torch
for (table, name), value in zip(private, hidden):
    table[name] = value
assert tw.torch._step.interrupts._signal is signal and tw.torch._internals._TensorGuards is None

model, calls = torch.nn.Linear(2, 2, bias=False), []
torch.nn.init.zeros_(model.weight)
optimizer, scaler = tw.torch.Optimizer(model, tw.SGD(1.0)), torch.amp.GradScaler("cpu")
register_optimizer_step_pre_hook(lambda *_: calls.append("global"))
optimizer.register_step_post_hook(lambda *_: calls.append("own"))
loss = lambda model, batch: model(batch["x"][0]).sum(1).mean()
batch = {"x": [torch.tensor([[1.0, 2.0]] * 4)], "note": "text"}
tw.torch.train_step(loss, model, optimizer, micro_batches=2)(batch)
model.weight.data = model.weight.data.t().contiguous().t()
optimizer.zero_grad()
scaler.scale(loss(model, batch)).backward()
scaler.step(optimizer)
print(model.weight.tolist(), model.weight.grad.tolist(), calls, optimizer.explain().rows[0].path)
"""


def test_talweg_trains_on_a_torch_that_has_none_of_them():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THEM], capture_output=True, text=True)
    weights, grads, calls = [[-2.0, -4.0]] * 2, [[1.0, 2.0]] * 2, ["global", "own"] * 2
    assert done.stdout == f"{weights} {grads} {calls} fused: Numba\n", done.stderr


def test_this_torch_has_them_all():
    """Otherwise the step is right but slower, which should not go unnoticed."""
    params = leaves((2, 3))
    assert _internals.quick_check(params)(*params)
    assert not _internals.is_watched(torch.optim.SGD(params))
    assert _internals._foreach_mul_ and _internals._tree_map


@pytest.mark.parametrize("guards", [_internals._TensorGuards, None, lambda: "another signature"])
def test_any_change_of_a_tensor_is_noticed(guards, monkeypatch):
    monkeypatch.setattr(_internals, "_TensorGuards", guards)
    x = torch.ones(4, 4)
    forms = tensors.Signatures([x])
    assert forms.match([x.clone()]) and not forms.match([x, x])
    for other in (x.double(), x.t(), x[:3], x.view(-1), x.to("meta"), x.to_sparse()):
        assert not forms.match([other])


def test_nests_are_mapped_alike_without_torchs_pytrees(monkeypatch):
    nest = {"a": [1, (2, 3)], "b": namedtuple("Pair", "x y")(4, {"c": 5})}
    expected = _internals.map_leaves(str, nest)
    monkeypatch.setattr(_internals, "_tree_map", None)
    assert repr(_internals.map_leaves(str, nest)) == repr(expected) != repr(nest)


def test_hooks_around_loading_keep_their_order_and_can_be_removed():
    optimizer, calls = tw.torch.Optimizer(leaves((2,)), tw.SGD()), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append(2))
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append(1), prepend=True)
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append(3))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append(4)).remove()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [1, 2, 3]


@pytest.mark.parametrize("fault", ["raises", "gives no address"])
def test_a_kernel_that_cannot_be_linked_costs_only_speed(fault, monkeypatch):
    def address(engine, name):
        if fault == "raises":
            raise RuntimeError("no such relocation")
        return 0

    monkeypatch.setattr(native._llvm().ExecutionEngine, "get_function_address", address)
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    monkeypatch.setattr(cpu, "build", cpu.build.__wrapped__)
    (weight,) = params = leaves((3,))
    set_grads(params, 0)
    expected, optimizer = weight.detach() - weight.grad, tw.torch.Optimizer(params, tw.SGD(1.0))
    optimizer.step()
    assert torch.equal(weight.detach(), expected)
    assert optimizer.explain().rows[0].path.startswith("eager: Numba cannot be used")


def test_no_other_module_reaches_into_torch():
    """Apart from the path of its library, in which OpenMP is looked for."""
    found = set()
    for file in Path(tw.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute | ast.alias) else []
            found |= {
                x
                for x in names
                if re.fullmatch(r"(torch|distributed)[\w.]*\._[a-zA-Z]\w*(\.\w+)*", x)
            }
    assert found == {"torch._C", "torch._C.__file__"}
