"""The CUDA path, on a card or else on CPU tensors in Triton's interpreter. `make gpu` runs this.

Triton reads TRITON_INTERPRET as it is imported, so `make test` runs it through test_triton.py.
"""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from harness import RULES, error, problem, run
from torch_helpers import assert_identical, every_rule, leaves, set_grads, snapshot

import talweg as tw
from talweg.torch._kernels import cuda, tables

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"

pytest.importorskip("triton")
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("there is no CUDA device, and TRITON_INTERPRET is not 1", allow_module_level=True)
needs_card = pytest.mark.skipif(INTERPRETED, reason="it needs a CUDA device")

_CHECKED_HINT = """
def checked(pointer, multiple):
    assert pointer.handle.data.item() % int(multiple) == 0, "a GPU would fault here"
    return pointer
"""


@pytest.fixture(autouse=True)
def checked_hints(monkeypatch):
    """The interpreter ignores what a kernel claims of an address, so here each claim is checked."""
    source = cuda.source

    def checked(kernel):
        return source(kernel).replace("tl.multiple_of", "checked") + _CHECKED_HINT

    if INTERPRETED:
        monkeypatch.setattr(cuda, "source", checked)


def on_device(*shapes, dtype=torch.float32):
    return [x.detach().to(DEVICE).requires_grad_() for x in leaves(*shapes, dtype=dtype)]


def full_recipe(rule):
    rule = rule.with_checked_settings(precision="float32") if rule.name == "muon" else rule
    return tw.Recipe(rule, clip=tw.Clip(5.0), prune=tw.Prune(0.25, every=2), kahan=True)


def assert_fused(optimizer):
    assert {row.path for row in optimizer.explain()} == {"fused: Triton"}


def check_against_eager(recipe, shapes, dtype=torch.float32, tolerance=1e-5):
    """Four steps and a skipped one, whose verdict stays on the device."""
    runs = []
    for fused in (False, True):
        params = on_device(*shapes, dtype=dtype)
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
        assert optimizer.stats()["step"] == 4
        runs.append(params)
    assert_fused(optimizer)
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)


def test_auto_measures_its_weights_on_the_device_and_is_fused():
    recipe = tw.auto(16)
    recipe = replace(recipe, rule=replace(recipe.rule, precision="float32"))
    check_against_eager(recipe, [(12, 40), (12, 40), (9, 8), (7,)])


@every_rule
def test_kernels_match_the_eager_path(rule):
    check_against_eager(full_recipe(rule), [(6, 12), (8, 4), (5,)])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.bfloat16, 1e-2), (torch.float16, 1e-2)]
)
def test_kernels_match_in_each_type(dtype, tolerance):
    check_against_eager(full_recipe(tw.AdamW(0.1)), [(6, 6), (4, 8), (5,)], dtype, tolerance)


@pytest.mark.parametrize("rule", [tw.AdamW(), RULES["adafactor"]], ids=["adamw", "adafactor"])
def test_kernels_match_over_several_tiles_of_several_blocks(rule):
    shapes = [(35, 130), (20, 132), (17_001 if rule.name == "adamw" else 301,)]
    check_against_eager(full_recipe(rule), shapes, torch.float64, 1e-11)


