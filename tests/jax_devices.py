"""Checks that need several devices. JAX fixes their number at start-up, so this is a script.

It prints a JSON table of each check's failure, or null. test_jax_devices.py runs it.
With --all, every rule runs in every set-up.
"""

import json
import re
import sys
import traceback
import warnings
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import RULES
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import talweg as tw
from talweg.jax import _placement

STEPS = 5
SHAPES = {"first": (6, 12), "second": (12, 6), "third": (6, 18), "bias": (18,)}


def model(params, x):
    return jnp.tanh(jnp.tanh(x @ params["first"]) @ params["second"]) @ params["third"]


def loss(params, batch):
    return jnp.mean((model(params, batch[0]) + params["bias"] - batch[1]) ** 2)


def problem():
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal(shape) / 3 for name, shape in SHAPES.items()}
    return params, [(rng.normal(size=(24, 6)), rng.normal(size=(24, 18))) for _ in range(STEPS)]


def full_recipe(rule):
    ramp = tw.schedules.SparsityRamp(final=0.5, end=3)
    recipe = tw.auto(100) if rule == "auto" else tw.Recipe(RULES[rule])
    return replace(recipe, clip=tw.Clip(0.1), prune=tw.Prune(ramp, every=2, scope="global"))


def mesh_of(devices, kind=AxisType.Auto):
    return jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices])


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def mapped(step, devices, **options):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh_of(devices), **specs, **options))


def train(step, params, state, batches):
    for batch in batches:
        params, state, value, norm = step(params, state, batch)
    return params, state, value, norm


@cache
def on_one_device(rule):
    step, (params, batches) = tw.jax.train_step(loss, full_recipe(rule)), problem()
    return train(step, params, step.init(params), batches)


def under_shard_map(recipe, devices, **options):
    step, (params, batches) = tw.jax.train_step(loss, recipe, axis_name="data"), problem()
    params = put(params, mesh_of(devices))
    return train(mapped(step, devices, **options), params, step.init(params), batches)


def under_pmap(recipe, devices):
    step, (params, batches) = tw.jax.train_step(loss, recipe, axis_name="data"), problem()
    start = jax.tree.map(lambda x: np.stack([x] * devices), (params, step.init(params)))
    batches = jax.tree.map(lambda x: x.reshape(devices, -1, x.shape[1]), batches)
    result = train(jax.pmap(step, "data", devices=jax.devices()[:devices]), *start, batches)
    result = jax.tree.map(np.asarray, result)
    assert tw.jax.stats(result[1])["step"] == STEPS
    for x in jax.tree.leaves(result):
        assert len({replica.tobytes() for replica in x}) == 1
    return jax.tree.map(lambda x: jnp.asarray(x[0]), result)


def on_mesh(recipe, devices, kind=AxisType.Auto):
    """Parameters and batches are both sharded, and the step is compiled once."""
    mesh, (params, batches) = mesh_of(devices, kind), problem()
    replicate = partial(jax.sharding.reshard, out_shardings=NamedSharding(mesh, P()))
    explicit = kind == AxisType.Explicit
    step = tw.jax.train_step((lambda p, b: loss(replicate(p), b)) if explicit else loss, recipe)
    params = put(params, mesh, "data")
    start = params, step.init(params)
    with jax.set_mesh(mesh):
        result = train(step, *start, put(batches, mesh, "data"))
    assert_sharded_alike(result[:2], start)
    return result


SETUPS = {
    "shard_map": under_shard_map,
    "unchecked shard_map": partial(under_shard_map, check_vma=False),
    "pmap": under_pmap,
    "mesh": on_mesh,
    "explicit mesh": partial(on_mesh, kind=AxisType.Explicit),
}


def same_as_one_device(rule, setup, devices):
    params, state, value, norm = result = SETUPS[setup](full_recipe(rule), devices)
    expected = on_one_device(rule)
    assert expected[3] > 0.1, "the gradient is too small to be clipped"
    close((params, value, norm), (expected[0], *expected[2:]))
    assert tw.jax.stats(state)["sparsity"] == 0.5
    for x in jax.tree.leaves(result):
        if x.sharding.is_fully_replicated:
            assert len({np.asarray(shard.data).tobytes() for shard in x.addressable_shards}) == 1


def close(result, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-9), result, expected)


def linear(params, batch):
    """Its gradient is the mean of the batch."""
    return jnp.mean(params * batch)


def clipping(per_replica, expected):
    recipe = tw.Recipe(tw.SGD(lr=1.0), clip=tw.Clip(1.0, per_replica))
    step, batch = tw.jax.train_step(linear, recipe, axis_name="data"), np.array([10.0, -9.0])
    params, _, _, norm = mapped(step, 2)(0.0, step.init(0.0), batch)
    close((params, norm), (expected, 0.5))

    bare = tw.jax.optimizer(recipe, axis_name="data")
    update = mapped(lambda p, state, grads: bare.update(grads[0], state, p)[0], 2)
    close(update(0.0, bare.init(0.0), batch), expected)


