"""A run that moves between frameworks and optimisers follows the run that stayed."""

from dataclasses import replace

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from harness import ALL_RULES, error, from_channels_last, problem, start
from snapshot_helpers import (
    GRADS,
    SHAPES,
    START,
    JaxRun,
    KerasRun,
    TorchRun,
    assert_same_snapshot,
    assert_same_weights,
    moved,
)

import talweg as tw
from talweg.rules.base import keeps_average

pytestmark = pytest.mark.filterwarnings("error:.*(im|ex)port_state")
SCHEDULE = tw.schedules.Cosine(20, warmup=2)
RAMP = tw.schedules.SparsityRamp(final=0.5, begin=1, end=11)
RUNS = (TorchRun, JaxRun, KerasRun)


def full_recipe(rule):
    if isinstance(rule, tw.Adafactor):  # a framework that gives heads an axis would factor those
        rule = replace(rule, min_dim_to_factor=7)
    prune = tw.Prune(RAMP, every=2, include=("*conv*", "*mix*"))
    average = None if keeps_average(rule) else tw.Average(0.8)
    return tw.Recipe(rule, SCHEDULE, tw.Clip(20.0), prune, average=average)


@pytest.mark.parametrize("name", [*ALL_RULES, "auto"])
@pytest.mark.sampled
def test_every_rule_goes_round_the_frameworks_between_refreshes_and_in_mid_ramp(name, tmp_path):
    recipe = tw.auto(20) if name == "auto" else full_recipe(ALL_RULES[name])
    stayed, run = TorchRun(recipe).train(GRADS), TorchRun(recipe).train(GRADS[:5])
    for kind, grads in ((JaxRun, GRADS[5:8]), (KerasRun, GRADS[8:10]), (TorchRun, GRADS[10:])):
        run.export().save(tmp_path / "run.safetensors")
        snapshot = tw.Snapshot.load(tmp_path / "run.safetensors")
        run = kind(snapshot.recipe, run.weights()).take(snapshot)
        again = run.export()
        assert_same_snapshot(run.take(again).export(), again)
        run.train(grads)
    assert error(run.weights(), stayed.weights(), START) < 1e-3
    assert run.optimizer.stats()["step"] == len(GRADS)
    if recipe.averages:
        with run.optimizer.averaged(), stayed.optimizer.averaged():
            assert error(run.weights(), stayed.weights(), START) < 1e-3


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((TorchRun, name) for name in ALL_RULES), (JaxRun, "nested"), (KerasRun, "adafactor")],
)
def test_a_round_trip_within_a_framework_changes_no_bit(kind, name):
    recipe = full_recipe(ALL_RULES[name])
    stayed = kind(recipe).train(GRADS[:5])
    snapshot, weights = stayed.export(), stayed.weights()
    stayed.train(GRADS[5:8])  # which must not reach the snapshot
    resumed = kind(recipe, weights).take(snapshot).train(GRADS[5:8])
    assert_same_weights(resumed, stayed)
    assert_same_snapshot(resumed.export(), stayed.export())


def test_each_parameter_keeps_its_own_count():
    grads = [
        {k: x for k, x in grad.items() if i > 2 or k != "mix.weight"}
        for i, grad in enumerate(GRADS)
    ]
    stayed = TorchRun(tw.AdamW(0.01)).train(grads[:8])
    run = moved(TorchRun(tw.AdamW(0.01)).train(grads[:5]), JaxRun, tw.AdamW(0.01)).train(grads[5:8])
    assert run.export().counts["params/mix/kernel"] == 5
    assert error(run.weights(), stayed.weights(), START) < 1e-5
    with pytest.warns(UserWarning, match="one count for all .* mix/kernel has had 5"):
        moved(run, KerasRun, keras.optimizers.AdamW(0.01))


# Narrow state

BIG = {"a.weight": (70, 64), "b.weight": (64, 128), "b.bias": (64,)}


def exported(run, recipe):
    if hasattr(run, "state"):
        return tw.jax.export_state(run.state, run.values, recipe)
    driver = tw.torch if isinstance(run.optimizer, torch.optim.Optimizer) else tw.keras
    return driver.export_state(run.optimizer)


def take(run, snapshot):
    if hasattr(run, "state"):
        run.state = tw.jax.import_state(run.state, snapshot, run.values)
    else:
        driver = tw.torch if isinstance(run.optimizer, torch.optim.Optimizer) else tw.keras
        driver.import_state(run.optimizer, snapshot)


