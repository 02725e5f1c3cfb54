"""`param_groups` and `state` are the truth: what wrappers do to them acts as on torch's AdamW."""

import copy
import io
import pickle
import pickletools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import RULES
from torch import nn
from torch_helpers import (
    Tied,
    assert_identical,
    every_rule,
    every_separate_rule,
    leaves,
    set_grads,
    snapshot,
    through_a_file,
    train,
)

import talweg as tw

Optimizer = tw.torch.Optimizer
PRUNED = tw.Recipe(tw.AdamW(0.1), prune=tw.Prune(tw.schedules.SparsityRamp(final=0.5, end=2), 1))


def two_groups(params):
    return [
        {"params": params[:2], "weight_decay": 0.0, "lr": 0.1},
        {"params": params[2:], "weight_decay": 0.5, "betas": (0.5, 0.9)},
    ]


def drop_the_first_group(optimizer, params):
    optimizer.param_groups.pop(0)


def reverse_the_groups(optimizer, params):
    optimizer.param_groups = optimizer.param_groups[::-1]


def assign_copies(optimizer, params):
    optimizer.param_groups = [group | {"lr": 0.03} for group in optimizer.param_groups]


def move_a_parameter(optimizer, params):
    first, second = optimizer.param_groups
    second["params"].insert(0, first["params"].pop())


def append_a_group(optimizer, params):
    first = optimizer.param_groups[0]
    optimizer.param_groups.append(first | {"params": [first["params"].pop()], "eps": 1.0})


def zero_one_state(optimizer, params):
    for x in optimizer.state[params[0]].values():
        x.zero_()


def set_one_count(optimizer, params):
    optimizer.state[params[1]]["step"] = torch.tensor(40.0)


def point_a_count_elsewhere(optimizer, params):
    count = optimizer.state[params[1]]["step"]
    count.data = count + 7


def forget_one_state(optimizer, params):
    del optimizer.state[params[2]]


def assign_the_state(optimizer, params):
    optimizer.state = type(optimizer.state)(dict)


def swap_two_states(optimizer, params):
    state = optimizer.state
    state[params[0]], state[params[2]] = state[params[2]], state[params[0]]


