"""8-bit and bfloat16 state: its codes, its size, and how closely a run follows float32's."""

import re
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from harness import COMPILED, RULES, error, problem, run, start
from hypothesis import given, settings
from hypothesis import strategies as st
from run_slot_rules import DoG
from torch import nn
from torch_helpers import assert_identical, every_rule, leaves, set_grads, snapshot

import talweg as tw
from talweg.engine import narrow
from talweg.ops import host
from talweg.rules import Slot

WIDTHS = ("int8", "bfloat16")
# Rows of whole strips; strips that run across rows and end short; a kernel; a vector; a small one.
SHAPES = {"a": (32, 128), "b": (70, 150), "c": (16, 32, 3, 3), "v": (4100,), "small": (7, 5)}
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)

pytestmark = pytest.mark.filterwarnings("ignore:.*came without names")


@dataclass(frozen=True)
class Homemade(tw.Rule):
    """Adam without its corrections, which says nothing of what its slots hold."""

    name = "homemade"
    lr: float = 0.01
    weight_decay: float = 0.0
    first: float = 0.0

    def slots(self, shape):
        return {"m": Slot(shape), "v": Slot(shape, self.first)}

    def update(self, xp, grad, param, state, c):
        m, v = 0.9 * state["m"] + 0.1 * grad, 0.999 * state["v"] + 0.001 * grad * grad
        return -c.lr * m / (xp.sqrt(v) + 1e-30), {"m": m, "v": v}


del tw.Rule._members["homemade"]


def larger_blocks(rule):
    return rule.with_checked_settings(block_size=64) if hasattr(rule, "block_size") else rule


def in_width(rule, width, **options):
    return tw.Recipe(larger_blocks(rule), state_dtype=width, **options)


def steps_of(recipe, grads, fused=True):
    """Each step of one tensor that is put back to zero in between."""
    param = torch.zeros(grads.shape[1:], requires_grad=True)
    optimizer, steps = tw.torch.Optimizer([param], recipe, fused=fused), []
    for grad in grads:
        param.grad = grad
        optimizer.step()
        steps.append(param.detach().clone())
        param.detach().zero_()
    return torch.stack(steps)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# The codes


def test_the_first_codes_are_the_published_formulas_to_within_one():
    (param,) = leaves((33, 128))
    set_grads([param], 0)
    optimizer = tw.torch.Optimizer([param], in_width(tw.AdamW(), "int8"))
    optimizer.step()
    state, m, root = optimizer.state[param], 0.1 * param.grad, 0.001**0.5 * param.grad.abs()
    s, r = m.abs().amax(1, keepdim=True), root.amax(1, keepdim=True)
    torch.testing.assert_close([state["m_signed_scales"], state["v_nonnegative_scales"]], [s, r])
    assert (state["m"].dtype, state["v"].dtype) == (torch.int8, torch.uint8)
    assert (state["m"] - 254 * m / (s + m.abs())).abs().max() < 1
    assert (state["v"] - (255 * root / r).clamp(min=1)).abs().max() < 1


