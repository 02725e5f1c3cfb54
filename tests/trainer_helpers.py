"""A tiny GPT-2 and its data, for the tests of other libraries' trainers."""

import runpy
from pathlib import Path

import torch

TOKENS = (torch.arange(24)[:, None] + torch.arange(8)) % 24


def example(name, function):
    return runpy.run_path(f"{Path(__file__).parents[1]}/examples/{name}.py")[function]


def tiny_gpt2(dropout=0.1, n_layer=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "n_positions": 8, "n_embd": 16, "n_layer": n_layer, "n_head": 2}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


def rows(tokens):
    """The Trainer divides the loss by the number of labels, and no token predicts the first."""
    return [
        {"input_ids": row, "labels": row.index_fill(0, torch.tensor(0), -100)} for row in tokens
    ]


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def plain_loop(model, optimizer, batches, before_step=lambda step: None):
    """The reference that a trainer is held to. It returns the model."""
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        before_step(step)
        optimizer.step()
    return model
