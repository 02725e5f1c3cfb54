"""`talweg.jax.optimizer` among optax's wrappers, on any pytree, and what reads its state."""

import re
import runpy
import warnings
from pathlib import Path

import flax.linen as linen
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from harness import RULES
from jax.experimental.sparse import BCOO
from jax_helpers import RAMP, advance, arrays, assert_close, bits, quick_jit, stepper, train

import talweg as tw
from talweg.engine import batched

DESCENT = tw.SGD(lr=0.5)


def rules_of(recipe, params, **options):
    return {row.name: row.rule for row in tw.jax.explain(recipe, params, **options)}


def types(tree):
    return jax.tree.map(jax.typeof, tree)


# As a transformation


def test_a_chain_follows_optax_eagerly_and_under_jit():
    params, grads = arrays()
    clip = optax.clip_by_global_norm(1.0)
    ours = optax.chain(clip, tw.jax.optimizer(tw.AdamW(0.01, weight_decay=0.1)))
    expected, _ = train(optax.chain(clip, optax.adamw(0.01, weight_decay=0.1)), params, grads)
    for jit in (False, True):
        result, state = train(ours, params, grads, jit)
        assert_close(result, expected)
        assert tw.jax.stats(state)["step"] == 4


def test_it_is_a_transformation_that_takes_extra_arguments():
    optimizer, params = tw.jax.optimizer(DESCENT), arrays()[0]
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    init, update = optimizer
    updates, _ = update(params, init(params), value=1.0, value_fn=print)
    assert_close(updates, optax.tree.scale(-0.5, params))


@pytest.mark.parametrize(
    "params",
    [np.ones((2, 2)), 1.0, {}, [(np.ones(2), None), {3: np.ones(()), 10: np.ones((0, 4))}]],
    ids=["array", "number", "empty", "nested"],
)
def test_any_pytree(params):
    result, _ = train(DESCENT, params, [params], jit=False)
    assert_close(result, optax.tree.scale(0.5, params))


def test_a_missing_gradient_leaves_its_parameter_and_state_alone():
    params, grads = arrays({"v": (3, 3), "w": (3, 3)}, 2)
    optimizer = tw.jax.optimizer(RULES["muon"])
    first, before = train(optimizer, params, grads[:1], jit=False)
    second, after = stepper(optimizer)(first, before, grads[1] | {"v": None})
    assert bits(second["v"]) == bits(first["v"])
    assert bits(second["w"]) != bits(first["w"])
    old, new = (state.slots["muon"]["m"] for state in (before, after))
    assert [bits(new[name]) == bits(old[name]) for name in "vw"] == [True, False]
    assert after.counts.tolist() == [1, 2]


def test_a_sparse_gradient_is_summed_and_lazy_says_that_it_has_no_effect():
    table, rows = (
        jnp.zeros((4, 2)),
        BCOO((jnp.ones((3, 2)), jnp.array([[1], [1], [3]])), shape=(4, 2)),
    )
    with pytest.warns(UserWarning, match="lazy=True has no effect"):
        result, _ = train(tw.Recipe(DESCENT, lazy=True), table, [rows], jit=False)
    assert result[:, 0].tolist() == [0, -1, 0, -0.5]


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (tw.AdamW(), "AdamW"),
        (tw.Adafactor(), "Adafactor"),
        (tw.Recipe(DESCENT, prune=RAMP), "pruning"),
        (tw.Recipe(DESCENT, kahan=True), "Kahan compensation"),
    ],
)
def test_params_are_asked_for_by_what_reads_them(recipe, reason):
    optimizer, params = tw.jax.optimizer(recipe), {"w": np.ones((2, 2), "float16")}
    with pytest.raises(ValueError, match=f"{reason} reads the value of w, so pass params"):
        optimizer.update(params, optimizer.init(params))


