"""What pruning costs in torch on the 30M set: a step, a mask update, and their memory."""

import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils import prune as torch_prune

import talweg as tw
from benchmarks.shapes import LARGE
from benchmarks.timing import at_least, at_most, interleave, show
from talweg.layout import Layout
from talweg.ops import host
from talweg.pruning import masks

SPARSITY = 0.8
MATRICES = [name for name, shape in LARGE.items() if len(shape) == 2]
SELECTIONS = {
    "hidden weights": [name for name in MATRICES if "embedding" not in name],
    "with embeddings": MATRICES,
}


def parameters(names: list[str]) -> dict[str, torch.nn.Parameter]:
    torch.manual_seed(0)
    return {name: torch.nn.Parameter(torch.randn(LARGE[name])) for name in names}


def optimizer(prune: tw.Prune | None) -> torch.optim.Optimizer:
    params = parameters(list(LARGE))
    for x in params.values():
        x.grad = torch.randn_like(x)
    return tw.torch.Optimizer(params.items(), tw.Recipe(tw.AdamW(), prune=prune))


def steps() -> None:
    optimizers = {"unpruned": optimizer(None)}
    for label, names in SELECTIONS.items():
        optimizers[label] = optimizer(tw.Prune(SPARSITY, every=10**6, include=names))
    times = interleave({label: x.step for label, x in optimizers.items()}, rounds=30)
    rows = [["unpruned", times["unpruned"], "", ""]]
    for label in SELECTIONS:
        found = [state["mask"] for state in optimizers[label].state.values() if "mask" in state]
        size = sum(mask.nbytes for mask in found) / sum(mask.numel() for mask in found)
        rows.append([label, times[label], at_most(times[label] / times["unpruned"], 1.15), size])
    columns = ["pruned", "ms", "over unpruned", "mask bytes a weight"]
    show("An AdamW step between mask updates", columns, rows)


def ours(weights: dict[str, torch.nn.Parameter], scope: str) -> Callable[[], None]:
    copies = [(name, torch.nn.Parameter(x.detach().clone())) for name, x in weights.items()]
    return tw.torch.Pruner(copies, tw.Prune(SPARSITY, scope=scope, include="*")).step


def theirs(weights: dict[str, torch.nn.Parameter], scope: str) -> Callable[[], None]:
    targets = [(torch.nn.ParameterDict({"weight": x}), "weight") for x in weights.values()]
    if scope == "global":
        method = torch_prune.L1Unstructured
        return partial(torch_prune.global_unstructured, targets, method, amount=SPARSITY)

    def each() -> None:
        for module, name in targets:
            torch_prune.l1_unstructured(module, name, SPARSITY)

    return each


def mask_updates(rounds: int = 2) -> None:
    """Both sides start each round from dense weights, choose the masks and apply them."""
    rows = []
    for label, names in SELECTIONS.items():
        weights = parameters(names)
        for scope in ("tensor", "global"):
            ready = {
                side: [side(weights, scope) for _ in range(rounds + 1)] for side in (ours, theirs)
            }
            turns = {
                side.__name__: lambda calls=calls: calls.pop()() for side, calls in ready.items()
            }
            times = interleave(turns, rounds=rounds)
            rows.append(
                [label, scope, *times.values(), at_least(times["theirs"] / times["ours"], 2)]
            )
    show(
        "A mask update",
        ["pruned", "scope", "talweg ms", "torch.nn.utils.prune ms", "speed-up"],
        rows,
    )


def ranking_memory() -> None:
    """On NumPy arrays, whose every allocation `tracemalloc` sees. The code is the same."""
    rows = []
    for label, names in SELECTIONS.items():
        weights = [x.detach().numpy() for x in parameters(names).values()]
        layouts = [Layout(x.shape, "oi") for x in weights]
        tracemalloc.start()
        chosen = masks.choose(host, tw.Prune(SPARSITY, scope="global"), 0, weights, layouts)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        sizes = [x.nbytes for x in weights]
        kept = sum(mask.nbytes for mask in chosen)
        rows.append([label, *np.array([sum(sizes), max(sizes), kept, peak - kept]) / 2**20])
    columns = ["pruned", "weights", "largest tensor", "masks", "peak besides the masks"]
    show("Memory of global ranking, in MiB", columns, rows)


def main() -> None:
    steps()
    mask_updates()
    ranking_memory()


if __name__ == "__main__":
    main()