@quick
@given(st.sampled_from(list(narrow.SCALED)), st.integers(1, 700), st.integers(-18, 18))
def test_decoded_values_encode_to_the_same_codes(kind, size, exponent):
    rng, codes = np.random.default_rng(size), {"x": narrow.SCALED[kind]}
    x = np.float32(rng.standard_normal(size) * 10.0 ** rng.uniform(exponent - 3, exponent, size))
    like = {f"x_{kind}_scales": np.zeros(-(-size // 128))}
    x = x * x if kind == "nonnegative" else x
    first = narrow.encode(host, codes, like, {"x": x}, seed=size)
    values = narrow.decode(host, codes, first, "float32")
    again = narrow.encode(host, codes, like, values)
    if np.abs(x).max() > 1e-30:  # below that, the smallest codes are denormal
        np.testing.assert_equal(again, first)
    assert np.abs(values["x"] - x).max() <= 0.016 * np.abs(x).max() + 1e-37


@pytest.mark.parametrize("code", [*narrow.SCALED.values(), narrow.BFloat16()], ids=repr)
def test_rounding_is_right_on_average(code):
    x = np.float32(np.linspace(0.1, 1, 128))
    like, total = {code.scales_key("x"): np.zeros(1)}, np.zeros(128)
    for seed in narrow.seeds(np.arange(1000, dtype="int32"), 0):
        encoded = narrow.encode(host, {"x": code}, like, {"x": x}, seed)
        total += narrow.decode(host, {"x": code}, encoded, "float32")["x"]
    np.testing.assert_allclose(total / 1000, x, rtol=2e-4)  # a code is 4e-3 to 5e-2


# Every rule, on every path


@every_rule
@pytest.mark.sampled
def test_the_kernels_follow_float32_and_equal_the_eager_path(rule):
    params, grads = problem(SHAPES, steps=6)
    wide = run("torch-eager", larger_blocks(rule), params, grads)
    for width, tolerance in [("int8", 0.02), ("bfloat16", 0.005)]:
        # A sign that flips beside zero costs a whole step, however close the momentum is.
        tolerance *= 5 if re.search("sign|lion|cautious", rule.name) else 1
        eager = run("torch-eager", in_width(rule, width), params, grads)
        assert error(eager, wide, params) < tolerance
        assert np.array_equal(eager["small"], wide["small"])
        if width == "int8" or rule.name in ("adamw", "soap"):
            with start("torch-fused", in_width(rule, width), params) as fused:
                for grad in grads:
                    fused.step(grad)
                assert {row.path for row in fused.optimizer.explain()} == {"fused: Numba"}
                assert error(fused.params(), eager, params) < tolerance / 10


@pytest.mark.parametrize(
    ("path", "name", "width"),
    [
        *((path, x, "int8") for path in COMPILED[1:] for x in ("adamw", "muon", "adafactor")),
        *((path, "adamw", "bfloat16") for path in COMPILED[1:]),
        ("jax-jit", "soap", "int8"),
        ("keras-eager", "soap", "int8"),
    ],
)
@pytest.mark.sampled
def test_jax_and_keras_follow_float32_skip_and_resume(path, name, width):
    params, grads = problem({key: SHAPES[key] for key in ("a", "b", "small")}, steps=6)
    recipe = in_width(RULES[name], width, skip_nonfinite=True)
    with start(path, recipe, params) as training:
        for grad in grads[:3]:
            training.step(grad)
        saved, middle = training.save(), training.params()
        training.step({key: x * np.nan for key, x in grads[0].items()})
        for grad in grads[3:]:
            training.step(grad)
        result = training.params()
        training.restart(middle)
        training.load(saved)
        for grad in grads[3:]:
            training.step(grad)
        np.testing.assert_equal(training.params(), result)
    wide = run("numpy", replace(recipe, state_dtype="float32"), params, grads, "float64")
    assert 1e-4 < error(result, wide, params) < (0.02 if width == "int8" else 0.005)


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize("rule", [Homemade(first=0.1), DoG(0.1)], ids=lambda rule: rule.name)
def test_a_users_rule_gets_it_too(rule, path):
    params, grads = problem({"b": SHAPES["b"]}, steps=4)
    result = run(path, in_width(rule, "int8"), params, grads)
    assert error(result, run("numpy", rule, params, grads, "float64"), params) < 0.02


@pytest.mark.parametrize("fused", [True, False])
def test_strips_follow_the_storage_order(fused):
    """So a kernel in channels-last order takes the steps of its own memory, read as it lies."""
    (plain,) = leaves((16, 3, 3, 32))
    permuted = plain.detach().clone().permute(0, 3, 1, 2).requires_grad_()
    for param, grads in [(plain, lambda x: x), (permuted, lambda x: x.permute(0, 3, 1, 2))]:
        optimizer = tw.torch.Optimizer([param], in_width(tw.AdamW(0.1), "int8"), fused=fused)
        for step in range(3):
            param.grad = grads(noise(*plain.shape, seed=step))
            optimizer.step()
    assert_identical(permuted.permute(0, 2, 3, 1), plain)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_parameters_rounding_does_not_depend_on_its_neighbours_in_a_launch(name):
    results = []
    for others_step in (True, False):
        params = leaves(*[(64, 64)] * 3)
        optimizer = tw.torch.Optimizer(params, in_width(RULES[name], "int8"))
        for step in range(3):
            set_grads(params, step)
            params[0].grad = params[0].grad if others_step else None
            optimizer.step()
        results.append([x[1:] for x in snapshot(optimizer)])
    assert_identical(*results)


# Slow averages


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("rule", [tw.AdamW(), Homemade()], ids=lambda rule: rule.name)
def test_steps_come_back_after_half_of_a_strips_gradients_fall_thirtyfold(rule, width):
    """With β2 = 0.999, and rounding to the nearest code, they stay 30 times too short."""
    signs, quiet = noise(97, 32, 128).sign(), torch.arange(128) % 2 == 0
    sizes = []
    for recipe in (tw.Recipe(rule), in_width(rule, width)):
        param = torch.zeros(32, 128, requires_grad=True)
        optimizer = tw.torch.Optimizer([param], recipe)
        fallen = torch.where(quiet, signs / 30, signs)
        for step in range(8500):
            param.grad = (signs if step < 500 else fallen)[step % 97]
            if step == 8499:
                param.detach().zero_()
                param.grad = param.grad.abs()
            optimizer.step()
        sizes.append(param.detach()[:, quiet].abs().mean())
    assert sizes[1] / sizes[0] == pytest.approx(1, abs=0.1)


def test_amsgrads_maximum_does_not_creep_up_on_rounding():
    sizes = torch.where(torch.arange(4096) % 2 == 0, 0.01, 1.0)
    grads, rule = sizes * (0.3 + noise(6000, 4096)), tw.Adam(amsgrad=True)
    wide, result = (steps_of(x, grads)[-1000:, ::2].mean() for x in (rule, in_width(rule, "int8")))
    assert result / wide == pytest.approx(1, abs=0.05)


def test_shampoos_step_on_gradients_of_low_rank_keeps_its_direction():
    grads, rule = noise(64, 4) @ noise(12, 4, 4, seed=1) @ noise(4, 128, seed=2), tw.Shampoo()
    wide, result = (steps_of(x, grads)[-1].flatten() for x in (rule, in_width(rule, "int8")))
    assert torch.cosine_similarity(wide, result, 0) > 0.99  # with a narrow momentum, it is 0.1


@pytest.mark.parametrize("width", WIDTHS)
def test_a_slow_momentum_crosses_zero(width):
    grads = torch.ones(3000, 4096)
    grads[1000:, ::2] = -0.3
    rule = tw.QHM(0.1, momentum=0.999, nu=1.0)
    wide, result = (steps_of(recipe, grads)[-1] for recipe in (rule, in_width(rule, width)))
    torch.testing.assert_close(result, wide, rtol=0.15, atol=0)


# No step is much larger than float32's


@quick
@given(
    name=st.sampled_from([*RULES, "homemade"]),
    width=st.sampled_from(WIDTHS),
    exponent=st.integers(-12, 12),
    loud=st.sampled_from([1.0, 1e3, 1e6]),
    columns=st.integers(64, 300),
)
def test_no_step_is_more_than_a_few_times_float32s(name, width, exponent, loud, columns):
    rule = larger_blocks(RULES.get(name, Homemade()))
    grads = noise(12, 65, columns, seed=columns) * 10.0**exponent / (loud if exponent > 6 else 1)
    grads.view(12, -1)[:, ::100] *= loud
    grads[:, 7], grads[5] = 0, 0
    wide, result = (steps_of(x, grads, fused=False) for x in (rule, in_width(rule, width)))
    assert result.isfinite().all()
    assert (result.abs().amax((1, 2)) <= 2 * wide.abs().amax((1, 2))).all()


@pytest.mark.parametrize("rule", [tw.AdamW(eps=0.0), Homemade()], ids=lambda rule: rule.name)
@pytest.mark.parametrize("loud", [30, 300, 1e6])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_a_quiet_weight_never_leaps_beside_a_loud_one(rule, loud, size):
    grads, quiet = noise(300, 4100) * size, torch.arange(4100) % 128 > 0
    grads[:, ~quiet] *= loud
    wide, result = (steps_of(x, grads)[:, quiet].abs() for x in (rule, in_width(rule, "int8")))
    assert result.max() <= 4 * wide.max()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_zero_gradients_move_nothing(name, width):
    assert not steps_of(in_width(RULES[name], width), torch.zeros(3, 65, 70)).any()


def test_a_square_that_overflows_stops_no_neighbour_for_good():
    grads = noise(3, 4096)
    grads[1, 5] = 1e30
    assert steps_of(in_width(tw.AdamW(), "int8"), grads).isfinite().all()


# The remainder of half-precision weights


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("path", "dtype"),
    [*((x, "bfloat16") for x in ("torch-eager", *COMPILED)), ("torch-fused", "float16")],
)
def test_steps_far_below_a_weights_last_digit_add_up(path, dtype, width):
    """Each is a thousandth of that digit or less, in weights of very different sizes."""
    rng, digit = np.random.default_rng(0), {"bfloat16": 2**-7, "float16": 2**-10}[dtype]
    weights = 2.0 ** rng.integers(-6, 7, 4096) * (1 + rng.integers(128, size=4096) / 128)
    grad = 2.0 ** np.floor(np.log2(weights)) * rng.choice([-1, 1], 4096)
    steps = 3000 if path == "torch-fused" else 300
    recipe = in_width(tw.SGD(3 * digit / steps), width, kahan=True)
    result = run(path, recipe, {"w": weights}, [{"w": grad}] * steps, dtype)["w"]
    missed = np.abs(result - (weights - 3 * digit * grad)) / np.abs(digit * grad)
    assert missed.max() <= 1 and missed.mean() < 0.05


@pytest.mark.parametrize("fused", [True, False])
def test_pruned_half_precision_weights_stay_zero_and_follow_float32(fused):
    params, grads = problem({"a": (32, 128), "b": (70, 150)}, steps=6)
    recipe = in_width(tw.Muon(0.02), "int8", prune=tw.Prune(0.5, every=100), kahan=True)
    path = "torch-fused" if fused else "torch-eager"
    result = run(path, recipe, params, grads, "bfloat16")
    wide = run(path, replace(recipe, state_dtype="float32"), params, grads, "bfloat16")
    assert [np.mean(x == 0) for x in result.values()] == [0.5, 0.5]
    assert error(result, wide, params) < 0.01


# Sparse gradients


@pytest.mark.parametrize("columns", [48, 128, 200])
def test_a_lazy_step_touches_only_its_rows(columns):
    tables = [nn.Embedding(100, columns, sparse=True) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())
    first = tables[0].weight.detach().clone()
    for table, width in zip(tables, ("float32", "int8"), strict=True):
        optimizer = tw.torch.Optimizer(table, in_width(tw.AdamW(0.1), width, lazy=True))
        for step in range(6):
            rows = torch.tensor([1, 5, 5, 10 + step])
            table.zero_grad()
            (table(rows) * noise(4, columns, seed=step)).sum().backward()
            before = snapshot(optimizer)[1][0]
            optimizer.step()
    assert (tables[1].weight - tables[0].weight).norm() < 0.02 * (tables[0].weight - first).norm()
    for key, x in optimizer.state[table.weight].items():
        assert key == "step" or torch.equal(x[6:15], before[key][6:15])


def test_lazy_rows_that_share_their_scales_are_refused():
    (param,) = leaves((100, 48))
    param.grad = torch.eye(100, 48).to_sparse(1)
    optimizer = tw.torch.Optimizer([param], in_width(tw.AdamW(), "int8", lazy=True))
    with pytest.raises(ValueError, match="shares its scales among the rows"):
        optimizer.step()


# Settings and sizes


def bytes_a_weight(recipe, dtype=torch.float32):
    model = nn.Linear(512, 256, bias=False, dtype=dtype)
    optimizer = tw.torch.Optimizer(model, recipe, roles={"weight": "hidden"})
    held = sum(x.nbytes for key, x in optimizer.state[model.weight].items() if key != "step")
    shapes = {"weight": jnp.zeros((512, 256), str(dtype).removeprefix("torch."))}
    in_jax = tw.jax.explain(recipe, shapes, roles={"weight": "hidden"})
    assert held == optimizer.explain().state_bytes == in_jax.state_bytes
    return held / model.weight.numel()


def test_explain_counts_the_real_bytes():
    assert bytes_a_weight(in_width(tw.AdamW(), "int8")) == 2 + 8 / 128
    assert bytes_a_weight(in_width(tw.AdamW(), "bfloat16")) == 4
    assert bytes_a_weight(in_width(tw.AdamW(), "int8", wide_slots=["v"])) == 5 + 4 / 128
    assert bytes_a_weight(in_width(tw.AdamW(), "int8", kahan=True), torch.bfloat16) == 3 + 8 / 128
    assert bytes_a_weight(in_width(tw.Muon(), "int8", kahan=True), torch.bfloat16) == 2 + 4 / 128
    assert bytes_a_weight(in_width(tw.SOAP(), "int8")) == 16 + 2 + 8 / 64  # statistics stay wide


def test_an_override_sets_a_parameters_width():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    tables = {"0.*": {"state_dtype": "float32"}, "1.*": {"state_dtype": "bfloat16"}}
    recipe = tw.Recipe.from_dict(in_width(tw.AdamW(), "int8", overrides=tables).to_dict())
    state = tw.torch.Optimizer(model, recipe).state
    widths = [state[param]["m"].dtype.itemsize for param in model.parameters()]
    assert widths == [4, 4, 2, 4, 1, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.Recipe(tw.AdamW(), state_dtype="int4"), "state_dtype cannot be 'int4'"),
        (lambda: tw.Recipe(tw.AdamW(), overrides={"*": {"state_dtype": 8}}), "must be one of"),
        (lambda: tw.Recipe(tw.AdamW(), wide_slots=["nu"]), "no rule has a slot 'nu'"),
        (lambda: Slot((3,), kind="positive"), "kind cannot be 'positive'"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adamw", {"mu_dtype": jnp.bfloat16}),
        ("sgd", {"momentum": 0.9, "accumulator_dtype": "bfloat16"}),
        ("adafactor", {"momentum": 0.9, "dtype_momentum": jnp.bfloat16}),
    ],
)
def test_presets_keep_in_bfloat16_what_optax_does(name, arguments):
    params, grads = problem({"v": (5000,)}, steps=5)
    recipe = tw.preset(f"optax.{name}", learning_rate=0.01, **arguments)
    results, widths = [], []
    for optimizer in (getattr(optax, name)(0.01, **arguments), tw.jax.optimizer(recipe)):
        values = {"v": jnp.float32(params["v"])}
        state = optimizer.init(values)
        for grad in grads:
            updates, state = optimizer.update({"v": jnp.float32(grad["v"])}, state, values)
            values = optax.apply_updates(values, updates)
        results.append(values)
        arrays = jax.tree.leaves(state)
        widths.append(sorted(x.dtype.name for x in arrays if x.size == 5000))
    assert widths[0] == widths[1] and "bfloat16" in widths[1]
    assert error(*results, params) < 0.005
