"""The first-order rules in torch, beside torch's fused AdamW and their other implementations."""

import warnings

import pytorch_optimizer
import torch
import transformers
from qhoptim.pyt import QHAdam

import talweg as tw
from benchmarks.shapes import SETS
from benchmarks.timing import at_least, at_most, show
from benchmarks.torch_setup import WHERE, interleave, parameters

TARGETS = dict(zip(SETS, (1.0, 0.85, 0.4), strict=True))
RULES = (tw.AdamW(), tw.QHAdam(nus=(0.7, 1.0)), tw.QHM(), tw.PowerSign(), tw.AddSign())
ADAFACTOR = tw.preset("torch.adafactor")


def against_adamw() -> None:
    rows = []
    for label, shapes in SETS.items():
        steps = {"torch": torch.optim.AdamW(parameters(shapes), fused=True).step}
        steps |= {rule.name: tw.torch.Optimizer(parameters(shapes), rule).step for rule in RULES}
        times = interleave(steps, rounds=30, calls=3)
        peer = times.pop("torch")
        rows += [
            [label, k, ms, peer, at_most(ms / peer, TARGETS[label])] for k, ms in times.items()
        ]
    columns = ["parameters", "rule", "ms", "fused AdamW, ms", "ratio"]
    show(f"Element-wise rules beside torch.optim.AdamW(fused=True), {WHERE}", columns, rows)


def against_qhadam() -> None:
    rows, nus = [], (0.7, 1.0)
    for label, shapes in SETS.items():
        optimizers = {
            "talweg": tw.torch.Optimizer(parameters(shapes), tw.QHAdam(nus=nus)),
            "qhoptim": QHAdam(parameters(shapes), nus=nus),
            "pytorch-optimizer": pytorch_optimizer.QHAdam(parameters(shapes), nus=nus),
        }
        ours, *peers = interleave({k: x.step for k, x in optimizers.items()}, rounds=9).values()
        rows.append([label, ours, *peers, min(peers) / ours])
    show("QHAdam, ms", ["parameters", *optimizers, "speed-up over the faster"], rows)


def against_adafactor() -> None:
    rows = []
    for label, shapes in SETS.items():
        optimizers = {
            "talweg": tw.torch.Optimizer(parameters(shapes), tw.Adafactor()),
            "talweg as torch's": tw.torch.Optimizer(parameters(shapes), ADAFACTOR),
            "torch": torch.optim.Adafactor(parameters(shapes)),
            "torch, foreach": torch.optim.Adafactor(parameters(shapes), foreach=True),
            "transformers": transformers.Adafactor(parameters(shapes)),
        }
        times = list(interleave({k: x.step for k, x in optimizers.items()}, rounds=9).values())
        rows.append([label, *times, at_least(min(times[2:]) / max(times[:2]), 2)])
    show("Adafactor, ms", ["parameters", *optimizers, "least speed-up"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This overload of")  # qhoptim's age
    against_adamw()
    against_qhadam()
    against_adafactor()
