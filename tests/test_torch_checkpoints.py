"""Saving, loading and refusing the torch optimiser's state.

`python tests/test_torch_checkpoints.py FILE` writes a checkpoint of every rule, as the fixture of
each format version was written. A fixture is never written again once its version is released.
"""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import RULES
from torch_helpers import (
    Tied,
    assert_identical,
    every_rule,
    leaves,
    set_grads,
    snapshot,
    through_a_file,
    train,
)

import talweg as tw

Optimizer = tw.torch.Optimizer
RAMP = tw.Prune(tw.schedules.SparsityRamp(final=0.75, begin=1, end=8), every=2)
FIXTURES = Path(__file__).parent / "fixtures"


def full_recipe(rule):
    return tw.Recipe(rule, tw.schedules.Cosine(steps=12, warmup=2), tw.Clip(), RAMP, kahan=True)


def late_branch(step):
    return not 2 <= step < 7


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.sampled
def test_a_run_resumed_after_every_step_is_bit_identical(rule, dtype):
    whole = Tied(dtype)
    reference = Optimizer(whole, full_recipe(rule))
    train(whole, reference, range(10), late_branch)

    saved = None
    for step in range(10):
        model = Tied(dtype)
        optimizer = Optimizer(model, full_recipe(rule))
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        train(model, optimizer, [step], late_branch)
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    assert_identical(snapshot(optimizer), snapshot(reference))
    assert optimizer.stats() == reference.stats()
    kinds = {x.dtype for state in optimizer.state.values() for x in state.values()}
    assert kinds == {torch.float32, torch.int64, torch.bool}


def write_checkpoints(path):
    """Each rule's recipe and checkpoint after five steps, and its weights after five more."""
    cases = {}
    for name, rule in RULES.items():
        params = leaves((6, 12), (5,))
        optimizer = Optimizer(params, full_recipe(rule))
        for step in range(10):
            if step == 5:
                halfway = copy.deepcopy([[x.detach() for x in params], optimizer.state_dict()])
            set_grads(params, step)
            optimizer.step()
        cases[name] = [optimizer.recipe.to_dict(), *halfway, [x.detach() for x in params]]
    torch.save(cases, path)


def resume_checkpoints(path):
    for recipe, params, state, expected in torch.load(path, weights_only=True).values():
        optimizer = Optimizer([x.requires_grad_() for x in params], tw.Recipe.from_dict(recipe))
        optimizer.load_state_dict(state)
        for step in range(5, 10):
            set_grads(params, step)
            optimizer.step()
        yield params, expected


def test_a_checkpoint_from_another_process_resumes_bit_identically(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path / "all.pt"], check=True, timeout=200)
    pairs = list(resume_checkpoints(tmp_path / "all.pt"))
    assert len(pairs) == len(RULES)
    for pair in pairs:
        assert_identical(*pair)


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_each_format_open(version):
    pairs = list(resume_checkpoints(FIXTURES / f"format{version}/torch.pt"))
    assert len(pairs) == 11
    for pair in pairs:
        torch.testing.assert_close(*pair, rtol=0, atol=2e-5)


def test_loading_shares_no_memory_and_restores_a_schedulers_settings():
    models = Tied(), Tied()
    first, second = (Optimizer(model, tw.SOAP()) for model in models)
    train(models[0], first, range(3))
    first.param_groups[0].update(lr=0.25, betas=(0.5, 0.75), initial_lr=1.0)
    calls = []
    second.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    second.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    second.load_state_dict(first.state_dict())
    before = snapshot(first)
    train(models[1], second, range(2))
    assert_identical(snapshot(first), before)
    assert second.param_groups[0] | {"params": 0} == first.param_groups[0] | {"params": 0}
    assert calls == ["before", "after"]


def state_of(recipe, shape=(6, 12), names=("w", "b"), **options):
    params = leaves(shape, (5,))
    optimizer = Optimizer(zip(names, params, strict=True), recipe, **options)
    set_grads(params, 0)
    optimizer.step()
    return optimizer.state_dict()


