"""What a rule may do, what it is told when it does not, and rules that wrap rules."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import ALL_RULES, COMPILED, RULES, error, problem, run, start
from torch_helpers import Tied, assert_identical, snapshot, through_a_file, train

import talweg as tw
from talweg.race.entrants import line_up
from talweg.rules import Rate, Scalars, Slot, Wrapper
from talweg.testing import check_rule

PARAMS, GRADS = problem({"w": (6, 9), "embedding": (9, 4), "b": (5,)}, steps=7)


@dataclass(frozen=True)
class Plain(tw.Rule, abstract=True):
    """Gradient descent, for the others to change."""

    lr: Rate = 0.1
    weight_decay: Rate = 0.0

    def slots(self, shape):
        return {"m": Slot(shape)}

    def update(self, xp, grad, param, state, c):
        return -c.lr * (grad + c.weight_decay * param), {"m": state["m"] + grad}


def variant(**methods):
    return type("Mine", (Plain,), methods, abstract=True)()


@dataclass(frozen=True)
class Transparent(Wrapper, abstract=True):
    pass


@dataclass(frozen=True)
class Halved(Wrapper, abstract=True):
    def parts(self, xp, grad, param, state, c):
        direction, decay, new = self.rule.parts(xp, grad, param, state, c)
        return direction / 2, decay, new


@dataclass(frozen=True)
class ByHand(Plain, abstract=True):
    """Passes on the three methods that every rule has, and the view."""

    inner: tw.Rule = RULES["sgd"]

    def view(self, layout):
        return self.inner.view(layout)

    def slots(self, shape):
        return self.inner.slots(shape)

    def scalars(self, xp, step):
        return self.inner.scalars(xp, step)

    def update(self, *arguments):
        return self.inner.update(*arguments)


@pytest.fixture
def own_names(monkeypatch):
    monkeypatch.setattr(tw.Rule, "_members", dict(tw.Rule._members))


# Wrappers


@pytest.mark.parametrize("name", ALL_RULES)
@pytest.mark.parametrize("path", ["numpy", "torch-eager"])
def test_a_wrapper_that_changes_nothing_changes_nothing(name, path):
    rule = ALL_RULES[name]
    wrapped = run(path, Transparent(Transparent(rule)), PARAMS, GRADS)
    np.testing.assert_equal(wrapped, run(path, rule, PARAMS, GRADS))


@pytest.mark.parametrize("name", ["adamw", "lion", "ademamix", "muon", "shampoo", "powersign"])
def test_a_wrapper_tells_the_direction_from_the_decay(name):
    rule = ALL_RULES[name]
    same = rule.with_checked_settings(lr=rule.lr / 2, weight_decay=2 * rule.weight_decay)
    results = (run("numpy", x, PARAMS, GRADS, "float64") for x in (Halved(rule), same))
    assert error(*results, PARAMS) < 1e-12


@pytest.mark.parametrize("name", sorted(ALL_RULES.keys() - {"schedulefree", "nested"}))
def test_the_parts_of_every_rule_add_up_to_its_update(name):
    rule = ALL_RULES[name]
    whole = type("Whole", (Wrapper,), {"parts": Wrapper.parts}, abstract=True)(rule)
    assert (
        error(*(run("numpy", x, PARAMS, GRADS, "float64") for x in (whole, rule)), PARAMS) < 1e-12
    )


@pytest.mark.parametrize("path", ["numpy", *COMPILED])
def test_cautious_decay_spares_the_weights_that_the_step_would_grow(path):
    rule = tw.Cautious(tw.Lion(0.1, weight_decay=0.5), mask_updates=False, mask_decay=True)
    params, grads = {"b": np.array([2.0, 2, -2, -2])}, {"b": np.array([1.0, -1, 1, -1])}
    np.testing.assert_allclose(run(path, rule, params, [grads])["b"], [1.8, 2.1, -2.1, -1.8], 1e-6)


@pytest.mark.parametrize("path", ["numpy", "torch-fused", "jax-jit"])
def test_cautious_muon_counts_each_matrix_by_itself(path):
    params, grads = problem({"a": (6, 9), "b": (6, 9)}, steps=1)
    moved, masked = (
        run(path, x, params, grads, "float64") for x in (tw.Muon(), tw.Cautious(tw.Muon()))
    )
    for key, x in params.items():
        downhill = (moved[key] - x) * grads[0][key] < 0
        expected = (moved[key] - x) * downhill * x.size / (downhill.sum() + 1)
        assert not downhill.all()
        np.testing.assert_allclose(masked[key] - x, expected, atol=1e-14)


def test_groups_overrides_and_schedulers_reach_the_inner_rule():
    model, tables = Tied(), {"role:vector": {"weight_decay": 0, "mask_updates": False}}
    recipe = tw.Recipe(tw.Cautious(tw.Muon(0.1, weight_decay=0.5)), overrides=tables)
    optimizer = tw.torch.Optimizer(model, recipe)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.25, 10, max_momentum=0.9)
    rows = {row.name: row for row in optimizer.explain()}
    assert "rule" not in optimizer.param_groups[0]
    matrix, bias = rows["branch.weight"], rows["branch.bias"]
    assert (matrix.rule, matrix.weight_decay, matrix.betas) == ("Cautious(Muon)", 0.5, (0.9,))
    assert (bias.rule, bias.weight_decay, bias.lr) == ("Cautious(AdamW)", 0, pytest.approx(0.01))


def test_groups_that_differ_in_numbers_equal_optimisers_of_their_own():
    rule = tw.ScheduleFree(tw.Cautious(tw.LAMB(0.1)))
    settings = [{"lr": 0.0}, {"betas": (0.5, 0.6)}, {"lr": 0.3, "interpolation": 0.5}]
    together, apart = ([torch.linspace(-1, 2, 9) for _ in settings] for _ in range(2))
    groups = [
        [{"params": [x], **own} for x, own in zip(each, settings, strict=True)]
        for each in (together, apart)
    ]
    optimizers = [
        tw.torch.Optimizer(x, rule) for x in (groups[0], *([group] for group in groups[1]))
    ]
    for step in range(5):
        for x in together + apart:
            x.grad = torch.sin(x + step)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart)


def test_a_nest_goes_through_a_file_a_copy_and_a_pickle(tmp_path):
    recipe = tw.Recipe(ALL_RULES["nested"], overrides={"*bias": tw.Cautious(tw.Lion())})
    for suffix in ("yaml", "toml", "json"):
        recipe.save(tmp_path / f"run.{suffix}")
        assert tw.load(tmp_path / f"run.{suffix}") == recipe
    assert copy.deepcopy(recipe) == pickle.loads(pickle.dumps(recipe)) == recipe


def test_state_of_another_inner_rule_is_refused():
    theirs, ours = (tw.torch.Optimizer(Tied(), tw.Cautious(x)) for x in (tw.AdamW(), tw.LAMB()))
    with pytest.raises(ValueError, match=r"was cautious\(adamw\) and is now cautious\(lamb\)"):
        ours.load_state_dict(theirs.state_dict())


# Faults


class Factor(Plain, abstract=True):
    """Its `shrink` means something else."""

    def scalars(self, xp, step):
        return Scalars(lr=self.lr, shrink=1 - self.lr * self.weight_decay)

    def update(self, xp, grad, param, state, c):
        return c.shrink * param - param - c.lr * grad, {}


class Clashing(Wrapper, abstract=True):
    def scalars(self, xp, step):
        return Scalars(**vars(super().scalars(xp, step)), eps=1.0)


@pytest.mark.parametrize("path", COMPILED)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ByHand(inner=tw.Shampoo()), "ByHand: it holds Shampoo.*talweg.rules.Wrapper"),
        (lambda: ByHand(inner=tw.SOAP()), "ByHand: it holds SOAP, whose `refresh`"),
        (lambda: ByHand(inner=tw.Prodigy()), "ByHand: it holds Prodigy, whose `run_slots`"),
        (
            lambda: variant(slots=lambda _, x: {"mask": Slot(x)}),
            "Mine: a slot cannot be called 'mask'",
        ),
        (lambda: variant(slots=lambda _, x: {"m": x}), "Mine: `slots` must return a dict of Slot"),
        (
            lambda: variant(slots=lambda _, x: {}),
            "Mine: it reads 'm', which is not among its slots",
        ),
        (lambda: variant(slots=lambda *_: {"m": Slot(())}), r"Mine: `update` gave 'm' of shape"),
        (lambda: variant(scalars=lambda *_: Scalars(lr=1)), "Mine: it reads 'weight_decay'"),
        (lambda: variant(update=lambda _, xp, g, *__: -g), "Mine: `update` must return two things"),
        (lambda: variant(update=lambda _, xp, g, *__: ({}, g)), "Mine: .*delta of type dict"),
        (lambda: variant(update=lambda _, xp, g, *__: (g, {"n": g})), "Mine: `update` gave 'n'"),
        (lambda: tw.Cautious(Plain(weight_decay=0.1)), r"Cautious\(Plain\): the weight decay"),
        (lambda: tw.Cautious(tw.ScheduleFree(tw.SGD())), "must be the outer of the two"),
        (lambda: tw.Cautious(tw.Cautious(tw.SGD())), "both rules have the argument 'mask_decay'"),
        (lambda: tw.Cautious(tw.Adam(weight_decay=0.1), mask_decay=True), "needs decoupled"),
        (
            lambda: tw.Cautious(Halved(tw.Adam(weight_decay=0.1)), mask_decay=True),
            "needs decoupled",
        ),
        (lambda: Halved(Factor(weight_decay=0.1)), r"Halved\(Factor\): the weight decay of Factor"),
        (lambda: Clashing(tw.AdamW()), r"Clashing\(AdamW\): two scalars have the name 'eps'"),
        (lambda: tw.Recipe(tw.Prodigy(), overrides={"b": {"d_coef": 0.5}}), "share its d_coef"),
        (lambda: tw.Recipe(tw.ScheduleFree(tw.SGD()), overrides={"b": {"r": 1}}), "share its r"),
        (lambda: tw.Cautious(tw.AdamW), "Cautious: rule must be a Rule"),
        (lambda: tw.Recipe(tw.LAMB(), lazy=True), "lazy=True cannot serve LAMB"),
    ],
)
def test_a_fault_is_named_when_the_optimiser_is_built(make, message, path):
    with pytest.raises(ValueError, match=message), start(path, make(), PARAMS):
        pass


def test_a_shared_setting_that_one_group_changes_is_refused():
    groups = [{"params": [torch.ones(2, requires_grad=True)]} for _ in "ab"]
    optimizer = tw.torch.Optimizer(groups, tw.Prodigy())
    optimizer.param_groups[1]["d_coef"] = 0.5
    optimizer.param_groups[0]["params"][0].grad = torch.ones(2)
    with pytest.raises(ValueError, match=r"share its d_coef.*0\.5, 1\.0"):
        optimizer.step()


def test_jax_asks_for_the_params_that_a_users_rule_reads():
    tx = tw.jax.optimizer(variant(update=lambda _, xp, g, param, *__: (-g * abs(param), {})))
    with pytest.raises(ValueError, match="Mine reads the value"):
        tx.update(PARAMS, tx.init(PARAMS))


def test_a_rule_that_is_written_for_torch_alone_still_runs():
    rule = variant(update=lambda _, xp, grad, param, state, c: (-c.lr * grad.tanh(), {}))
    result = run("torch-eager", rule, PARAMS, GRADS[:1], "float64")
    np.testing.assert_allclose(result["b"], PARAMS["b"] - 0.1 * np.tanh(GRADS[0]["b"]))


# Slots and sums


@dataclass(frozen=True)
class NormGrad(Plain, abstract=True):
    """Adagrad with one number for a whole tensor."""

    def slots(self, shape):
        return {"squares": Slot(())}

    def update(self, xp, grad, param, state, c):
        (squares,) = xp.totals(grad * grad)
        squares = state["squares"] + squares
        return -c.lr * grad / xp.sqrt(squares), {"squares": squares}


@pytest.mark.parametrize("path", COMPILED)
def test_a_slot_may_be_one_number_and_resumes(path):
    with start(path, NormGrad(), PARAMS, "float64") as training:
        list(map(training.step, GRADS[:3]))
        halfway, saved = training.params(), training.save()
        training.restart(halfway)
        training.load(saved)
        list(map(training.step, GRADS[3:]))
        result = training.params()
    for key, x in PARAMS.items():
        grads = np.stack([each[key].ravel() for each in GRADS])
        steps = grads / np.sqrt(np.cumsum((grads**2).sum(1)))[:, None]
        np.testing.assert_allclose(result[key].ravel(), x.ravel() - 0.1 * steps.sum(0))


@pytest.mark.parametrize("width", ["float32", "int8"])
def test_sums_that_depend_on_sums_are_fused_across_many_tiles(width):
    params, grads = problem({"long": (70_001,), "b": (5,)}, steps=3)
    recipe = tw.Recipe(tw.Cautious(tw.LAMB(0.1, weight_decay=0.1)), state_dtype=width)
    with start("torch-fused", recipe, params) as training:
        list(map(training.step, grads))
        assert {row.path for row in training.optimizer.explain()} == {"fused: Numba"}
        assert error(training.params(), run("torch-eager", recipe, params, grads), params) < 0.01
        if width == "float32":
            assert error(training.params(), run("numpy", recipe, params, grads), params) < 1e-5


def test_torchs_amsgrad_run_goes_on_in_talweg():
    models = Tied(), Tied()
    theirs = torch.optim.AdamW(models[0].parameters(), betas=(0.9, 0.5), amsgrad=True)
    train(models[0], theirs, range(4))
    models[1].load_state_dict(models[0].state_dict())
    saved = through_a_file(theirs.state_dict())
    plain, ours = (tw.torch.Optimizer(models[1], tw.AdamW(amsgrad=x)) for x in (False, True))
    before = snapshot(plain)
    with pytest.raises(ValueError, match="amsgrad=True, and the rule amsgrad=False"):
        plain.load_state_dict(saved)
    assert_identical(snapshot(plain), before)
    ours.load_state_dict(saved)
    for run_of_one in zip(models, (theirs, ours), strict=True):
        train(*run_of_one, range(4, 8))
    torch.testing.assert_close(*(model.state_dict() for model in models))


# Users' rules


@pytest.mark.parametrize("name", ["lion", "Lion"])
def test_a_users_rule_takes_precedence_over_a_built_in_one(own_names, name):
    lion = type("Lion", (Plain,), {"name": name})
    assert type(tw.Recipe.from_dict({"rule": "lion"}).rule) is lion
    assert type(line_up(["lion"])[1].recipe.rule) is lion


def test_a_subclass_may_build_on_its_parents_parts():
    def parts(self, *arguments):
        direction, decay, new = tw.AdamW.parts(self, *arguments)
        return direction / 2, decay, new

    rules = type("Half", (tw.AdamW,), {"parts": parts}, abstract=True)(), Halved(tw.AdamW())
    np.testing.assert_equal(*(run("numpy", rule, PARAMS, GRADS) for rule in rules))


def test_a_subclass_keeps_the_meaning_of_its_own_arguments():
    @dataclass(frozen=True)
    class Own(tw.AdamW, abstract=True):
        nesterov: bool = True
        amsgrad: bool = True

        def update(self, *arguments):
            return super().update(*arguments)

    @dataclass(frozen=True)
    class NewDefault(tw.AdamW, abstract=True):
        nesterov: bool = True

    for pair in [(Own(), tw.AdamW()), (NewDefault(), tw.AdamW(nesterov=True))]:
        np.testing.assert_equal(*(run("numpy", rule, PARAMS, GRADS) for rule in pair))


def test_check_rule_passes_a_sound_rule_in_every_framework():
    check_rule(Halved(tw.Lion(0.01, weight_decay=0.1)))


def test_check_rule_finds_a_rule_that_differs_between_frameworks():
    def update(self, xp, grad, param, state, c):
        return -c.lr * grad / xp.sqrt(xp.sum(grad * grad, 0 if grad.shape else None)), {}

    with pytest.raises(AssertionError, match=r'Mine fails "float32 agrees.*" on jax-jit: w is off'):
        check_rule(variant(update=update), frameworks=["jax"])


def test_check_rule_warns_of_the_eager_path_and_names_bad_arguments():
    with pytest.warns(match="NormGrad takes the path eager: a slot has another shape"):
        check_rule(NormGrad(), frameworks="torch")
    with pytest.raises(ValueError, match="takes a rule"):
        check_rule(tw.AdamW)
    with pytest.raises(ValueError, match="did you mean 'torch'"):
        check_rule(tw.AdamW(), frameworks=["pytorch"])
