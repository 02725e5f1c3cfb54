"""Narrow state is saved, resumes exactly, and loads into a recipe of another width.

Its checks on several ranks are in torch_ranks.py, and those of Keras' files in keras_checks.py.
"""

import copy
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import RULES, error, problem, start
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch_helpers import assert_identical, set_grads, snapshot, through_a_file

import talweg as tw

WIDTHS = ("float32", "bfloat16", "int8")
SWITCHES = list(itertools.permutations(WIDTHS, 2))


def recipe_of(name, width):
    rule = replace(RULES[name], block_size=64) if name == "soap" else RULES[name]
    return tw.Recipe(rule, state_dtype=width, kahan=True)


def network(name, width, memory_format=torch.channels_last):
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 16, 3), nn.Linear(150, 70), nn.Linear(128, 32), nn.Linear(32, 2)
    model = nn.Sequential(*layers).to(torch.bfloat16, memory_format=memory_format)
    return model, tw.torch.Optimizer(model, recipe_of(name, width), fused=False)


def train(model, optimizer, steps):
    for step in steps:
        set_grads(model.parameters(), step)
        optimizer.step()
    model.zero_grad()


def master_weights(model, optimizer):
    """Each weight plus its carry."""
    loaded = tw.torch.Optimizer(model, replace(optimizer.recipe, state_dtype="float32"))
    loaded.load_state_dict(optimizer.state_dict())
    return torch.cat([(x + loaded.state[x]["carry"]).flatten() for x in model.parameters()])


def by_file(run, into, folder):
    state = through_a_file(run[1].state_dict())
    for table in state["state"].values():  # as a format without strides would have them
        table |= {key: x.contiguous() for key, x in table.items()}
    into[1].load_state_dict(state)


def by_distributed_checkpoint(run, into, folder):
    dcp.save(get_optimizer_state_dict(*run), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(*into), checkpoint_id=folder)
    set_optimizer_state_dict(*into, state)


def moved(name, widths, load, folder, **options):
    """A run that stayed, one that was moved after three steps, and their weights at that time."""
    stayed, new = network(name, widths[0]), network(name, widths[1], **options)
    train(*stayed, range(3))
    new[0].load_state_dict(stayed[0].state_dict())
    load(stayed, new, folder)
    middle = master_weights(*stayed)
    for each in (stayed, new):
        train(*each, range(3, 6))
    return stayed, new, middle


def assert_near(stayed, new, middle):
    expected = master_weights(*stayed)
    assert (master_weights(*new) - expected).norm() < 0.02 * (expected - middle).norm()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", [by_file, by_distributed_checkpoint])
@pytest.mark.parametrize("name", ["adamw", "soap"])
class TestTorch:
    @pytest.mark.parametrize("width", WIDTHS[1:])
    def test_a_resumed_run_is_bit_identical(self, name, width, load, tmp_path):
        stayed, new, _ = moved(name, [width] * 2, load, tmp_path)
        assert_identical(snapshot(new[1]), snapshot(stayed[1]))

    @pytest.mark.parametrize("widths", SWITCHES, ids="-".join)
    def test_a_run_goes_on_in_another_width(self, name, widths, load, tmp_path):
        stayed, new, middle = moved(name, widths, load, tmp_path)
        assert_near(stayed, new, middle)
        fresh = network(name, widths[1])[1].state.values()
        forms = [
            [{k: x.dtype for k, x in t.items()} for t in s] for s in (new[1].state.values(), fresh)
        ]
        assert forms[0] == forms[1]

    def test_a_run_goes_on_in_another_memory_format(self, name, load, tmp_path):
        options = {"memory_format": torch.contiguous_format}
        assert_near(*moved(name, ["int8"] * 2, load, tmp_path, **options))


def test_a_run_without_kahan_switches_to_one_with_it():
    (model, _), new = network("adamw", "int8"), network("adamw", "int8")
    stayed = model, tw.torch.Optimizer(model, RULES["adamw"])
    train(*stayed, range(3))
    new[1].load_state_dict(through_a_file(stayed[1].state_dict()))
    assert [(int(x["step"]), x["carry"].any()) for x in new[1].state.values()] == [(3, False)] * 8


def test_a_saved_file_keeps_its_8_bits():
    _, optimizer = network("adamw", "int8", torch.contiguous_format)
    tables = optimizer.state_dict()["state"].values()
    saved = sum(x.nbytes for table in tables for key, x in table.items() if key != "step")
    assert saved == optimizer.explain().state_bytes


def test_state_follows_a_model_that_changes_its_memory_format_and_a_copy_goes_on_alike():
    stayed, new = network("adamw", "int8"), network("adamw", "int8")
    for each in (stayed, new):
        train(*each, range(3))
    middle, twin = master_weights(*stayed), copy.deepcopy(stayed)
    new[0].to(memory_format=torch.contiguous_format)
    for each in (stayed, new, twin):
        train(*each, range(3, 6))
    assert_near(stayed, new, middle)
    assert_identical(snapshot(twin[1]), snapshot(stayed[1]))