@pytest.mark.parametrize("rounds", [None, 3])
def test_muon_in_half_is_fused_and_near_float64(rounds):
    short, long = (8, 40) if INTERPRETED else (512, 8192)
    shapes = {"square": (2 * short, 2 * short), "wide": (short, long), "tall": (long, short)}
    start, grads = problem(shapes, steps=2)
    rule = tw.Muon(0.1, rounds=rounds, precision="half" if INTERPRETED else "auto")
    params = {k: torch.tensor(x, device=DEVICE).float().requires_grad_() for k, x in start.items()}
    optimizer = tw.torch.Optimizer(params.items(), rule)
    for grad in grads:
        for name, param in params.items():
            param.grad = torch.tensor(grad[name]).to(param)
        optimizer.step()
    assert_fused(optimizer)
    assert {row.precision for row in optimizer.explain()} == {"half"}
    expected = run(
        "numpy", rule.with_checked_settings(precision="float32"), start, grads, "float64"
    )
    result = {name: x.detach().cpu().numpy() for name, x in params.items()}
    assert 1e-5 < error(result, expected, start) < 5e-3


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shifted", ["param", "grad"])
def test_misaligned_tensors_give_the_same_result_and_stay_in_bounds(name, dtype, shifted):
    """As the views into a flat buffer are that DDP and FSDP2 hand out."""
    aligned, buffers = on_device(*[(4, 16)] * 4, dtype=dtype), []

    def shift(x, by):
        buffers.append(x.new_full((x.numel() + 16,), 7.0))
        return buffers[-1][by:][: x.numel()].view(x.shape).copy_(x)

    offsets = (0, 1, 2, 4) if shifted == "param" else (0,) * 4
    moved = [shift(x.detach(), by).requires_grad_() for x, by in zip(aligned, offsets, strict=True)]
    recipe = replace(full_recipe(RULES[name]), prune=None)
    optimizers = [tw.torch.Optimizer(params, recipe) for params in (aligned, moved)]
    for step in range(2):
        set_grads(aligned, step)
        for x, y, by in zip(aligned, moved, (0, 1, 2, 4), strict=True):
            y.grad = shift(x.grad, by * (shifted == "grad"))
        for optimizer in optimizers:
            optimizer.step()
    assert_fused(optimizers[1])
    # The sums of the two sweeps are in another order, which a Kahan carry takes up.
    totals = [
        [x.float() + optimizer.state[x].get("carry", 0) for x in params]
        for optimizer, params in zip(optimizers, (aligned, moved), strict=True)
    ]
    torch.testing.assert_close(*totals, rtol=0, atol=1e-6)
    assert all(int((buffer == 7).sum()) == 16 for buffer in buffers)


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("adamw", "int8", torch.float32),
        ("adamw", "int8", torch.bfloat16),
        ("adamw", "bfloat16", torch.float16),
        ("muon", "int8", torch.bfloat16),
        ("adafactor", "int8", torch.float32),
    ],
    ids=str,
)
def test_narrow_state_matches_the_eager_path_to_within_a_code(name, width, dtype):
    """Whole strips in the aligned sweep, and short ones in the other."""
    recipe, runs = replace(full_recipe(RULES[name]), state_dtype=width), []
    for fused in (False, True):
        params = on_device((16, 256), (29, 150), dtype=dtype)
        optimizer = tw.torch.Optimizer(params, recipe, fused=fused)
        for step in range(3):
            set_grads(params, step, scale=torch.inf if step == 1 else 1.0)
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_fused(optimizer)
    for eager, table in zip(runs[0][1], runs[1][1], strict=True):
        for key in table.keys() - {"carry"}:
            ours, theirs = table[key].double(), eager[key].double()
            codes = table[key].itemsize <= 2
            assert not codes or (ours != theirs).double().mean() < 0.01, key
            tolerances = {1: (0, 1), 2: (2**-7, 0)}.get(table[key].itemsize, (1e-2, 0))
            torch.testing.assert_close(ours, theirs, rtol=tolerances[0], atol=tolerances[1])
    torch.testing.assert_close(runs[1][0], runs[0][0], rtol=2 * torch.finfo(dtype).eps, atol=2e-4)


@pytest.mark.parametrize("name", ["sgd", "shampoo"])
@pytest.mark.parametrize("clip", [None, tw.Clip(2.0)])
def test_grad_scaler_decides_on_the_device(name, clip):
    scaled, plain = (on_device((6, 6), (4,)) for _ in range(2))
    ours, expected = (
        tw.torch.Optimizer(x, tw.Recipe(RULES[name], clip=clip)) for x in (scaled, plain)
    )
    scaler = torch.amp.GradScaler(DEVICE)
    for step in range(4):
        set_grads(plain, step)
        for x, y in zip(scaled, plain, strict=True):
            x.grad = scaler.scale(y.grad)
        if step == 1:
            scaled[1].grad[0] = torch.inf
        else:
            expected.step()
        scaler.step(ours)
        scaler.update()
        assert ours.stats() == pytest.approx(expected.stats())
        torch.testing.assert_close(snapshot(ours), snapshot(expected), rtol=1e-5, atol=1e-6)
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon"])
def test_other_counts_match_and_a_steps_tables_go_up_in_one_copy(name, monkeypatch):
    uploads, upload, runs = [], tables.upload, []
    monkeypatch.setattr(tables, "upload", lambda *x: uploads.append(1) or upload(*x))
    for fused in (False, True):
        runs.append(params := on_device((4, 8), (4, 8), (8, 4), (5,)))
        recipe = replace(full_recipe(RULES[name]), prune=None)
        optimizer = tw.torch.Optimizer(params, recipe, fused=fused, layouts={"param2": "io"})
        set_grads(params, 0)
        optimizer.state[params[1]]["step"] += 3
        for _ in range(2):
            uploads.clear()
            optimizer.step()
    assert len(uploads) == 1
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5)


def test_the_eager_path_warns_once_with_its_reason():
    params = [torch.ones(8, device=DEVICE)[::2].requires_grad_(), *on_device((4,))]
    optimizer = tw.torch.Optimizer(params, tw.AdamW())
    set_grads(params, 0)
    with pytest.warns(RuntimeWarning, match="param0 without a fused.*strides leave gaps") as caught:
        for _ in range(3):
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        tw.torch.Optimizer(params, tw.AdamW(), fused=False).step()


def test_a_broken_triton_costs_speed_and_says_why(monkeypatch):
    def broken(kernel):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(cuda, "define", broken)
    monkeypatch.setattr(cuda, "build", cuda.build.__wrapped__)
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with pytest.warns(RuntimeWarning, match="Triton cannot be used: Failed to find C compiler"):
        tw.torch.Optimizer([weight], tw.Recipe(tw.SGD(0.5), clip=tw.Clip(1.0))).step()
    assert weight.tolist() == [0.75] * 4