def edited(state, edit):
    edit(state)
    return state


def newer_record(state):
    group = state["param_groups"][0]
    group["talweg"] = json.dumps(json.loads(group["talweg"]) | {"format_version": 3})


SHAMPOO = tw.Shampoo(block_size=6)
MISFITS = {
    "w: its rule was soap and is now shampoo": lambda: state_of(tw.SOAP(block_size=6)),
    r"w: its shape was \(12, 6\) and is now \(6, 12\)": lambda: state_of(SHAMPOO, (12, 6)),
    "w: its block_size was 4 and is now 6": lambda: state_of(tw.Shampoo(block_size=4)),
    "w: its place was saved for b": lambda: state_of(SHAMPOO, names=("b", "w")),
    "w: it lacks 'v'": lambda: state_of(replace(SHAMPOO, graft="sgd")),
    "w: it has 'mask'": lambda: state_of(tw.Recipe(SHAMPOO, prune=RAMP)),
    "b: it lacks 'step'": lambda: edited(state_of(SHAMPOO), lambda x: x["state"].pop(1)),
    r"b: 'm' has shape \(1,\)": lambda: edited(
        state_of(SHAMPOO), lambda x: x["state"][1].update(m=torch.zeros(1))
    ),
    "format version 3": lambda: state_of(SHAMPOO) | {"format_version": 3},
    "version 3.*upgrade talweg": lambda: edited(state_of(SHAMPOO), newer_record),
    r"groups have \[1\] parameters": lambda: Optimizer(leaves((6, 12)), SHAMPOO).state_dict(),
    "not talweg's": lambda: torch.optim.RMSprop(leaves((6, 12), (5,))).state_dict(),
    "amsgrad=True": lambda: torch.optim.Adam(leaves((6, 12), (5,)), amsgrad=True).state_dict(),
    "not an optimiser's state": lambda: Tied().state_dict(),
}


def test_a_saved_layout_is_kept_unless_the_user_gives_another():
    saved = state_of(SHAMPOO, layouts={"w": "io"})
    named = list(zip("wb", leaves((6, 12), (5,)), strict=True))
    kept, given = Optimizer(named, SHAMPOO), Optimizer(named, SHAMPOO, layouts={"w": "oi"})
    with pytest.warns(UserWarning, match="w will go on with the routing"):
        kept.load_state_dict(saved)
    assert kept.explain().rows[0].layout == "io"
    with pytest.raises(ValueError, match="w: its order of axes"):
        given.load_state_dict(saved)


@pytest.mark.parametrize("message", MISFITS)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(message):
    params = leaves((6, 12), (5,))
    optimizer = Optimizer(zip("wb", params, strict=True), replace(SHAMPOO, lr=0.5))
    set_grads(params, 1)
    optimizer.step(), optimizer.step()
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(MISFITS[message]())
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_a_run_switches_from_torchs_adam(name, fused):
    models = Tied(torch.float64), Tied(torch.float64)
    settings = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1, "fused": fused}
    theirs = getattr(torch.optim, name)(models[0].parameters(), **settings)
    train(models[0], theirs, range(3), branch=lambda step: False)
    models[1].load_state_dict(models[0].state_dict())
    saved = through_a_file(theirs.state_dict())

    others = [tw.QHAdam()]
    if "decoupled_weight_decay" in saved["param_groups"][0]:  # torch 2.6 does not say which it was
        others.append(tw.AdamW() if name == "Adam" else tw.Adam())
    for other in others:
        with pytest.raises(ValueError, match=r"embedding\.weight: its rule was"):
            Optimizer(models[1], other).load_state_dict(saved)
    ours = Optimizer(models[1], getattr(tw, name)())
    ours.load_state_dict(saved)
    train(models[0], theirs, range(3, 8)), train(models[1], ours, range(3, 8))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-9, atol=1e-12)
    assert ours.stats()["step"] == 8


if __name__ == "__main__":
    write_checkpoints(sys.argv[1])