@pytest.mark.parametrize("path", ["torch-eager", "jax-jit", "keras-eager"])
@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_narrow_state_and_carries_return_to_the_same_codes_and_travel_to_within_one(
    path, state_dtype
):
    recipe = tw.Recipe(tw.Muon(0.01), state_dtype=state_dtype, kahan=True)
    params, grads = problem(BIG, steps=5)
    with (
        start(path, recipe, params, "bfloat16") as run,
        start("torch-eager", recipe, params, "bfloat16") as other,
    ):
        for grad in grads[:3]:
            run.step(grad)
        snapshot, weights = exported(run, recipe), run.params()
        ends = []
        for _ in range(2):
            for grad in grads[3:]:
                run.step(grad)
            ends.append(run.params())
            run.restart(weights)
            take(run, snapshot)
        np.testing.assert_equal(*ends)

        other.restart(weights)
        take(other, snapshot)
        for name in ("a.weight", "b.weight"):
            before, after = snapshot.arrays(name), exported(other, recipe).arrays(name)
            np.testing.assert_equal(after["carry"], before["carry"])
            assert before["carry"].any()
            # The codes of a signed slot lie furthest apart at its strip's largest value.
            assert abs(after["m"] - before["m"]).max() <= abs(before["m"]).max() * 2 / 127


def test_state_changes_its_width_on_the_way():
    params, grads = problem(BIG, steps=3)
    narrow = tw.Recipe(tw.AdamW(), state_dtype="int8")
    with start("jax-jit", tw.AdamW(), params) as wide, start("torch-eager", narrow, params) as run:
        for grad in grads:
            wide.step(grad)
        take(run, exported(wide, None))
        state = run.optimizer.state[run.values["a.weight"]]
        assert (state["m"].dtype, state["v"].dtype) == (torch.int8, torch.uint8)
        v = from_channels_last("a.weight", wide.state.slots["adamw"]["v"]["a.weight"])
        found = exported(run, None).arrays("a.weight")["v"]
        assert abs(found**0.5 - v**0.5).max() <= v.max() ** 0.5 / 255


# The frameworks' own optimisers


def torch_adamw(model, **options):
    matrices, vectors = (
        [x for x in model.parameters() if (x.ndim > 1) == wanted] for wanted in (True, False)
    )
    return torch.optim.AdamW(
        [{"params": vectors}, {"params": matrices}], 0.01, weight_decay=0.1, **options
    )


@pytest.mark.parametrize("fused", [False, True])
def test_from_optax_to_talweg_in_torch_and_on_to_torch_optim(fused):
    tx = optax.adamw(0.01, weight_decay=0.1)
    run = moved(JaxRun(tx).train(GRADS[:4]), TorchRun, tw.AdamW(0.01, weight_decay=0.1))
    run = moved(run.train(GRADS[4:8]), TorchRun, lambda model: torch_adamw(model, fused=fused))
    assert error(run.train(GRADS[8:]).weights(), JaxRun(tx).train(GRADS).weights(), START) < 1e-5


def test_adamw_goes_round_the_frameworks_own_optimisers():
    run = TorchRun(lambda model: torch_adamw(model, eps=1e-12)).train(GRADS[:3])
    stayed = TorchRun(lambda model: torch_adamw(model, eps=1e-12)).train(GRADS[:9])
    run = moved(run, KerasRun, keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-12)).train(GRADS[3:6])
    run = moved(run, JaxRun, optax.adamw(0.01, eps=1e-12, weight_decay=0.1)).train(GRADS[6:9])
    assert error(run.weights(), stayed.weights(), START) < 1e-5


def test_sgd_goes_round_them_though_keras_sums_the_rate_too():
    def in_torch(model):
        return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    summing = tw.SGD(0.01, 0.9, rate_in_momentum=True)
    run = TorchRun(in_torch).train(GRADS[:2])
    run = KerasRun(keras.optimizers.SGD(0.01, 0.9), run.weights()).take(run.export(step=2))
    run = moved(run.train(GRADS[2:4]), JaxRun, optax.sgd(0.01, 0.9)).train(GRADS[4:6])
    run = JaxRun(summing, run.weights()).take(run.export(step=6), recipe=summing).train(GRADS[6:8])
    assert run.export().step == 8
    run = moved(run, TorchRun, in_torch).train(GRADS[8:])
    assert error(run.weights(), TorchRun(in_torch).train(GRADS).weights(), START) < 1e-5
    with pytest.warns(UserWarning, match="does not count its steps.*step="):
        assert run.export().step == 0