def write_torchs_moments(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.ones_like(params[0])
    optimizer.state[params[1]]["exp_avg_sq"] = torch.full_like(params[1], 9.0)


def set_whole_numbers(optimizer, params):
    optimizer.param_groups[1].update(weight_decay=0, lr=1)


def change_a_default_and_add_a_group(optimizer, params):
    optimizer.defaults["lr"] = 0.2
    optimizer.add_param_group({"params": optimizer.param_groups[0]["params"].pop()})


def stash_the_last_state(optimizer, params):
    optimizer.state["old"] = optimizer.state.pop(params[3])


def keep_other_things_in_the_state(optimizer, params):
    optimizer.state[params[0]]["slow"], optimizer.state["calls"] = params[0].detach().clone(), 3


@pytest.mark.parametrize(
    "change",
    [
        drop_the_first_group,
        reverse_the_groups,
        assign_copies,
        move_a_parameter,
        append_a_group,
        zero_one_state,
        set_one_count,
        point_a_count_elsewhere,
        forget_one_state,
        assign_the_state,
        swap_two_states,
        write_torchs_moments,
        keep_other_things_in_the_state,
        set_whole_numbers,
        change_a_default_and_add_a_group,
        stash_the_last_state,
    ],
)
def test_a_change_between_steps_acts_as_on_torchs_adamw_and_is_saved(change):
    def run(make):
        params = leaves((4, 3), (5,), (4, 3), (2,), dtype=torch.float64)
        optimizer = make(two_groups(params))
        for step in range(7):
            if step == 3:
                change(optimizer, params)
            if step == 5:
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            set_grads(params, step)
            optimizer.step()
        return params

    def theirs(groups):
        optimizer = torch.optim.AdamW(groups)
        optimizer.load_state_dict = optimizer.state_dict = lambda *_: None  # some would raise
        return optimizer

    ours = run(lambda groups: Optimizer(groups, tw.AdamW()))
    torch.testing.assert_close(ours, run(theirs), rtol=1e-12, atol=0)


def test_the_dict_that_made_a_group_still_steers_it_and_can_serve_another_optimiser():
    given = {"params": leaves((3,))}
    first, second = Optimizer([given], tw.SGD(0.5)), Optimizer([given], tw.SGD(0.25))
    assert (first.param_groups[0]["lr"], second.param_groups[0]["lr"]) == (0.5, 0.25)
    given["lr"] = 2.0
    set_grads(given["params"], 0)
    first.step()
    assert first.stats()["lr"] == 2.0


def test_saved_numbers_come_back_whatever_their_type():
    first, second = (Optimizer(leaves((3,)), tw.AdamW()) for _ in range(2))
    first.param_groups[0].update(weight_decay=0, lr=np.float32(0.5))
    second.param_groups[0]["lr"] = 0
    second.load_state_dict(first.state_dict())
    assert [second.param_groups[0][key] for key in ("weight_decay", "lr")] == [0, 0.5]


def test_one_parameters_count_does_not_move_the_schedule():
    optimizer = Optimizer(params := leaves((3,)), tw.Recipe(tw.AdamW(), tw.schedules.Cosine(9)))
    optimizer.state[params[0]]["step"] = torch.tensor(1000.0)
    assert optimizer.stats()["step"] == 0


def test_parameters_that_take_turns_in_a_group_are_refused_under_a_clip():
    optimizer = Optimizer(params := leaves((3,), (3,)), tw.Recipe(tw.SGD(), clip=tw.Clip()))
    set_grads(params, 0)
    optimizer.param_groups[0]["params"] = params[:1]
    optimizer.step()
    optimizer.param_groups[0]["params"] = params[1:]
    with pytest.raises(ValueError, match="back after missing a step"):
        optimizer.step()


def one_group_at_a_time(optimizer, steps):
    groups = optimizer.param_groups
    for step in range(steps):
        for group in groups:
            optimizer.param_groups = [group]
            set_grads(group["params"], step)
            optimizer.step()
    optimizer.param_groups = groups


@every_separate_rule
def test_groups_stepped_one_at_a_time_keep_their_rules_and_roles(rule):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2)).double()
        groups = [{"params": list(layer.named_parameters(str(i)))} for i, layer in enumerate(model)]
        groups[1]["weight_decay"] = tw.schedules.Warmup(4) * 0.5
        return model, Optimizer(groups, rule)

    (apart, optimizer), (together, reference) = make(), make()
    one_group_at_a_time(optimizer, 4)
    for step in range(4):
        for group in reference.param_groups:
            set_grads(group["params"], step)
        reference.step()
    torch.testing.assert_close(apart.state_dict(), together.state_dict(), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("recipe", "part"),
    [
        (tw.Recipe(tw.AdamW(), tw.schedules.Warmup(5)), "schedule"),
        (tw.Recipe(tw.AdamW(tw.schedules.Warmup(5))), "schedule"),
        (tw.Recipe(tw.AdamW(), clip=tw.Clip()), "clip"),
        (PRUNED, "pruning"),
    ],
)
def test_a_recipe_that_spans_the_groups_refuses_one_that_returns(recipe, part):
    params = leaves((4, 3), (5,), (4, 3), (2,))
    optimizer = Optimizer([{"params": params[:2]}, {"params": params[2:]}], recipe)
    before = params[2].detach().clone()
    with pytest.raises(ValueError, match=f"back after missing a step.*recipe's {part}"):
        one_group_at_a_time(optimizer, 1)
    assert_identical(params[2].detach(), before)


def test_putting_a_groups_old_settings_back_does_not_rewind_the_schedule():
    optimizer = Optimizer(params := leaves((3,)), tw.Recipe(tw.SGD(), tw.schedules.Warmup(9)))
    old = dict(optimizer.param_groups[0])
    set_grads(params, 0)
    for _ in range(3):
        optimizer.step()
        optimizer.param_groups[0].update(old)
    assert optimizer.stats()["step"] == 3


@pytest.mark.parametrize(
    ("recipe", "need"),
    [
        (tw.Muon(), "Muon"),
        (PRUNED, "pruning"),
        (tw.Recipe(tw.AdamW(), overrides={"bias": tw.SGD()}), "an override"),
    ],
)
def test_flat_partitions_in_place_of_matrices_are_refused_where_shapes_matter(recipe, need):
    optimizer = Optimizer(nn.Linear(4, 4), recipe)
    optimizer.param_groups[0]["params"] = flat = leaves((20,))
    set_grads(flat, 0)
    with pytest.raises(ValueError, match=f"flattened shard.*{need}"):
        optimizer.step()


