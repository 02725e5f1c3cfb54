"""Shampoo, SOAP and Muon in torch, refreshes included, beside their peers and their floor."""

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
    with FlopCounterMode(display=False) as counter:
        for _ in range(EVERY):
            step()
    return counter.get_total_flops() / EVERY


def compare(width: int, layers: int, rounds: int) -> None:
    shapes, rows = matrices(width, layers), []
    a, b, c = torch.randn(3, PRODUCT, PRODUCT, device=DEVICE)
    for rule, target, peers in CASES:
        optimizers = [tw.torch.Optimizer(parameters(shapes), rule)]
        optimizers += [peer(parameters(shapes)) for peer in peers]
        steps = {str(i): with_fresh_gradients(x) for i, x in enumerate(optimizers)}
        steps["product"] = lambda: torch.mm(a, b, out=c)
        calls = getattr(rule, "refresh_every", 1)
        ours, *theirs, product = interleave(steps, rounds=rounds, calls=calls).values()
        flops = product_flops(rule, shapes)
        floor, speed_up = flops / (2 * PRODUCT**3) * product, min(theirs) / ours
        verdict = at_least(speed_up, target) if width == 128 else speed_up
        rows.append([rule.name, ours, min(theirs), verdict, floor, f"{floor / ours:.0%}"])
    title = f"Width {width}, {len(shapes)} matrices, {WHERE}"
    rate = f"{2 * PRODUCT**3 / product / 1e6:.0f} GFLOP/s"
    columns = ["rule", "ms", "peer, ms", "speed-up", f"floor at {rate}, ms", "floor's share"]
    show(title, columns, rows)


if __name__ == "__main__":
    compare(128, layers=4, rounds=7)
    compare(512, layers=1, rounds=2 if DEVICE.type == "cpu" else 7)