def test_optax_schedules_and_wrappers_go_on_from_the_step():
    recipe = tw.Recipe(tw.Adam(0.01), SCHEDULE, tw.Clip(5.0), tw.Prune(RAMP, every=2))
    adam = optax.inject_hyperparams(optax.adam)(tw.jax.schedule(SCHEDULE, 0.01))
    tx = optax.chain(optax.clip_by_global_norm(5.0), adam, tw.jax.pruner(recipe.prune))
    run = moved(TorchRun(recipe).train(GRADS[:4]), JaxRun, optax.apply_if_finite(tx, 3))
    run = moved(run.train(GRADS[4:8]), TorchRun, recipe).train(GRADS[8:])
    assert error(run.weights(), TorchRun(recipe).train(GRADS).weights(), START) < 1e-4


def test_a_partition_of_optimisers_is_read_by_parameter():
    def labels(params):
        return jax.tree.map(lambda x: "matrix" if x.ndim == 4 else "rest", params)

    tx = optax.partition(
        {"matrix": optax.sgd(0.01, 0.9), "rest": tw.jax.optimizer(tw.Adam(0.01))}, labels
    )
    recipe = tw.Recipe(tw.Adam(0.01), overrides={"conv*": tw.SGD(0.01, 0.9)})
    run = moved(TorchRun(recipe).train(GRADS[:3]), JaxRun, tx).train(GRADS[3:6])
    run = moved(run, TorchRun, recipe).train(GRADS[6:])
    assert error(run.weights(), TorchRun(recipe).train(GRADS).weights(), START) < 1e-5


def test_what_else_an_optax_state_holds_is_named_or_cleared():
    snapshot = TorchRun(tw.AdamW()).train(GRADS[:2]).export()
    with pytest.warns(UserWarning, match=r"no place for this state: \[1\].scale"):
        run = JaxRun(optax.chain(optax.adamw(0.1), optax.contrib.reduce_on_plateau())).take(
            snapshot
        )
    assert (run.state[0][0].count, run.state[1].count) == (2, 0)

    run = JaxRun(optax.MultiSteps(optax.adamw(optax.linear_schedule(1, 0, 9)), 4)).take(snapshot)
    assert (run.state.gradient_step, run.state.inner_opt_state[2].count) == (2, 2)

    run = JaxRun(optax.sgd(0.1, 0.9)).train(GRADS[:1]).take(snapshot, strict=False)
    assert not any(x.any() for x in jax.tree.leaves(run.state))


def test_a_jax_state_without_its_recipe_warns_where_the_recipe_matters():
    rule = tw.SGD(0.1, 0.9, rate_in_momentum=True)
    run = JaxRun(rule).train(GRADS[:1])
    with pytest.warns(UserWarning, match="depend on rate_in_momentum.*pass recipe="):
        other = TorchRun(rule).take(tw.jax.export_state(run.state, run.params))
    m = other.export().arrays("mix.weight")["m"]
    np.testing.assert_allclose(m, 0.1 * GRADS[0]["mix.weight"], rtol=1e-6)


def test_keras_own_average_and_accumulation_go_on():
    recipe = tw.Recipe(tw.Adam(0.01, eps=1e-7, eps_on="raw"), average=tw.Average(0.7))
    adam = keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.7)
    run = moved(TorchRun(recipe).train(GRADS[:3]), KerasRun, adam).train(GRADS[3:6])
    run, stayed = moved(run, TorchRun, recipe), TorchRun(recipe).train(GRADS[:6])
    with run.optimizer.averaged(), stayed.optimizer.averaged():
        assert error(run.weights(), stayed.weights(), START) < 1e-5

    adam = keras.optimizers.Adam(0.01, gradient_accumulation_steps=2)
    run = moved(TorchRun(recipe.rule).train(GRADS[:3]), KerasRun, adam).train([GRADS[3]])
    with pytest.raises(ValueError, match="accumulated 1 of a step's 2"):
        run.export()
    stayed = TorchRun(recipe.rule).train(GRADS[:4])
    assert error(run.train([GRADS[3]]).weights(), stayed.weights(), START) < 1e-5


@pytest.mark.parametrize(
    ("kind", "optimizer", "message"),
    [
        (
            TorchRun,
            lambda model: torch.optim.RMSprop(model.parameters()),
            "this is a torch.*RMSprop",
        ),
        (JaxRun, optax.rmsprop(0.01), r"one that has \[0\].nu"),
        (KerasRun, keras.optimizers.Lion(), "this is a keras.*Lion"),
    ],
)
def test_other_optimisers_are_refused_by_name(kind, optimizer, message):
    with pytest.raises(TypeError, match=message):
        kind(optimizer).export()