def reduced_gradients_are_not_clipped_by_replica():
    recipe, batch = tw.Recipe(tw.SGD(), clip=tw.Clip(per_replica=True)), np.array([10.0, -9.0])
    bare, step = tw.jax.optimizer(recipe, axis_name="data"), tw.jax.train_step(linear, recipe)
    state, sharded = bare.init(0.0), NamedSharding(mesh_of(2), P("data"))
    chained = tw.jax.train_step(linear, optax.chain(bare), axis_name="data")
    attempts = [
        mapped(lambda p, state, batch: bare.update(jax.grad(linear)(p, batch), state, p), 2),
        mapped(step, 2, check_vma=False),
        lambda p, state, batch: mapped(chained, 2, check_vma=False)(p, (state,), batch),
        lambda p, state, batch: step(p, state, jax.device_put(batch, sharded)),
        jax.jit(step, in_shardings=(None, None, sharded)),
    ]
    for attempt in attempts:
        with pytest.raises(Exception, match="each replica's own gradient"):
            attempt(0.0, state, batch)
    close(step(0.0, state, np.array([10.0]))[0], -1e-3)


def replicas_weigh_by_their_examples():
    """The second replica has nothing but padding, so its own loss is NaN."""
    values, real = np.arange(12.0), np.array([1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1.0])

    def masked(params, batch):
        return jnp.sum(params * batch[0] * batch[1]) / jnp.sum(batch[1])

    for optimizer, parts in ((tw.SGD(lr=1.0), 3), (optax.sgd(1.0), 1)):
        options = {"axis_name": "data", "micro_batches": parts, "count": lambda b: b[1].sum()}
        step = tw.jax.train_step(masked, optimizer, **options)
        params, _, value, _ = mapped(step, 3)(1.0, step.init(1.0), (values, real))
        close((params, value), (1 - 15 / 4, 15 / 4))


def all_replicas_skip_and_one_warns():
    recipe = tw.Recipe(tw.AdamW(), clip=tw.Clip(per_replica=True))
    step = tw.jax.train_step(linear, recipe, axis_name="data")
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = [np.array([1.0, np.nan])] * 25
        params, state, *_ = train(mapped(step, 2), jnp.ones(()), step.init(1.0), batches)
        assert (params, tw.jax.stats(state)["skipped"]) == (1.0, 25)
    assert sum("skipped 20 steps" in str(warning.message) for warning in caught) == 1


def a_loss_that_would_scale_the_gradient_is_refused():
    steps = {
        "give train_step that axis_name": tw.jax.train_step(linear, tw.SGD()),
        "already reduced": tw.jax.train_step(
            lambda *args: jax.lax.pmean(linear(*args), "data"), tw.SGD(), axis_name="data"
        ),
    }
    for message, step in steps.items():
        with pytest.raises(ValueError, match=message):
            mapped(step, 2)(0.0, step.init(0.0), np.ones(2))


def only_the_batch_is_sharded():
    """In micro-batches of 5 and of 4, of which the devices divide only the second."""
    step = tw.jax.train_step(loss, full_recipe("soap"), micro_batches=5)
    params, batches = problem()
    mesh = mesh_of(2, AxisType.Explicit)
    with jax.set_mesh(mesh):
        result = train(step, params, step.init(params), put(batches, mesh, "data"))
    close(result[0], on_one_device("soap")[0])


def state_inherits_sharding():
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        params = {"w": put(np.ones((8, 12)), mesh, "data", "model"), "b": put(np.ones(12), mesh)}
        init = tw.jax.optimizer(tw.Recipe(tw.AdamW(), prune=tw.Prune(0.5))).init
        with jax.set_mesh(mesh):
            traced = jax.jit(init)(params)
        for state in (init(params), traced):
            for x in (tree["w"] for tree in (*state.slots["adamw"].values(), state.masks)):
                assert x.sharding.is_equivalent_to(params["w"].sharding, 2)
        state = tw.jax.optimizer(tw.SOAP(block_size=4)).init(params)
        for x in (state.slots["soap"]["m"]["w"], *jax.tree.leaves(state.statistics)):
            assert x.addressable_shards[0].data.size == x.size // 4