def test_bad_input_is_named():
    optimizer, params = tw.jax.optimizer(DESCENT), arrays()[0]
    state = optimizer.init(params)
    per_replica = tw.jax.optimizer(tw.Recipe(DESCENT, clip=tw.Clip(per_replica=True)))
    huge = jax.ShapeDtypeStruct((10**6, 4), "float32")
    attempts = {
        r"b has shape \(6,\), and its gradient \(1,\)": lambda: optimizer.update(
            params | {"b": np.ones(1)}, state, params
        ),
        "differ in structure": lambda: optimizer.update([1.0], state, params),
        "each replica's own gradient": lambda: per_replica.update(params, state, params),
        "ids is int32": lambda: optimizer.init({"ids": np.arange(3)}),
        "have the name 'a/b'": lambda: optimizer.init({"a/b": 1.0, "a": {"b": 1.0}}),
        "Lower block_size": lambda: tw.jax.optimizer(tw.SOAP(block_size=10**6)).init(huge),
        "expected a Recipe": lambda: tw.jax.optimizer(optax.sgd(1.0)),
        "takes a talweg.Prune": lambda: tw.jax.pruner(0.5),
        "no state of talweg's": lambda: tw.jax.stats(optax.sgd(1.0).init(params)),
        "outside jit": lambda: jax.jit(tw.jax.stats)(state),
        "nothing is pruned": lambda: tw.jax.to_sparse(params, state),
    }
    for message, attempt in attempts.items():
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()


def test_an_override_that_matches_nothing_warns_once():
    params, grads = arrays()
    with pytest.warns(UserWarning, match="matches no parameter") as caught:
        train(tw.Recipe(DESCENT, overrides={"x*": tw.Adam()}), params, grads)
    assert len(caught) == 1


# Inside optax's wrappers


def wrapped(rule):
    def make(lr):
        return tw.jax.optimizer(tw.Recipe(rule.with_settings(lr=lr), prune=RAMP, kahan=True))

    return optax.MultiSteps(optax.apply_if_finite(optax.inject_hyperparams(make)(2**-6), 3), 2)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_state_keeps_its_structure_and_types_inside_wrappers(name, dtype):
    optimizer, params = wrapped(RULES[name]), arrays(dtype=dtype)[0]
    state = optimizer.init(params)
    after = jax.eval_shape(stepper(optimizer), params, state, params)
    assert types(after) == types((params, state))


def test_wrappers_change_nothing_but_what_they_are_for():
    rule, (params, grads) = RULES["adamw"].with_settings(lr=2**-6), arrays(dtype="bfloat16")
    expected, _ = train(tw.Recipe(rule, prune=RAMP, kahan=True), params, grads)
    result, state = train(wrapped(rule), params, [grad for grad in grads for _ in range(2)])
    assert_close(result, expected, 0)
    assert tw.jax.stats(state)["step"] == 4


def test_injected_values_take_effect_without_compiling_again():
    def make(lr, momentum):
        return tw.jax.optimizer(tw.Recipe(DESCENT, overrides={"*": tw.SGD(lr, momentum)}))

    optimizer, compiled = optax.inject_hyperparams(make)(1.0, 0.0), []
    state, one = optimizer.init(jnp.ones(())), jnp.ones(())
    _, state = optimizer.update(one, state, one)
    state.hyperparams.update(lr=jnp.float32(0.25), momentum=jnp.float32(0.5))

    def listen(event, *args, **kwargs):
        compiled.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        update, _ = optimizer.update(one, state, one)
    finally:
        if hasattr(jax.monitoring, "unregister_event_duration_listener"):
            jax.monitoring.unregister_event_duration_listener(listen)
        else:  # JAX 0.8.0
            jax.monitoring.clear_event_listeners()
    assert (update, compiled) == (-0.25 * 1.5, [])


def test_a_partition_has_the_roles_of_the_whole_model():
    """The second layer is the last that Muon is shown, and still no head."""
    shapes = {f"Dense_{i}/kernel": (3, 3) for i in range(3)}
    (params, grads), rule = arrays(shapes), RULES["muon"]
    parts = {"hidden": rule, "head": rule.companion(), "unused": tw.SOAP()}
    labels = dict(zip(shapes, ["hidden", "hidden", "head"], strict=True))
    split = optax.multi_transform({k: tw.jax.optimizer(x) for k, x in parts.items()}, labels)
    result, state = train(split, params, grads)
    assert_close(result, train(rule, params, grads)[0])
    assert tw.jax.stats(state)["step"] == 4


def test_a_schedule_serves_optax():
    schedule = tw.jax.schedule(tw.schedules.Warmup(4), lr=2.0)
    assert [schedule(count) for count in (0, 1, 9)] == [0, 0.5, 2]
    assert train(optax.sgd(schedule), 0.0, [1.0] * 6)[0] == -(0.5 + 1 + 1.5 + 2 + 2)


