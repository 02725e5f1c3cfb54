"""The temporaries of a torch step on the CPU, refreshes and pruning included, against the depth."""

import ctypes
import math
import re
from pathlib import Path

import torch

import talweg as tw
from benchmarks.shapes import Shapes, matrices, squares
from benchmarks.timing import at_most, show

MIB = 2**20
SETS: dict[str, Shapes] = {
    "100 of 256×256": squares(100, 256),
    "400 of 256×256": squares(400, 256),
    "width 768, 2 layers": matrices(768, 2),
    "one of 100,000×8": {"w": (100_000, 8)},
}
RECIPES = {
    "AdamW, pruned": tw.Recipe(tw.AdamW(), clip=tw.Clip(), prune=tw.Prune(0.5, every=2)),
    "Adafactor": tw.Adafactor(),
    "Muon": tw.Muon(),
    "SOAP": tw.SOAP(block_size=128, refresh_every=1),
    "Shampoo": tw.Shampoo(block_size=128, refresh_every=2),
}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def temporaries(recipe: tw.Recipe | tw.Rule, shapes: Shapes) -> tuple[float, float]:
    """In MiB: how far two steps raise the peak of the process, and the workspace counted."""
    params = [torch.randn(shape, requires_grad=True) for shape in shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = tw.torch.Optimizer(params, recipe, roles={"param*": "hidden"})
    optimizer.step()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS")
    optimizer.step(), optimizer.step()
    return (resident("VmHWM") - before) / MIB, optimizer.explain().workspace_bytes / MIB


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(-3, 65536)  # glibc then gives freed memory back at once
    rows = []
    for name, recipe in RECIPES.items():
        temporaries(recipe, squares(2, 256))  # compiles, and starts the libraries' threads
        for label, shapes in SETS.items():
            target = max(64, 12 * 4 * max(map(math.prod, shapes.values())) / MIB)
            peak, workspace = temporaries(recipe, shapes)
            rows.append([name, label, at_most(peak, round(target)), workspace])
    show("Temporaries of a step, MiB", ["recipe", "parameters", "peak", "workspace"], rows)
