"""8-bit and bfloat16 state, beside float32 and beside the other 8-bit optimisers."""

import math
import os
from collections.abc import Iterator
from functools import partial

import optax
import pytorch_optimizer
import torch
import torchao.optim

import talweg as tw
from benchmarks import jax_step
from benchmarks.shapes import LARGE, matrices
from benchmarks.timing import at_most, show
from benchmarks.torch_setup import WHERE, interleave, parameters, with_fresh_gradients

os.environ["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes looks online for kernels as it is imported
import bitsandbytes

WEIGHTS = sum(map(math.prod, LARGE.values()))
WIDTHS = ("float32", "bfloat16", "int8")
PEERS = {
    "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    "torchao": partial(torchao.optim.AdamW8bit, block_size=128),  # 256 does not divide all sizes
    "FlashAdamW": pytorch_optimizer.FlashAdamW,
}


def tensors_in(x: object) -> Iterator[torch.Tensor]:
    """Also those inside a tensor subclass, as torchao has them."""
    if hasattr(x, "__tensor_flatten__"):
        x = {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}
    if isinstance(x, dict):
        for value in x.values():
            yield from tensors_in(value)
    elif isinstance(x, torch.Tensor):
        yield x


def bytes_a_weight(optimizer: torch.optim.Optimizer) -> float:
    return sum({x.data_ptr(): x.nbytes for x in tensors_in(optimizer.state)}.values()) / WEIGHTS


def adamw_in_torch() -> None:
    optimizers = {"torch, fused": torch.optim.AdamW(parameters(LARGE), fused=True)}
    for width in WIDTHS:
        recipe = tw.Recipe(tw.AdamW(), state_dtype=width)
        optimizers[f"talweg, {width}"] = tw.torch.Optimizer(parameters(LARGE), recipe)
    optimizers |= {name: peer(parameters(LARGE)) for name, peer in PEERS.items()}
    times = interleave({name: x.step for name, x in optimizers.items()}, rounds=9)
    rows = {
        k: [bytes_a_weight(optimizers[k]), x, x / times["torch, fused"]] for k, x in times.items()
    }
    size, ms, ratio = rows["talweg, int8"]
    rows["talweg, int8"] = [at_most(size, 2.2), ms, at_most(ratio, 1.0)]
    columns = ["AdamW", "state, bytes a weight", "ms", "over torch's fused"]
    show(f"30M float32 weights, {WHERE}", columns, ([name, *row] for name, row in rows.items()))


def others_in_torch() -> None:
    cases = {
        "AdamW, 30M bfloat16 weights with kahan": (tw.AdamW(), LARGE, torch.bfloat16),
        "Muon, width 128": (tw.Muon(rounds=3), matrices(128), torch.float32),
        "Muon, width 512": (tw.Muon(rounds=3), matrices(512, 1), torch.float32),
    }
    rows = []
    for label, (rule, shapes, dtype) in cases.items():
        steps = {}
        for width in WIDTHS:
            params = [x.detach().to(dtype).requires_grad_() for x in parameters(shapes)]
            optimizer = tw.torch.Optimizer(params, tw.Recipe(rule, kahan=True, state_dtype=width))
            steps[width] = with_fresh_gradients(optimizer, count=2)
        wide, *narrow = interleave(steps, calls=2).values()
        rows.append([label, wide, *(ms / wide for ms in narrow)])
    show("Narrow state over float32's", ["step", "float32, ms", *WIDTHS[1:]], rows)


def adamw_in_jax() -> None:
    contestants = {"optax": optax.adamw(1e-3, weight_decay=0.01)}
    contestants |= {x: tw.jax.optimizer(tw.Recipe(tw.AdamW(), state_dtype=x)) for x in WIDTHS[1:]}
    theirs, half, byte = jax_step.race(contestants, LARGE)
    row = [theirs, half / theirs, at_most(byte / theirs, 1.5)]
    show("AdamW under jit on 30M weights, over optax's", ["optax, ms", *WIDTHS[1:]], [row])


if __name__ == "__main__":
    adamw_in_torch()
    others_in_torch()
    adamw_in_jax()
