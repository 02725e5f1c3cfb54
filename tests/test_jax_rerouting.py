"""State that was routed otherwise is refused, with the arguments that restore it."""

import ast
import pickle
import re
from pathlib import Path

import jax
import jax_checkpoints as checkpoints
import pytest
from jax_helpers import assert_close, bits, quick_jit, stepper
from jax_rerouted import MUON, RUNS, drawn, optimizer, scanned, squares, tagger

import talweg as tw

FIXTURE = Path(__file__).parent / "fixtures" / "pickles" / "jax_rerouted_format1.pickle"
SAVED = pickle.loads(FIXTURE.read_bytes())


def printed(action):
    """The `roles` and `layouts` in the error that `action` raises."""
    with pytest.raises(ValueError, match="roles=") as caught:
        action()
    tables = re.findall(r"(roles|layouts)=(\{.*?\})", str(caught.value))
    return {key: ast.literal_eval(text) for key, text in tables}


def upgraded(name, transformation, **options):
    target = jax.eval_shape(transformation.init, drawn(RUNS[name][0], 0))
    return tw.jax.upgrade(SAVED[name]["state"], target, **options)


def assert_goes_on(name, transformation, **options):
    grads = drawn(RUNS[name][0], 3)
    params = jax.tree.structure(grads).unflatten(SAVED[name]["params"])
    state = upgraded(name, transformation, **options)
    params, _ = quick_jit(stepper(transformation))(params, state, grads)
    assert_close(jax.tree.leaves(params), SAVED[name]["after"], 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "scanned",
        "routed",
        "equinox",
        "equinox with layouts",
        "squares",
        "2:4",
        "adafactor",
        "pruner",
    ],
)
def test_format_1_goes_on_with_the_printed_arguments(name):
    _, make, layouts = RUNS[name]
    hints = printed(lambda: upgraded(name, make(layouts=layouts)))
    assert_goes_on(name, make(**hints))


def test_a_run_whose_layouts_were_todays_needs_nothing():
    assert_goes_on("scanned with layouts", MUON())


def test_square_matrices_need_the_old_layouts_to_be_named():
    name, layouts = "squares with layouts", {"*weight": "oi"}
    with pytest.raises(ValueError, match=r"which way round a/weight lay.*to `upgrade`"):
        upgraded(name, MUON(layouts=layouts))
    assert_goes_on(name, MUON(), layouts=layouts)
    with pytest.raises(ValueError, match=r"a/weight has shape \(4, 4\), so it needs 2 letters"):
        upgraded(name, MUON(), layouts={"*weight": "oik"})


@pytest.mark.parametrize(
    "recipe",
    [tw.AdamW(), tw.SOAP(), tw.Recipe(tw.Muon(), overrides={"*mix/kernel": tw.AdamW()})],
)
def test_format_1_of_another_recipe_gets_no_such_advice(recipe):
    with pytest.raises(ValueError, match="does not fit these parameters") as caught:
        upgraded("scanned with layouts", tw.jax.optimizer(recipe))
    assert "roles=" not in str(caught.value)


_PATTERN = optimizer(tw.Recipe(tw.AdamW(), prune=tw.Prune(pattern=(2, 4))))
REROUTED = {
    "transposed": (squares, MUON, {"layouts": {"a/weight": "io"}}, {}),
    "roles": (tagger, MUON, {"roles": {"tok/*": "hidden", "conv/*": "head"}}, {}),
    "given now": (scanned, RUNS["scanned"][1], {}, {"roles": {"*mix/kernel": "vector"}}),
    "a bias as a matrix": (scanned, MUON, {"layouts": {"*mix/bias": "io", "*x/k*": "kio"}}, {}),
    "pruned": (squares, _PATTERN, {"layouts": {"a/weight": "io"}}, {}),
}


@pytest.mark.filterwarnings("ignore:no parameter is a hidden")
@pytest.mark.parametrize("name", REROUTED)
def test_format_2_is_refused_by_update_and_by_upgrade(name, tmp_path):
    model, make, then, now = REROUTED[name]
    params = drawn(model, 0)
    state = make(**then).init(params)
    checkpoints.save(tmp_path / "state", state)
    restored = checkpoints.restore(tmp_path / "state", None)
    for action in (
        lambda: make(**now).update(params, state, params),
        lambda: tw.jax.upgrade(restored, make(**now).init(params)),
        lambda: tw.jax.upgrade(state, make(**now).init(params)),
    ):
        target = make(**printed(action)).init(params)
        assert bits(tw.jax.upgrade(restored, target)) == bits(state)


def test_update_finds_the_role_that_an_override_goes_by():
    make = optimizer(tw.Recipe(tw.AdamW(), overrides={"role:embedding": tw.QHM()}))
    params = drawn(squares, 0)
    state = make(roles={"a/*": "embedding"}).init(params)
    hints = printed(lambda: make().update(params, state, params))
    assert hints == {"roles": {"a/weight": "embedding"}, "layouts": {}}


@pytest.mark.parametrize(
    "recipe", [tw.AdamW(), tw.Recipe(tw.Muon(), overrides={"a/weight": tw.AdamW()})]
)
def test_format_2_of_another_recipe_gets_no_such_advice(recipe):
    params = drawn(squares, 0)
    with pytest.raises(
        ValueError, match=r"fit a/weight: its rule was muon and is now adamw"
    ) as caught:
        tw.jax.optimizer(recipe).update(params, MUON().init(params), params)
    assert "roles=" not in str(caught.value)