def test_flat_partitions_free_the_state_that_the_whole_tensors_never_used():
    optimizer = Optimizer(nn.Linear(4, 4), tw.AdamW())
    optimizer.param_groups[0]["params"] = flat = leaves((10,))
    one_group_at_a_time(optimizer, 1)
    assert [id(key) for key in optimizer.state] == [id(flat[0])]


@pytest.mark.parametrize(
    ("rule", "key"), [(tw.QHAdam(), "exp_avg"), (tw.SGD(momentum=0.9), "momentum_buffer")]
)
def test_torchs_names_in_the_state_of_another_rule_raise(rule, key):
    optimizer = Optimizer(params := leaves((3,)), rule)
    optimizer.state[params[0]][key] = torch.ones(3)
    set_grads(params, 0)
    with pytest.raises(ValueError, match=f"has '{key}', which .* would ignore"):
        optimizer.step()


@pytest.mark.parametrize("key", ["maximize", "amsgrad"])
def test_torchs_variants_in_a_group_raise(key):
    optimizer = Optimizer(leaves((3,)), tw.QHAdam())
    optimizer.param_groups[0][key] = True
    with pytest.raises(ValueError, match=f"{key}=True"):
        optimizer.step()


@every_rule
def test_keys_of_others_last_through_steps_new_groups_and_checkpoints(rule):
    params = leaves((6, 6), (4,))
    optimizer = Optimizer(params[:1], rule)
    table = optimizer.state[params[0]]
    table["slow"] = torch.ones(2)
    for step in range(3):
        table["calls"] = step
        set_grads(params, step)
        optimizer.step()
    optimizer.add_param_group({"params": params[1]})
    assert optimizer.state[params[0]] is table
    other = Optimizer([{"params": x} for x in params], rule)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(snapshot(other), snapshot(optimizer))
    assert other.state[params[0]]["calls"] == 2


@pytest.mark.parametrize(
    "reset",
    [
        lambda state, weight: state.clear(),
        lambda state, weight: state[weight].clear(),
        lambda state, weight: [x.zero_() for x in state[weight].values()],
        lambda state, weight: [x.data.zero_() for x in state[weight].values()],
        lambda state, weight: [x.zero_() for key, x in state[weight].items() if key != "step"],
        lambda state, weight: state[weight].update(mask=torch.zeros_like(state[weight]["mask"])),
    ],
)
def test_resetting_the_state_does_not_undo_pruning(reset):
    params = leaves((6, 6), (6, 6))
    optimizer = Optimizer(params, PRUNED)
    for step in range(6):
        if step == 4:
            zeros = params[0] == 0
            reset(optimizer.state, params[0])
        set_grads(params, step)
        optimizer.step()
    assert torch.equal(params[0] == 0, zeros) and zeros.sum() == 18
    assert optimizer.stats()["sparsity"] == 0.5


@pytest.mark.parametrize("in_place", [False, True])
def test_a_resized_parameter_keeps_its_name_role_and_pruning(in_place):
    model = nn.ModuleDict(
        {"table": nn.Embedding(5, 4), "mix": nn.Linear(4, 4), "out": nn.Linear(4, 2)}
    )
    optimizer = Optimizer(
        model, tw.Recipe(tw.Muon(), prune=replace(PRUNED.prune, include="table*"))
    )
    before, params = optimizer.explain().rows[0], optimizer.param_groups[0]["params"]
    for step in range(5):
        if step == 4:
            del optimizer.state[params[0]]
            params[0].grad, grown = None, nn.Parameter(torch.randn(9, 4))
            params[0].data, params[0] = (
                (grown.data, params[0]) if in_place else (params[0].data, grown)
            )
        set_grads(params, step)
        optimizer.step()
    after = optimizer.explain().rows[0]
    assert (after.name, after.role, after.rule) == (before.name, "embedding", "AdamW")
    assert (after.shape, int((params[0] == 0).sum())) == ((9, 4), 18)


def test_a_parameter_may_be_resized_in_place_before_its_first_step():
    optimizer = Optimizer(params := leaves((5, 4)), tw.SGD(1.0, momentum=0.9))
    params[0].data, params[0].grad = torch.zeros(9, 4), None
    params[0].sum().backward()
    optimizer.step()
    assert params[0].unique().tolist() == [-1.0]


