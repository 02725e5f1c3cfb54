"""Parameters that differ in their counts, as experts do, or in their groups' settings."""

import torch

import talweg as tw
from benchmarks.shapes import squares
from benchmarks.timing import at_most, show
from benchmarks.torch_setup import WHERE, interleave, parameters, with_fresh_gradients

RULES = (tw.AdamW(), tw.Adafactor(min_dim_to_factor=8), tw.Muon(), tw.SOAP(), tw.Shampoo())


def experts() -> None:
    rows = []
    for rule in RULES:
        steps = {}
        for name in ("equal", "different"):
            optimizer = tw.torch.Optimizer(parameters(squares(256)), rule)
            steps[name] = with_fresh_gradients(optimizer)
            steps[name](), steps[name]()
            for index, state in enumerate(optimizer.state.values()):
                state["step"] += index * (name == "different")
        equal, different = interleave(steps, rounds=7, calls=10).values()
        rows.append([rule.name, equal, different, at_most(different / equal, 1.5)])
    show(f"256 experts of 32×32, ms, {WHERE}", ["rule", "equal counts", "different", "ratio"], rows)


def groups() -> None:
    steps = {}
    for name, make in {"torch": torch.optim.AdamW, "talweg": _ours}.items():
        optimizer = make([{"params": [param]} for param in parameters(squares(300))])
        rates = [1e-2 * 0.99**layer for layer in range(300)]
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=1000)
        steps[name] = lambda optimizer=optimizer, scheduler=scheduler: (
            optimizer.step(),
            scheduler.step(),
        )
    theirs, ours = interleave(steps, calls=5).values()
    rows = [[theirs, ours, at_most(ours / theirs, 1)]]
    show(f"AdamW on 300 groups with OneCycleLR's step, ms, {WHERE}", [*steps, "ratio"], rows)


def _ours(groups: list[dict]) -> torch.optim.Optimizer:
    return tw.torch.Optimizer(groups, tw.AdamW())


if __name__ == "__main__":
    experts()
    groups()
