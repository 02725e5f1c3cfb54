"""What `in_backward=True` costs in time and saves in memory, on the CPU."""

import ctypes
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

import talweg as tw
from benchmarks.memory import resident
from benchmarks.timing import interleave, show

RECIPE = tw.Recipe(tw.AdamW(), kahan=True, state_dtype="int8")
MODELS = {
    "tied head, 32,000 tokens": (12, True, 32_000),
    "untied head, 32,000 tokens": (8, False, 32_000),
    "tied head, 8,000 tokens": (14, True, 8_000),
}
"""The layers that make about 100M weights, whether the head is the embedding, the vocabulary."""
WIDTH, TOKENS = 768, 16


class Transformer(nn.Module):
    def __init__(self, layers: int, tied: bool, vocabulary: int) -> None:
        super().__init__()
        half = {"dtype": torch.bfloat16}
        self.embedding = nn.Embedding(vocabulary, WIDTH, **half)
        self.blocks = nn.Sequential()
        for _ in range(layers):
            self.blocks.append(
                nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, norm_first=True, **half)
            )
        self.norm = nn.LayerNorm(WIDTH, **half)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False, **half)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(-1))


def training_step(model: nn.Module, in_backward: bool) -> Callable[[], None]:
    optimizer = tw.torch.Optimizer(model, RECIPE, in_backward=in_backward)

    def step() -> None:
        model(torch.arange(TOKENS)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bytes_a_weight(
    layers: int, tied: bool, vocabulary: int, in_backward: bool
) -> tuple[float, float]:
    """What a process holds between steps, and at the peak of its first three, less activations."""
    ctypes.CDLL(None).mallopt(-3, 65536)  # glibc then gives freed memory back at once
    training_step(
        Transformer(1, tied, vocabulary), in_backward
    )()  # loads the compiler and the libraries
    before = resident("VmRSS")
    model = Transformer(layers, tied, vocabulary)
    step, built = training_step(model, in_backward), resident("VmRSS")
    loss = model(torch.arange(TOKENS))
    activations = resident("VmRSS") - built
    del loss
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    for _ in range(3):
        step()
    weights = sum(param.numel() for param in model.parameters())
    held, peak = resident("VmRSS") - before, resident("VmHWM") - before - activations
    return held / weights, peak / weights


def in_a_fresh_process(*arguments: object) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(bytes_a_weight, *arguments).result()


def milliseconds(layers: int, tied: bool, vocabulary: int) -> list[float]:
    """Of the backward pass and the step, with gradients that cost next to nothing to compute."""

    def contestant(in_backward: bool) -> Callable[[], None]:
        params = dict(Transformer(layers, tied, vocabulary).named_parameters())
        optimizer = tw.torch.Optimizer(params.items(), RECIPE, in_backward=in_backward)

        def step() -> None:
            sum(param.sum() for param in params.values()).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return list(interleave({"ordinary": contestant(False), "ours": contestant(True)}).values())


if __name__ == "__main__":
    memory, times = [], []
    for name, shape in MODELS.items():
        (_, ordinary), (held, peak) = (in_a_fresh_process(*shape, on) for on in (False, True))
        memory.append([name, held, ordinary, peak, peak - held])
        off, on = milliseconds(*shape)
        times.append([name, off, on, on / off])
    show(
        f"A training step of 100M bfloat16 weights on {TOKENS} tokens, bytes a weight",
        ["model", "weights and state", "peak, ordinary", "peak, in_backward", "of that, in flight"],
        memory,
    )
    show(
        f"Handing over the gradients and stepping, ms, {torch.get_num_threads()} threads",
        ["model", "ordinary", "in_backward", "ratio"],
        times,
    )