def state_keeps_its_sharding_whatever_that_of_the_gradient():
    """The parameters have one shape and different shardings, and must not be tied together."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    specs = {"a": (), "b": ("data",), "c": (None, "model")}
    params = {name: put(np.eye(4), mesh, *spec) for name, spec in specs.items()}
    grads = put(dict.fromkeys(specs, np.ones((4, 4))), mesh, "model", "data")
    optimizer = tw.jax.optimizer(tw.SGD(lr=0.5, momentum=0.9))
    state = optimizer.init(params)
    assert_sharded_alike(optimizer.update(grads, state, params), (params, state))

    def total(grads):
        return optimizer.update(grads, state, params)[0]["b"].sum()

    close(jax.grad(total)(grads)["b"], np.full((4, 4), -0.5))
    close(
        jax.vmap(total)(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), grads)), np.array([-8, -16])
    )


def sharded_state_stays_so_without_sharding_groups():
    mesh = mesh_of(2)
    params, grads = put(np.eye(4), mesh, "data"), put(np.ones((4, 4)), mesh)
    optimizer = tw.jax.optimizer(tw.QHM(lr=0.5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "jax.extend.mlir.dialects.sdy", None)
        _placement._grouping_primitive.cache_clear()
        state = jax.jit(optimizer.init)(params)
        program = jax.jit(optimizer.update).lower(grads, state, params)
    _placement._grouping_primitive.cache_clear()
    assert "sharding_group" not in program.as_text()
    result = program.compile()(grads, state, params)
    assert_sharded_alike(result, (params, optimizer.init(params)))
    plain = jax.device_get((grads, state, params))
    close(result[0], optimizer.update(*plain)[0])


def narrow_state_is_sharded_and_nothing_is_gathered():
    """Rows of whole strips need no exchange. Other shapes give the same numbers all the same."""
    optimizer, rng = tw.jax.optimizer(tw.Recipe(tw.AdamW(), state_dtype="int8")), np.random
    update = jax.jit(optimizer.update)
    for kind, shape in [(AxisType.Auto, (8, 512)), (AxisType.Explicit, (70, 150))]:
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        grad = rng.default_rng(0).standard_normal(shape, "float32")
        results = []
        for x in (jnp.asarray(grad), put(grad, mesh, "data", "model")):
            state = first = optimizer.init(x)
            for _ in range(2):
                delta, state = update(x, state, x)
            results.append(delta)
        np.testing.assert_allclose(*results, rtol=1e-5)
        assert_sharded_alike(state, first)
        assert state.slots["adamw"]["m"].addressable_shards[0].data.size == grad.size // 4
        if shape[1] == 512:
            program = update.lower(x, state, x).compile().as_text()
            assert not re.search("all-gather|all-to-all|collective-permute", program)


def a_snapshot_leaves_one_mesh_and_is_sharded_for_another():
    optimizer, params = tw.jax.optimizer(RULES["muon"]), problem()[0]
    before, after = (put(params, mesh_of(devices), "data") for devices in (2, 3))
    state = jax.jit(optimizer.update)(before, optimizer.init(before), before)[1]
    snapshot, fresh = tw.jax.export_state(state, before), optimizer.init(after)
    moved = tw.jax.import_state(fresh, snapshot, after)
    assert_sharded_alike(moved, fresh)
    jax.tree.map(np.testing.assert_array_equal, moved, state)


def assert_sharded_alike(result, expected):
    for x, like in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        assert x.sharding.is_equivalent_to(like.sharding, like.ndim), (x.sharding, like.sharding)


def refreshes_are_divided():
    """Each of three devices decomposes three of the seven blocks, in a loop since it is a CPU."""
    params, batches = problem()
    for axis_name in ("data", None):
        step = tw.jax.train_step(loss, RULES["shampoo"], axis_name=axis_name)
        arguments = put(params, mesh_of(3)), step.init(params), put(batches[0], mesh_of(3), "data")
        program = (mapped(step, 3) if axis_name else step).trace(*arguments).jaxpr
        assert re.findall(r"length=(\d+)", str(program)) == ["3"]


CHECKS = {
    "clipped after the reduction": partial(clipping, False, -0.5),
    "clipped by replica": partial(clipping, True, 0.0),
    **{
        check.__name__: check
        for check in (
            reduced_gradients_are_not_clipped_by_replica,
            replicas_weigh_by_their_examples,
            all_replicas_skip_and_one_warns,
            a_loss_that_would_scale_the_gradient_is_refused,
            only_the_batch_is_sharded,
            state_inherits_sharding,
            state_keeps_its_sharding_whatever_that_of_the_gradient,
            sharded_state_stays_so_without_sharding_groups,
            narrow_state_is_sharded_and_nothing_is_gathered,
            refreshes_are_divided,
            a_snapshot_leaves_one_mesh_and_is_sharded_for_another,
        )
    },
}


def _grid(everything):
    """Rules × set-ups × 2 and 3 devices. Unless `everything`, two set-ups for each rule."""
    for i, rule in enumerate([*RULES, "auto"]):
        for j, setup in enumerate(SETUPS):
            for devices in (2, 3):
                sampled = j == (i + 2 * devices) % len(SETUPS)
                if everything or sampled or (rule, devices) in (("shampoo", 3), ("auto", 2)):
                    check = partial(same_as_one_device, rule, setup, devices)
                    yield f"{rule}, {setup} of {devices}", check


CHECKS |= _grid(everything="--all" in sys.argv)

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    failures = {}
    for name, check in CHECKS.items():
        try:
            failures[name] = check()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