def test_the_two_kinds_of_amsgrad_are_told_apart():
    run = JaxRun(optax.amsgrad(0.01)).train(GRADS[:3])
    with pytest.raises(ValueError, match="only one of the two has max_of"):
        moved(run, TorchRun, lambda model: torch.optim.Adam(model.parameters(), amsgrad=True))
    other = moved(run, TorchRun, tw.preset("optax.amsgrad", learning_rate=0.01)).train(GRADS[3:6])
    assert error(other.weights(), run.train(GRADS[3:6]).weights(), START) < 1e-5


# Another recipe


@pytest.mark.parametrize("kind", RUNS)
def test_from_adamw_to_muon_the_embeddings_keep_their_moments_and_the_masks_stay(kind):
    before = tw.Recipe(tw.AdamW(0.01), SCHEDULE, prune=tw.Prune(RAMP, every=2))
    run = TorchRun(before).train(GRADS[:5])
    snapshot, after = run.export(), kind(replace(before, rule=tw.Muon(0.01)), run.weights())
    if kind is not JaxRun:  # its state is not written in place, and must be a new one
        after.train(GRADS[:1])
    untouched = after.export()
    with pytest.raises(ValueError, match=r"(?s)its rule was adamw and is now muon.*strict=False"):
        after.take(snapshot)
    assert_same_snapshot(after.export(), untouched)

    report = after.take(snapshot, strict=False).report
    assert (len(report.fresh), len(report.kept), report.unused) == (7, 7, ())
    found = TorchRun(replace(before, rule=tw.Muon(0.01))).take(after.export()).export()
    assert found.step == 5
    for name, shape in SHAPES.items():
        arrays, old = found.arrays(name), snapshot.arrays(name)
        if len(shape) > 1 and name not in ("embed.weight", "head.weight"):
            assert found.counts[name] == 0 and not arrays["m"].any()
            np.testing.assert_equal(arrays["mask"], old["mask"])
        else:
            assert found.counts[name] == 5
            np.testing.assert_equal(arrays, old)


def test_jax_warns_of_what_starts_afresh_and_needs_a_new_state_for_it():
    snapshot, run = TorchRun(tw.AdamW()).train(GRADS[:1]).export(), JaxRun(tw.Muon())
    with pytest.warns(UserWarning, match="these start afresh: params/attn/"):
        state = tw.jax.import_state(run.state, snapshot, run.params, strict=False)
    with pytest.raises(ValueError, match=r"pass tx.init\(params\)"):
        tw.jax.import_state(state, snapshot, run.params, strict=False, report=True)


def test_masks_averages_and_slots_of_the_run_are_not_lost_in_silence():
    snapshot = TorchRun(full_recipe(ALL_RULES["prodigy"])).train(GRADS[:3]).export()
    with pytest.raises(ValueError, match=r"(?s)average of embed.*pruning mask of conv.*left out"):
        TorchRun(ALL_RULES["prodigy"]).take(snapshot)
    with pytest.warns(UserWarning) as caught:
        run = TorchRun(tw.Recipe(tw.SGD(), average=tw.Average())).take(snapshot, strict=False)
    assert [str(x.message) for x in caught] == [f"import_state: {x}" for x in run.report.notes]
    for part in ("mask of conv", "the run's 'prodigy d' is left out", "starts anew with its rule"):
        assert part in str(run.report)


def test_an_average_that_a_frameworks_own_optimiser_never_had_starts_from_the_weights():
    run = TorchRun(torch_adamw).train(GRADS[:3])
    for kind in RUNS:
        with pytest.warns(UserWarning, match="the average of .* starts now"):
            found = moved(run, kind, tw.Recipe(tw.AdamW(0.01), average=tw.Average(0.9))).export()
        (name,) = (name for name in found.counts if "mix" in name)
        np.testing.assert_equal(found.arrays(name)["weight_average"], run.weights()["mix.weight"])


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_masks_that_the_snapshot_lacks_make_up_for_the_last_choice(kind, scope):
    """The ramp is over, so there will be no other. A model that is sparse keeps its zeros."""
    prune = tw.Prune(tw.schedules.SparsityRamp(final=0.5, end=2), scope=scope, include="*[wm]i*")
    run = TorchRun(torch_adamw).train(GRADS[:3])
    run.model["wide"].weight.data[::2] = 0
    sizes = [abs(run.weights()[f"{layer}.weight"]) for layer in ("wide", "mix")]
    recipe = tw.Recipe(tw.AdamW(0.01), prune=prune)
    options = {"recipe": recipe} if kind is JaxRun else {}
    with pytest.warns(UserWarning, match="masks of .* are chosen now"):
        after = moved(run, kind, recipe, **options).train(GRADS[3:5])
    for layer, size in zip(("wide", "mix"), sizes, strict=True):
        rivals = np.concatenate(sizes, None) if scope == "global" else size
        np.testing.assert_equal(after.weights()[f"{layer}.weight"] == 0, size < np.median(rivals))