# State that mirrors the parameters


def is_masked(x):
    return isinstance(x, optax.MaskedNode)


@pytest.mark.parametrize("name", RULES)
def test_map_params_visits_what_has_a_value_for_each_weight(name):
    recipe = tw.Recipe(RULES[name], prune=RAMP, overrides={"b": tw.Adam()}, kahan=True)
    optimizer = optax.chain(optax.clip(1.0), tw.jax.optimizer(recipe))
    params = {"w": np.ones((7, 9), "float16"), "b": np.ones(9), "head": np.ones((9, 2))}
    state, seen = jax.eval_shape(optimizer.init, params), []

    def visit(x, param):
        seen.extend([] if is_masked(x) else [(x.shape, param.shape)])
        return x

    with warnings.catch_warnings(action="error"):
        assert optax.tree.map_params(optimizer, visit, state, params, is_leaf=is_masked) == state
    per_weight = [x for x in jax.tree.leaves(state) if x.shape in map(np.shape, params.values())]
    assert all(shape == expected for shape, expected in seen)
    assert len(seen) == len(per_weight) >= 4


@pytest.mark.parametrize("name", ["adamw", "soap"])
def test_flax_finds_the_partitioning_of_the_state(name):
    start = linen.with_partitioning(linen.zeros_init(), (None, "model"))
    model = linen.Sequential([linen.Dense(8, kernel_init=start) for _ in range(2)])
    optimizer = tw.jax.optimizer(tw.Recipe(RULES[name], prune=RAMP))

    def create():
        params = model.init(jax.random.key(0), jnp.ones(4))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=optimizer)

    run = jax.eval_shape(create)
    specs = linen.get_partition_spec(run).opt_state
    for tree in (specs.slots[name]["m"], specs.slots[name]["v"], specs.masks):
        assert tree["layers_0"]["kernel"] == jax.sharding.PartitionSpec(None, "model")
    bare = linen.unbox(run.params)
    _, after = jax.eval_shape(optimizer.update, bare, run.opt_state, bare)
    assert jax.tree.structure(after) == jax.tree.structure(run.opt_state)


# Chunks and batches


@pytest.mark.parametrize("name", ["muon", "shampoo", "soap"])
def test_chunks_and_batches_change_no_number(name, monkeypatch):
    """Eight parameters share a bucket, and two of them fall out of step. The ninth goes after."""
    monkeypatch.setattr(batched, "_ON_CPU", 8 * 16)
    params, grads = harness.problem({f"w{i}": (4, 4) for i in range(9)}, 7)
    for step in (0, 1, 3):
        del grads[step]["w1"], grads[step]["w5"]
    recipe = tw.Recipe(RULES[name], skip_nonfinite=True)
    poisoned = grads[2] | {"w0": grads[2]["w0"] * np.nan}
    result = harness.run("jax-jit", recipe, params, [*grads[:2], poisoned, *grads[2:]], "float64")
    assert harness.error(result, harness.one_at_a_time(recipe, params, grads), params) < 1e-8


def test_temporaries_do_not_grow_with_the_layers(monkeypatch):
    monkeypatch.setattr(batched, "_ON_CPU", 64 * 256)

    def temporaries(layers):
        optimizer = tw.jax.optimizer(tw.Muon(rounds=2))
        params = [jax.ShapeDtypeStruct((64, 256), "float32")] * layers
        step = quick_jit(stepper(optimizer), donate_argnums=(0, 1))
        lowered = step.lower(params, jax.eval_shape(optimizer.init, params), params)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(9) < 1.5 * temporaries(3)


def test_a_cpu_decomposes_one_matrix_at_a_time():
    """Two batches at once can deadlock jaxlib on two cores."""
    stack = jax.ShapeDtypeStruct((5, 3, 3), "float32")
    program = jax.jit(lambda a: tw.linalg.inverse_root(a, 4)).lower(stack).as_text()
    assert set(re.findall(r"syevd.*?tensor<(\d+)x3x3", program)) == {"1"}


# Names and layouts


