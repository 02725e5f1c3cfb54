"""Runs whose routing has changed since format 1. That release wrote their fixture, with:

python tests/torch_routing_runs.py tests/fixtures/routing/torch_format1.pt
"""

import sys

import torch
from torch import nn

import talweg as tw

RECIPES = {
    "muon": tw.Recipe(tw.Muon(0.1)),
    "soap": tw.Recipe(tw.SOAP(0.1, block_size=8, refresh_every=2)),
    "pruned": tw.Recipe(tw.AdamW(0.1), prune=tw.Prune(0.5, every=2, block=(2, 1))),
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(2, 6, 4))
        self.pos = nn.Parameter(torch.randn(1, 6, 4))
        self.up_proj_bias = nn.Parameter(torch.randn(2, 6))


def model():
    torch.manual_seed(0)
    layers = {"tokens": nn.Embedding(5, 4), "router": nn.Linear(4, 2), "experts": Experts()}
    return nn.ModuleDict(layers | {"mix": nn.Linear(6, 4), "last": nn.Linear(4, 3)})


def train(net, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in net.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()


def run(recipe):
    optimizer = tw.torch.Optimizer(net := model(), recipe)
    train(net, optimizer, range(3))
    saved = copy_of({"weights": net.state_dict(), "state": optimizer.state_dict()})
    train(net, optimizer, range(3, 6))
    return saved | {"later": net.state_dict()}


def copy_of(tree):
    if isinstance(tree, dict):
        return {key: copy_of(x) for key, x in tree.items()}
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


if __name__ == "__main__":
    torch.save({name: run(recipe) for name, recipe in RECIPES.items()}, sys.argv[1])