def test_state_that_is_zeroed_or_replaced_starts_afresh():
    runs = [network("adamw", "int8") for _ in range(3)]
    for (model, optimizer), reset in zip(runs, ["codes", "all", "floats"], strict=True):
        train(model, optimizer, range(2))
        for param, table in optimizer.state.items():
            for key in table.keys() - {"step", "carry"}:
                if reset == "floats" and key in ("m", "v"):
                    table[key] = torch.zeros_like(param)
                elif reset == "all" or key in ("m", "v"):
                    table[key].zero_()
        train(model, optimizer, range(2, 4))
    for _, optimizer in runs[1:]:
        assert_identical(snapshot(optimizer), snapshot(runs[0][1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table: table.pop("m_signed_scales"), "lacks 'm_signed_scales'"),
        (lambda table: table.update(m_signed_scales=torch.ones(3)), r"have shape \(3,\)"),
    ],
)
def test_codes_without_their_scales_are_refused(damage, message):
    model, optimizer = network("adamw", "int8")
    train(model, optimizer, range(2))
    state, before = through_a_file(optimizer.state_dict()), snapshot(optimizer)
    damage(state["state"][2])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_identical(snapshot(optimizer), before)


def test_the_state_of_torchs_adamw_loads_into_8_bits():
    models = [nn.Linear(128, 64) for _ in range(2)]
    theirs = torch.optim.AdamW(models[0].parameters())
    train(models[0], theirs, range(3))
    models[1].load_state_dict(models[0].state_dict())
    ours = tw.torch.Optimizer(models[1], tw.Recipe(tw.AdamW(), state_dtype="int8"))
    ours.load_state_dict(theirs.state_dict())
    middle = models[0].weight.detach().clone()
    for run in zip(models, (theirs, ours), strict=True):
        train(*run, [3])
    assert (models[1].weight - models[0].weight).norm() < 0.02 * (models[0].weight - middle).norm()


# JAX

PARAMS, GRADS = problem({"a": (32, 128), "b": (70, 150), "bias": (5000,)}, steps=6)


def in_jax(name, width):
    return start("jax-jit", recipe_of(name, width), PARAMS, "bfloat16")


def test_orbax_resumes_bit_identically(tmp_path):
    with in_jax("muon", "int8") as training, ocp.StandardCheckpointer() as checkpointer:
        fresh = training.state
        for grad in GRADS[:3]:
            training.step(grad)
        checkpointer.save(tmp_path / "state", training.state)
        checkpointer.wait_until_finished()
        with_target = checkpointer.restore(tmp_path / "state", fresh)
        upgraded = tw.jax.upgrade(checkpointer.restore(tmp_path / "state"), fresh)
    for restored in (with_target, upgraded):
        jax.tree.map(np.testing.assert_array_equal, restored, training.state)


def test_jax_goes_on_in_other_widths():
    with in_jax("muon", "float32") as wide, in_jax("muon", "int8") as narrow:
        narrow.step(GRADS[0])
        for grad in GRADS[:3]:
            wide.step(grad)
        with pytest.raises(ValueError, match=r"To change state_dtype, use talweg\.jax\.upgrade"):
            tw.jax.optimizer(recipe_of("muon", "int8")).update(wide.values, wide.state, wide.values)
        with pytest.warns(match="without params=, the Kahan carries"):
            tw.jax.upgrade(wide.state, narrow.state)
        half = tw.jax.optimizer(recipe_of("muon", "bfloat16")).init(wide.values)
        for targets in ([narrow.state], [half, narrow.state, half], [narrow.state, half]):
            state = wide.state
            for target in (*targets, wide.state):
                state = tw.jax.upgrade(state, target, params=wide.values)
            for ours, theirs in zip(*map(jax.tree.leaves, (state, wide.state)), strict=True):
                assert np.linalg.norm(ours - theirs) <= 0.02 * np.linalg.norm(theirs)
        narrow.values, middle = wide.values, wide.params()
        narrow.state = tw.jax.upgrade(wide.state, narrow.state, params=wide.values)
        for training in (wide, narrow):
            for grad in GRADS[3:]:
                training.step(grad)
        assert error(narrow.params(), wide.params(), middle) < 0.1  # these are rounded weights


def test_optax_finds_the_codes_among_the_mirrored_trees():
    optimizer = tw.jax.optimizer(tw.Recipe(tw.AdamW(), state_dtype="int8"))
    state = optimizer.init({"w": jnp.zeros((64, 128))})
    seen = []
    optax.tree.map_params(optimizer, lambda x: seen.append(x.dtype.name), state)
    assert sorted(seen) == ["int8", "uint8"]