@needs_card
@pytest.mark.parametrize("rule", [tw.AdamW(), tw.Muon(), tw.Shampoo(root="minimax")])
def test_a_step_reads_nothing_back_from_the_card(rule):
    """It does wait for the event that ends the step before it, which this mode allows."""
    params, scaler = on_device((64, 64)), torch.amp.GradScaler()
    optimizer = tw.torch.Optimizer(params, tw.Recipe(rule, clip=tw.Clip()))
    set_grads(params, 0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            params[0].grad = scaler.scale(params[0].grad)
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.stats()["step"] == 13


@needs_card
def test_a_step_in_a_cuda_graph_raises():
    params = on_device((8,))
    optimizer = tw.torch.Optimizer(params, tw.AdamW())
    set_grads(params, 0)
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        params[0].grad.mul_(2)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            optimizer.step()
    optimizer.step()
    assert optimizer.stats()["step"] == 2


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(
    "root", ["minimax"] if INTERPRETED else ["eigh", "svd", "newton", "minimax"]
)
def test_roots_converge_under_tf32_and_survive_a_nan(root, tf32):
    side = 8 if INTERPRETED else 128
    (weight,), spectrum = on_device((side, side)), (torch.arange(side, device=DEVICE) + 1.0) ** -0.7
    rule = tw.Shampoo(root=root, refresh_every=2)
    optimizer = tw.torch.Optimizer([weight], tw.Recipe(rule, skip_nonfinite=True))
    for step in range(12):
        set_grads([weight], step, scale=torch.nan if step in (0, 4) else 1.0)
        weight.grad *= spectrum * spectrum[:, None]
        optimizer.step()
    assert (optimizer.stats()["root_failures"], optimizer.stats()["skipped"]) == (0, 2)
    assert weight.isfinite().all() and torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("name", ["soap"] if INTERPRETED else ["adamw", "muon", "soap"])
def test_fsdp2_with_cpu_offload_steps_over_nccl(name, tmp_path, monkeypatch):
    """Without a card, the same steps run over gloo."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    if INTERPRETED and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch has no FSDP2 on a CPU")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "gloo" if INTERPRETED else "nccl"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        results = []
        for offload in (True, False):
            torch.manual_seed(0)
            model = torch.nn.Linear(6, 6)
            if offload:
                policy = CPUOffloadPolicy(pin_memory=not INTERPRETED)
                fully_shard(model, mesh=init_device_mesh(DEVICE, (1,)), offload_policy=policy)
            optimizer = tw.torch.Optimizer(model, full_recipe(RULES[name]))
            for step in range(3):
                optimizer.zero_grad()
                x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
                model(x.to(DEVICE) if offload else x).square().mean().backward()
                optimizer.step()
            state = [model.weight.detach(), optimizer.state_dict()["state"][0]["m"]]
            results.append([x.to_local() if hasattr(x, "to_local") else x for x in state])
    finally:
        torch.distributed.destroy_process_group()
    (weight, m), (expected_weight, expected_m) = results
    torch.testing.assert_close(weight, expected_weight, rtol=0, atol=1e-3)
    torch.testing.assert_close(m.abs(), expected_m.abs(), rtol=0, atol=1e-3)  # a basis has no sign


@needs_card
@pytest.mark.parametrize("name", ["adamw", "muon", "shampoo", "soap"])
def test_jax_on_the_card_agrees_with_numpy(name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("optax")
    if pytest.importorskip("jax").default_backend() == "cpu":
        pytest.skip("JAX has no CUDA plugin")
    params, grads = problem({"w": (6, 9), "b": (5,)}, steps=8)
    result = run("jax-jit", RULES[name], params, grads)
    distance = error(result, run("numpy", RULES[name], params, grads, "float64"), params)
    assert distance < (5e-3 if name == "muon" else 1e-3)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_diagnostics_come_from_the_kernel_and_a_skip_is_named_without_a_wait(name):
    params = on_device((6, 12), (1500,))
    named = zip(("matrix", "vector"), params, strict=True)
    optimizer = tw.torch.Optimizer(named, tw.Recipe(RULES[name], clip=tw.Clip()), diagnostics=True)
    before = [x.detach().clone() for x in params]
    set_grads(params, 0)
    optimizer.step()
    assert_fused(optimizer)
    for figures, x, old in zip(optimizer.diagnostics().values(), params, before, strict=True):
        expected = [y.detach().square().mean().sqrt().item() for y in (x.grad, x - old, x)]
        assert list(figures.values()) == pytest.approx(expected, rel=1e-4)
    params[1].grad[7] = torch.nan
    optimizer.step()
    with pytest.warns(RuntimeWarning, match="the gradient of vector is not finite"):
        assert optimizer.diagnostics()["matrix"]["update_rms"] == 0