@pytest.mark.parametrize("kind", RUNS)
def test_masks_are_chosen_again_for_other_settings_whose_ramp_is_over(kind):
    def recipe(final, end):
        ramp = tw.schedules.SparsityRamp(final=final, end=end)
        return tw.Recipe(tw.AdamW(0.01), prune=tw.Prune(ramp, include="*wide*"))

    def zeros(after):
        options = {"recipe": after} if kind is JaxRun else {}
        return moved(run, kind, after, **options).train(GRADS[3:4]).weights()["wide.weight"] == 0

    run = TorchRun(recipe(0.25, end=2)).train(GRADS[:3])
    size = abs(run.weights()["wide.weight"])
    with pytest.warns(UserWarning, match="masks of .* are chosen now"):
        np.testing.assert_equal(zeros(recipe(0.5, end=2)), size < np.median(size))
    for same_for_now in (recipe(0.25, end=2), recipe(0.5, end=9)):
        np.testing.assert_equal(zeros(same_for_now), size == 0)


@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_new_masks_leave_a_tensor_of_zeros_free_to_learn(scope):
    prune = tw.Prune(tw.schedules.SparsityRamp(final=0.5, end=2), scope=scope, include="*[wm]i*")
    run = TorchRun(torch_adamw).train(GRADS[:3])
    run.model["wide"].weight.data.zero_()
    with pytest.warns(UserWarning, match="all zeros stays free"):
        after = moved(run, TorchRun, tw.Recipe(tw.AdamW(0.01), prune=prune)).train(GRADS[3:4])
    assert after.weights()["wide.weight"].all()
    assert np.mean(after.weights()["mix.weight"] == 0) == 0.5


def test_a_pruner_after_optax_gets_its_masks_from_the_recipe():
    prune = tw.Prune(tw.schedules.SparsityRamp(final=0.5, end=2), include="*wide*")
    run, tx = (
        TorchRun(torch_adamw).train(GRADS[:3]),
        optax.chain(optax.adamw(0.01), tw.jax.pruner(prune)),
    )
    size = abs(run.weights()["wide.weight"])
    with pytest.warns(UserWarning, match="masks of .* are chosen now"):
        after = moved(run, JaxRun, tx, recipe=tw.Recipe(tw.AdamW(), prune=prune)).train(GRADS[3:4])
    np.testing.assert_equal(after.weights()["wide.weight"] == 0, size < np.median(size))


def test_jax_says_that_it_cannot_choose_masks_without_the_recipe():
    run = JaxRun(tw.Recipe(tw.AdamW(0.01), prune=tw.Prune(0.5)))
    with pytest.warns(UserWarning, match="will not be pruned until .* recipe="):
        run.take(TorchRun(torch_adamw).train(GRADS[:1]).export())


def test_other_blocks_are_refused_and_another_factoring_is_converted():
    snapshot = TorchRun(ALL_RULES["soap"]).train(GRADS[:2]).export()
    with pytest.raises(ValueError, match=r"mix.weight: its statistics are for .*block_size"):
        TorchRun(replace(ALL_RULES["soap"], block_size=7)).take(snapshot)

    factored = TorchRun(tw.Adafactor(min_dim_to_factor=7)).train(GRADS[:2])
    with pytest.warns(UserWarning, match="second moment of mix.weight is factored along other"):
        whole = moved(factored, TorchRun, tw.Adafactor(factor=None))
    rows, columns = (factored.export().arrays("mix.weight")[k].ravel() for k in ("rows", "columns"))
    expected = np.outer(rows, columns) / rows.mean()
    np.testing.assert_allclose(whole.export().arrays("mix.weight")["v"], expected, rtol=1e-6)


def test_a_rate_that_was_set_from_outside_is_not_dropped_in_silence():
    run = TorchRun(tw.AdamW(0.01))
    run.optimizer.param_groups[0]["lr"] = 0.002
    with pytest.warns(UserWarning, match="a rate of 0.002, and now takes it at 0.01"):
        moved(run, KerasRun, tw.AdamW(0.01))


@pytest.mark.parametrize("kind", [TorchRun, KerasRun])
def test_swapped_in_averages_refuse_both_ways(kind):
    run = kind(tw.Recipe(tw.AdamW(), average=tw.Average())).train(GRADS[:1])
    snapshot = run.export()
    for action in (run.export, lambda: run.take(snapshot)):
        with run.optimizer.averaged(), pytest.raises(RuntimeError, match="swapped in"):
            action()
