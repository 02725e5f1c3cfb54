"""Small models and comparisons for the tests of the torch driver."""

import copy
import io

import pytest
import torch
from harness import ALL_RULES
from torch import nn

every_rule = pytest.mark.parametrize("rule", ALL_RULES.values(), ids=ALL_RULES)
_SEPARATE = {name: rule for name, rule in ALL_RULES.items() if not rule.run_slots()}
every_separate_rule = pytest.mark.parametrize("rule", _SEPARATE.values(), ids=_SEPARATE)
"""Those under which the parameters share no state."""


class Tied(nn.Module):
    """A language model with a tied head, and a second head that is used only when asked."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(10, 6)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6))
        self.branch = nn.Linear(6, 6)
        self.head = nn.Linear(6, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.to(dtype)

    def forward(self, tokens, branch=True):
        x = self.body(self.embedding(tokens))
        return self.head(x + self.branch(x) if branch else x)


def tokens(step, count=48):
    return torch.randint(10, (count,), generator=torch.Generator().manual_seed(step))


def loss_of(model, batch, branch=True):
    return nn.functional.cross_entropy(model(batch, branch), (3 * batch + 1) % 10)


def train(model, optimizer, steps, branch=lambda step: True):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, tokens(step), branch(step)).backward()
        optimizer.step()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def snapshot(optimizer):
    """The weights and all the state that a skipped or refused step must leave alone."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = [optimizer.state.get(param, {}) for param in params]
    return copy.deepcopy([[param.detach() for param in params], state])


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def set_grads(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (scale * torch.randn(param.shape, generator=generator)).to(param)


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(99)
    return [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]