class Linen(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.MultiHeadAttention(2)(linen.Embed(10, 4)(ids))
        for _ in range(11):
            x = linen.Dense(
                4, kernel_init=linen.with_partitioning(linen.zeros_init(), (None, None))
            )(x)
        return x


def test_linen_has_its_head_and_its_attention_found():
    params = jax.eval_shape(Linen().init, jax.random.key(0), np.zeros((1, 3), "int32"))
    rows = {row.name: row for row in tw.jax.explain(tw.Muon(), params)}
    others = [name for name, row in rows.items() if row.role not in ("hidden", "vector")]
    assert others == ["params/Dense_10/kernel", "params/Embed_0/embedding"]
    assert rows["params/MultiHeadAttention_0/query/kernel"].blocks == "1 of 4x4"


def test_nnx_names_have_no_value_in_them():
    def model():
        layers = (nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.state(nnx.Sequential(*layers))

    rules = rules_of(tw.Muon(), nnx.eval_shape(model))
    assert rules == {"layers/0/kernel": "Muon", "layers/1/kernel": "AdamW"}


def test_names_can_tell_the_first_layer_from_the_last():
    params = {name: {"w": np.ones((2, 2))} for name in ("out", "stem", "trunk")}
    assert rules_of(tw.Muon(), params) == {"stem/w": "Muon", "trunk/w": "Muon", "out/w": "AdamW"}


def test_layouts_say_which_axis_holds_the_inputs():
    weight, recipe = (
        np.arange(1.0, 17).reshape(4, 4),
        tw.Recipe(DESCENT, prune=tw.Prune(pattern=(2, 4))),
    )
    for layouts, kept in ((None, weight > 8), ({"*": "oi"}, weight.T > 8)):
        result, _ = train(tw.jax.optimizer(recipe, layouts=layouts), weight, [weight * 0])
        np.testing.assert_array_equal(result != 0, kept)


def test_the_flax_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flax_nnx.py"))
    loss, stats = example["main"]()
    assert loss < 0.02
    assert (stats["step"], stats["sparsity"]) == (300, 0.5)


def test_the_costly_part_of_a_step_does_not_grow_with_the_layers():
    def products(rule, layers):
        optimizer = tw.jax.optimizer(rule)
        params = [jax.ShapeDtypeStruct((6, 12), "float32")] * layers
        state = jax.eval_shape(optimizer.init, params)
        return str(jax.make_jaxpr(optimizer.update)(params, state, params)).count("dot_general")

    for rule in (RULES["shampoo"], RULES["soap"], RULES["muon"]):
        assert products(rule, 9) == products(rule, 18) > 0


# Field cases and low precision


@pytest.mark.parametrize("name", RULES)
def test_float16_through_zero_non_finite_and_ordinary_gradients(name):
    rule = RULES[name].with_settings(weight_decay=0.0)
    prune = tw.Prune(tw.schedules.SparsityRamp(final=0.5, begin=3, end=3))
    optimizer = tw.jax.optimizer(tw.Recipe(rule, prune=prune, skip_nonfinite=True))
    shapes = {"w": (6, 6), "scalar": (), "one": (1,), "empty": (0, 4)}
    (params, grads), step = arrays(shapes, dtype="float16"), quick_jit(stepper(optimizer))

    still, state = advance(
        step, params, optimizer.init(params), [optax.tree.zeros_like(params)] * 3
    )
    assert bits(still) == bits(params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))

    bad = [grads[0] | {"one": np.full(1, x, "float16")} for x in (np.nan, np.inf)]
    still, skipped = advance(step, params, state, bad)
    assert bits((still, skipped._replace(counters=state.counters))) == bits((params, state))

    assert all(np.isfinite(x).all() for x in jax.tree.leaves(skipped))
    assert tw.jax.stats(skipped)["grad_norm"] == np.inf

    result, state = advance(step, params, skipped, grads)
    stats = tw.jax.stats(state)
    assert (stats["step"], stats["skipped"], stats["root_failures"]) == (7, 2, 0)
    np.testing.assert_array_equal(result["w"] != 0, state.masks["w"])
    assert np.isfinite(result["w"]).all() and np.mean(result["w"] == 0) == 0.5


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_rank_one_then_zero_then_overflowing_gradients(name):
    rng, weight = np.random.default_rng(0), jnp.zeros((784, 8))
    rank_one = np.outer(rng.normal(size=784), rng.normal(size=8)).astype("float32")
    optimizer = tw.jax.optimizer(type(RULES[name])(block_size=196, refresh_every=1))
    step = quick_jit(stepper(optimizer))
    result, state = advance(
        step, weight, optimizer.init(weight), [rank_one] * 2 + [rank_one * 0] * 2
    )
    assert np.isfinite(result).all() and np.abs(result).max() > 0
    assert tw.jax.stats(state)["root_failures"] == 0
    with pytest.warns(RuntimeWarning, match="10 refreshes in a row") as caught:
        result, state = jax.block_until_ready(advance(step, result, state, [rank_one * 1e25] * 12))
    assert len(caught) == 1
    assert tw.jax.stats(state)["root_failures"] >= 4 * 11


@pytest.mark.parametrize("warn", [True, False])
def test_a_long_streak_of_skips_warns_once_unless_told_not_to(warn):
    optimizer = tw.jax.optimizer(tw.Recipe(DESCENT, clip=tw.Clip()), warn=warn)
    with warnings.catch_warnings(record=True, action="always") as caught:
        _, state = train(optimizer, jnp.ones(()), [np.nan] * 45)
        assert tw.jax.stats(state)["skipped"] == 45
    assert ["skipped 20 steps" in str(x.message) for x in caught] == [True] * warn
    traced = jax.jit(optimizer.update).trace(1.0, state)
    assert not traced.jaxpr.effects, "an effect takes every step off jit's fast path"
    assert ("callback" in traced.lower().as_text()) == warn


def test_runs_can_be_vmapped():
    def run(lr):
        return train(tw.Recipe(tw.SGD(lr), clip=tw.Clip(10.0)), 0.0, [1.0] * 2, jit=False)

    results, states = jax.vmap(run)(jnp.array([1.0, 2.0]))
    assert results.tolist() == [-2, -4]
    with pytest.raises(ValueError, match="runs that differ"):
        tw.jax.stats(states)


@pytest.mark.parametrize(("kahan", "moved"), [(True, 0.1), (False, 0.0)])
def test_kahan_keeps_small_updates_of_bfloat16(kahan, moved):
    optimizer, ones = (
        tw.jax.optimizer(tw.Recipe(tw.SGD(1e-4), kahan=kahan)),
        jnp.ones(8, "bfloat16"),
    )
    start = ones, optimizer.init(ones)
    result, _ = jax.lax.fori_loop(0, 1000, lambda _, run: stepper(optimizer)(*run, ones), start)
    assert 1 - np.float64(result).mean() == pytest.approx(moved, rel=0.02)


@pytest.mark.parametrize(
    ("weights", "gradients"), [("bfloat16", "float32"), ("float32", "bfloat16")]
)
def test_zeros_are_exact_when_gradients_have_another_type(weights, gradients):
    params, grads = arrays(dtype=weights)[0], arrays(dtype=gradients)[1]
    result, _ = train(tw.Recipe(RULES["adamw"], prune=tw.Prune(0.75)), params, grads[:1])
    assert (result["w"].dtype, np.mean(result["w"] == 0)) == (weights, 0.75)


# Pruning after another optimiser


def test_the_pruner_after_optax_equals_the_recipe():
    params, grads = harness.problem({"w": (6, 6), "b": (6,)}, 8)
    recipe = tw.Recipe(tw.AdamW(0.01, weight_decay=0.1), prune=RAMP)
    chain = optax.chain(optax.adamw(0.01, weight_decay=0.1), tw.jax.pruner(RAMP))
    result, state = train(chain, params, grads)
    assert_close(result, harness.run("numpy", recipe, params, grads, "float64"))
    assert tw.jax.stats(state) == {"step": 8, "sparsity": 0.5, "sparsity_by_tensor": {"w": 0.5}}
    assert tw.jax.explain(recipe, params, state).sparsity == 0.5

    sparse = tw.jax.to_sparse(result, state)
    assert (list(sparse), sparse["w"].nse) == (["w"], 18)
    np.testing.assert_array_equal(sparse["w"].todense(), result["w"])
    with pytest.raises(ValueError, match=r"prunes w of shape \(6, 6\)"):
        tw.jax.to_sparse({"b": result["b"]}, state)
