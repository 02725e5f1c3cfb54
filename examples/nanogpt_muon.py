"""A loop in the style of nanoGPT, switched from torch's AdamW to Muon in two lines.

The groups, the hand-written schedule and the clipping stay as they were. The groups say what
decays, and the model says which matrices are embeddings, so that those go on under AdamW.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn

import talweg as tw

LR, HEADS, BYTES = 3e-3, 4, 256


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, width, depth, context):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, BYTES, bias=False)
        self.lm_head.weight = self.wte.weight
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return self.lm_head(self.norm(self.blocks(x)))


def make_optimizer(model, muon):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    if not muon:
        return torch.optim.AdamW(groups, lr=LR)
    recipe = tw.Recipe(tw.Muon(lr=LR))
    return tw.torch.Optimizer(model, recipe, groups=groups)


def rate(step, steps):
    """A linear warm-up, and a cosine down to a tenth."""
    warmup = min(1, (step + 1) / (0.1 * steps))
    return LR * warmup * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(text, muon, steps, width=64, depth=4, context=64):
    """Learn to predict the next byte. Return the loss at each step, and the optimiser."""
    torch.manual_seed(0)
    windows = torch.tensor(list(text)).unfold(0, context + 1, 1)
    model = GPT(width, depth, context)
    optimizer, losses = make_optimizer(model, muon), []
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step, steps)
        batch = windows[torch.randint(len(windows), (16,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, optimizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    text = "\n".join(topics.values()).encode()  # Python's language reference
    for name, muon in [("AdamW", False), ("Muon", True)]:
        last = train(text, muon, steps)[0][-10:]
        print(f"{name}: loss {sum(last) / len(last):.3f} over the last {len(last)} steps")
