"""A Llama-style model of text: RMS norms, rotary positions, SwiGLU, and small initial weights."""

import functools
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from talweg.race.corpus import language_modelling
from talweg.race.workload import Workload

_INITIAL_STD = 0.02  # Llama's own, which at this width is under a third of torch's default


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, inner = heads, 3 * width
        self.attention_norm = nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = _rotate(q, angles), _rotate(k, angles)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """Maps bytes [batch, time] to the logits of the next byte [batch, time, 256]."""

    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.pairs = width // heads // 2
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=_INITIAL_STD)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        frequencies = 1e4 ** (-torch.arange(self.pairs, device=tokens.device) / self.pairs)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x))


def llama(
    data: str | Path | None = None,
    *,
    width: int = 64,
    layers: int = 2,
    heads: int = 2,
    context: int = 64,
    batch_size: int = 16,
    validation_batches: int = 24,
) -> Workload:
    """Predict the next byte of a file, of a folder's files, or of Python's standard library."""
    return language_modelling(
        "llama",
        functools.partial(Llama, width, layers, heads),
        data,
        context=context,
        batch_size=batch_size,
        validation_batches=validation_batches,
    )


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Turn each pair of features by its angle (Su et al., arXiv 2104.09864)."""
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
