"""A long, ill-treated run of each rule, once straight through and once killed and resumed.

A small convolutional net learns scikit-learn's digits under a schedule, clipping and pruning. Its
gradients are now and then NaN, zero, or a million times too large.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import talweg as tw
from benchmarks.timing import show
from talweg.rules.naming import named_rule

CHECKPOINTS = 20
FAULTS = {997: torch.nan, 499: 0.0, 743: 1e6}  # each multiplies every nth gradient
GROWTH_ALLOWED_MIB = 2
NARROW = ("adamw:int8", "muon:int8", "lion:int8")


def build(name: str, steps: int) -> tuple[nn.Module, tw.torch.Optimizer]:
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Flatten()]
    width = 64 if ":" in name else 32  # only 4,096 weights or more get narrow state
    model = nn.Sequential(*features, nn.Linear(72, width), nn.ReLU(), nn.Linear(width, 10))
    ramp = tw.schedules.SparsityRamp(final=0.5, begin=steps // 4, end=3 * steps // 4)
    if name == "auto":
        return model, tw.torch.Optimizer(model, replace(tw.auto(steps), prune=tw.Prune(ramp)))
    name, _, state_dtype = name.partition(":")
    rule = named_rule(name, {})
    rule = replace(rule, lr=0.05) if name == "sgd" else rule
    schedule = tw.schedules.Cosine(steps, warmup=steps // 100)
    recipe = tw.Recipe(rule, schedule, tw.Clip(), tw.Prune(ramp))
    return model, tw.torch.Optimizer(model, replace(recipe, state_dtype=state_dtype or "float32"))


def train(name: str, steps: int, file: Path, die_at: int | None = None) -> None:
    """Train to the end from the checkpoint in `file`, if there is one."""
    torch.set_num_threads(1)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    (model, optimizer), first, peaks = build(name, steps), 0, []
    if file.exists():
        saved = torch.load(file, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["done"]
    for step in range(first + 1, steps + 1):
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = torch.randint(len(images), (16,), generator=torch.Generator().manual_seed(step))
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        (loss * next((x for every, x in FAULTS.items() if step % every == 0), 1.0)).backward()
        optimizer.step()
        if step % (steps // CHECKPOINTS) == 0 or step == steps:
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            accuracy = (model(images).argmax(1) == labels).float().mean().item()
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": step}
            growth = peaks[-1] - peaks[len(peaks) // 3]  # by then the first masks have been chosen
            torch.save(saved | {"facts": [optimizer.stats(), accuracy, growth]}, file)


def soak(name: str, steps: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        straight, killed = Path(folder, "straight"), Path(folder, "killed")
        for file, die_at in [(straight, None), (killed, steps * 53 // 100), (killed, None)]:
            process = multiprocessing.get_context("spawn").Process(
                target=train, args=(name, steps, file, die_at)
            )
            process.start()
            process.join()
            if process.exitcode != (-signal.SIGKILL if die_at else 0):
                raise RuntimeError(f"{name} ended with status {process.exitcode}")
        runs = [torch.load(file, weights_only=True) for file in (straight, killed)]
    a, b = ([*run["model"].values(), *_state(run)] for run in runs)
    stats, accuracy, growth = runs[0]["facts"]
    identical = all(map(torch.equal, a, b)) and stats == runs[1]["facts"][0]
    checks = [all(x.isfinite().all() for x in a), growth <= GROWTH_ALLOWED_MIB, identical]
    return [name, accuracy, stats["skipped"], stats["root_failures"], growth, *checks]


def _state(run: dict[str, Any]) -> list[torch.Tensor]:
    return [x for state in run["optimizer"]["state"].values() for x in state.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", default=[*tw.Rule._members, "auto", *NARROW])
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(lambda name: soak(name, options.steps), options.rules))
    columns = ["rule", "accuracy", "skipped", "root failures", "growth, MiB"]
    show(f"{options.steps} steps", [*columns, "finite", "flat", "identical"], rows)
    sys.exit(not all(all(row[-3:]) for row in rows))


if __name__ == "__main__":
    main()
