"""Shampoo, SOAP and Muon in torch, refreshes included, beside their peers and their floor."""

import math
from collections.abc import Callable

import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.utils.graft import LayerWiseGrafting
from torch.utils.flop_counter import FlopCounterMode

import talweg as tw
from benchmarks.shapes import Shapes, matrices
from benchmarks.timing import at_least, show
from benchmarks.torch_setup import DEVICE, WHERE, interleave, parameters, with_fresh_gradients

BLOCK, EVERY, PRODUCT = 1024, 10, 1024
Factory = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


def shampoo(**options: bool) -> Factory:
    return lambda params: pytorch_optimizer.ScalableShampoo(
        params,
        block_size=BLOCK,
        start_preconditioning_step=1,
        preconditioning_compute_steps=EVERY,
        graft_type=LayerWiseGrafting.RMSPROP,
        shape_interpretation=False,
        nesterov=False,
        **options,
    )


def soap(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    return pytorch_optimizer.SOAP(params, precondition_frequency=EVERY, weight_decay=0.0)


def muon(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Muon(params, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")


# Each rule with its target, and its peer in every setting that might be the fastest.
CASES: list[tuple[tw.Rule, float, list[Factory]]] = [
    (tw.Shampoo(block_size=BLOCK, refresh_every=EVERY), 2, [shampoo(), shampoo(use_svd=True)]),
    (tw.SOAP(block_size=2 * BLOCK, refresh_every=EVERY), 1.5, [soap]),  # its peer cuts no blocks
    (tw.Muon(), 2, [muon]),
]


def product_flops(rule: tw.Rule, shapes: Shapes) -> float:
    """Of the matrix products that an average step asks for. Decompositions are not counted."""
    step = with_fresh_gradients(tw.torch.Optimizer(parameters(shapes), rule, fused=False), 2)
    step(), step()
    in_place = {torch.ops.aten.baddbmm_: lambda c, a, b, **_: 2 * math.prod(a) * b[-1]}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the counter sees only its own thread
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        for _ in range(EVERY):
            step()
    torch.set_num_threads(threads)
    return counter.get_total_flops() / EVERY


def against_peers(shapes: Shapes, rounds: int, targets: bool) -> None:
    rows = []
    for rule, target, peers in CASES:
        optimizers = [tw.torch.Optimizer(parameters(shapes), rule)]
        optimizers += [peer(parameters(shapes)) for peer in peers]
        steps = {str(i): with_fresh_gradients(x) for i, x in enumerate(optimizers)}
        calls = getattr(rule, "refresh_every", 1)
        ours, *theirs = interleave(steps, rounds=rounds, calls=calls).values()
        speed_up = min(theirs) / ours
        rows.append(
            [rule.name, ours, min(theirs), at_least(speed_up, target) if targets else speed_up]
        )
    show(f"{describe(shapes)}, beside the peers", ["rule", "ms", "peer, ms", "speed-up"], rows)


def against_floor(shapes: Shapes, rounds: int) -> None:
    a, b, c = torch.randn(3, PRODUCT, PRODUCT, device=DEVICE)
    steps = {"product": lambda: torch.mm(a, b, out=c)}
    for rule, *_ in CASES:
        steps[rule.name] = with_fresh_gradients(tw.torch.Optimizer(parameters(shapes), rule))
    product, *times = interleave(steps, rounds=rounds, calls=EVERY).values()
    rate, rows = 2 * PRODUCT**3 / product, []
    for (rule, *_), ms in zip(CASES, times, strict=True):
        floor = product_flops(rule, shapes) / rate
        rows.append([rule.name, ms, floor, f"{floor / ms:.0%}"])
    columns = ["rule", "ms", "floor, ms", "floor's share"]
    show(f"{describe(shapes)}, beside their products at {rate / 1e6:.0f} GFLOP/s", columns, rows)


def describe(shapes: Shapes) -> str:
    return f"{len(shapes)} matrices of width {min(map(min, shapes.values()))}, {WHERE}"


if __name__ == "__main__":
    narrow, wide, few = matrices(128), matrices(512, layers=1), 2 if DEVICE.type == "cpu" else 7
    against_peers(narrow, rounds=7, targets=True)
    against_floor(narrow, rounds=7)
    against_peers(wide, rounds=few, targets=False)
    against_floor(wide, rounds=few)
