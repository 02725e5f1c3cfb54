"""A checkpoint keeps the routing that it was saved with."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from torch_routing_runs import RECIPES, model, train

import talweg as tw

FIXTURE = Path(__file__).parent / "fixtures" / "routing" / "torch_format1.pt"
RUNS = torch.load(FIXTURE, weights_only=True)


def resumed(name, weights, state):
    optimizer = tw.torch.Optimizer(net := model(), RECIPES[name])
    net.load_state_dict(weights)
    with pytest.warns(UserWarning, match="experts.* will go on with the routing") as caught:
        optimizer.load_state_dict(state)
    assert len(caught) == 1
    return net, optimizer


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_format_1_goes_on_as_it_was_and_again_after_it_is_saved(name):
    net, optimizer = resumed(name, RUNS[name]["weights"], RUNS[name]["state"])
    train(net, optimizer, [3])
    net, optimizer = resumed(name, net.state_dict(), optimizer.state_dict())
    train(net, optimizer, [4])
    net, optimizer = copy.deepcopy((net, optimizer))
    train(net, optimizer, [5])
    torch.testing.assert_close(net.state_dict(), RUNS[name]["later"], rtol=0, atol=1e-4)


def test_a_checkpoint_of_a_new_run_brings_todays_routing_back():
    _, optimizer = resumed("muon", RUNS["muon"]["weights"], RUNS["muon"]["state"])
    fresh = tw.torch.Optimizer(model(), RECIPES["muon"])
    assert optimizer.explain().rows != fresh.explain().rows
    with warnings.catch_warnings(action="error"):
        optimizer.load_state_dict(fresh.state_dict())
    assert optimizer.explain().rows == fresh.explain().rows


def test_a_run_that_had_no_names_keeps_its_embedding_under_the_matrix_rule():
    with pytest.warns(UserWarning, match="without names"):
        saved = tw.torch.Optimizer(list(model().parameters()), tw.Muon()).state_dict()
    optimizer = tw.torch.Optimizer(model(), tw.Muon())
    with pytest.warns(UserWarning, match="tokens.weight is 'hidden' .* would have 'embedding'"):
        optimizer.load_state_dict(saved)
    assert optimizer.explain().rows[0].rule == "Muon"


@pytest.mark.parametrize(
    ("rule", "hints", "message"),
    [
        (tw.SOAP(), {}, "its rule was muon and is now"),
        (tw.Muon(), {"layouts": {"experts.up_proj": "boi"}}, "its blocks was"),
        (tw.Muon(), {"roles": {"router*": "head"}}, "its rule was muon and is now adamw"),
    ],
)
def test_state_that_contradicts_the_recipe_or_the_user_is_still_refused(rule, hints, message):
    optimizer = tw.torch.Optimizer(model(), rule, **hints)
    before = optimizer.explain().rows
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(RUNS["muon"]["state"])
    assert optimizer.explain().rows == before


@pytest.mark.filterwarnings("error")
def test_experts_in_parts_resume_and_a_split_cannot_be_dropped():
    def dbrx():
        experts = torch.nn.ParameterDict({"w1": torch.randn(12, 4), "v1": torch.randn(12, 4)})
        return torch.nn.ModuleDict({"router": torch.nn.Linear(4, 2), "experts": experts})

    first, second = (tw.torch.Optimizer(dbrx(), tw.Muon()) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert second.explain().rows[-1].blocks == "2 of 6x4"
    split = tw.torch.Optimizer(dbrx(), tw.Recipe(tw.Muon(), overrides={"*w1": {"split": 3}}))
    with pytest.raises(ValueError, match="its blocks was"):
        second.load_state_dict(split.state_dict())
