"""Time and memory against the number of tensors, the number of weights, and a lazy table's rows."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

import talweg as tw
from benchmarks.shapes import Shapes, squares
from benchmarks.timing import show
from benchmarks.torch_setup import DEVICE, interleave, parameters

RECIPE = tw.Recipe(tw.AdamW(), clip=tw.Clip())


def largest_temporary(step: Callable[[], object]) -> int:
    """The most bytes that one of torch's operations allocates in a step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    return max(max(x.cpu_memory_usage, x.device_memory_usage) for x in trace.events())


def grow(title: str, sets: dict[int, Shapes]) -> None:
    optimizers = {n: tw.torch.Optimizer(parameters(shapes), RECIPE) for n, shapes in sets.items()}
    times = interleave({str(n): x.step for n, x in optimizers.items()}, calls=2)
    rows = [
        [n, ms, 1e6 * ms / n, x.explain().state_bytes / n, largest_temporary(x.step)]
        for (n, x), ms in zip(optimizers.items(), times.values(), strict=True)
    ]
    columns = [title, "ms", "ns each", "state bytes each", "largest temporary, bytes"]
    show(f"Clipped AdamW by the number of {title}", columns, rows)


def lazy() -> None:
    steps = {}
    for rows in (10_000, 1_000_000):
        table = torch.zeros(rows, 64, device=DEVICE, requires_grad=True)
        ids = torch.randint(rows, (256,), device=DEVICE)
        torch.nn.functional.embedding(ids, table, sparse=True).sum().backward()
        steps[str(rows)] = tw.torch.Optimizer([table], tw.Recipe(tw.AdamW(), lazy=True)).step
    show("Lazy AdamW on 256 rows of a table", ["rows", "ms"], interleave(steps, calls=10).items())


if __name__ == "__main__":
    grow("tensors", {n: squares(n) for n in (100, 1000, 10_000)})
    grow("weights", {n * 10**6: squares(n * 4, 500) for n in (3, 10, 30)})
    lazy()