def test_an_optimiser_left_on_the_meta_device_refuses_to_step():
    model = nn.Linear(4, 4, device="meta")
    optimizer = Optimizer(model, tw.AdamW())
    model.to_empty(device="cpu")(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match=r"on the meta device.*to_empty"):
        optimizer.step()


@every_rule
def test_copies_and_pickles_are_the_size_of_the_state(rule):
    params = leaves(*[(24, 24)] * 30)
    optimizer = Optimizer(
        params, rule.with_checked_settings(block_size=24) if hasattr(rule, "block_size") else rule
    )
    tensors = sum(map(len, optimizer.state.values())) + len(params)
    allowed = optimizer.explain().state_bytes + sum(x.nbytes for x in params) + 1000 * tensors
    assert len(pickle.dumps(optimizer)) < allowed > len(pickle.dumps(optimizer.state_dict()))
    torch.save(optimizer.state_dict()["state"][3], file := io.BytesIO())
    assert len(file.getvalue()) < allowed / 15
    for table in copy.deepcopy(optimizer.state_dict())["state"].values():
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in table.values())


def test_a_state_dict_that_was_taken_outlasts_a_later_load():
    params = leaves((6, 6), (6, 6))
    optimizer = Optimizer(params, tw.SOAP())
    fresh = copy.deepcopy(optimizer.state_dict())
    set_grads(params, 0)
    optimizer.step(), optimizer.step()
    taken, expected = optimizer.state_dict(), snapshot(optimizer)
    optimizer.load_state_dict(fresh)
    optimizer.load_state_dict(taken)
    assert_identical(snapshot(optimizer), expected)


@every_rule
def test_saving_and_loading_at_once_copies_nothing(rule):
    """As Accelerate's `prepare` does."""
    optimizer = Optimizer(Tied(), tw.Recipe(rule, prune=tw.Prune(0.5)))

    def addresses():
        tables = optimizer.state.values()
        return [x.data_ptr() for table in tables for key, x in table.items() if key != "step"]

    before = addresses()
    optimizer.load_state_dict(optimizer.state_dict())
    assert addresses() == before


def test_a_pickle_names_public_classes_only():
    model = Tied()
    optimizer = Optimizer(model, replace(PRUNED, rule=tw.SOAP(), clip=tw.Clip()))
    train(model, optimizer, range(2))
    operations = pickletools.genops(pickle.dumps(optimizer, protocol=2))
    named = {tuple(arg.split()) for op, arg, _ in operations if op.name == "GLOBAL"}
    ours = {(module, name) for module, name in named if module.startswith("talweg")}
    assert {name for _, name in ours} == {
        "Optimizer",
        "Recipe",
        "SOAP",
        "Clip",
        "Prune",
        "SparsityRamp",
    }
    assert ("talweg.torch", "Optimizer") in ours and not any("._" in module for module, _ in ours)


def test_an_optimiser_and_its_scheduler_pickled_in_format_1_go_on():
    """The fixture has them after four steps, and the weights after four more."""
    file = Path(__file__).parent / "fixtures/pickles/torch_format1.pickle"
    optimizer, scheduler, expected = pickle.loads(file.read_bytes())
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(4, 8):
        set_grads(params, step)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(params, expected, rtol=0, atol=2e-5)
    assert [row.rule for row in optimizer.explain()] == ["AdamW", "SOAP", "SOAP", "AdamW"]
    assert optimizer.stats()["step"] == 8


@pytest.mark.parametrize("name", ["adamw", "shampoo"])
def test_pytorch_optimizers_lookahead_equals_its_formula(name):
    wrapper = pytest.importorskip("pytorch_optimizer").Lookahead
    wrapped, plain = leaves((6, 6)), leaves((6, 6))
    optimizer = wrapper(Optimizer(wrapped, RULES[name]), k=2, alpha=0.5)
    reference, slow = Optimizer(plain, RULES[name]), plain[0].detach().clone()
    for step in range(6):
        set_grads(wrapped, step), set_grads(plain, step)
        optimizer.step(), reference.step()
        if step % 2:
            plain[0].data.copy_(slow.lerp_(plain[0].detach(), 0.5))
    torch.testing.assert_close(wrapped, plain)
