"""Whether narrow state costs any loss: on the league's workloads, and in a short fine-tune.

This takes about an hour of one core, so `make bench` leaves it out. The fine-tune downloads a
model of 22M weights.
"""

import argparse
import functools
import inspect
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module

import torch
import transformers
from torch import nn

import talweg as tw
from benchmarks.league.speed_up import train_in_turns
from benchmarks.timing import show
from talweg.race import Workload, settings
from talweg.race.baselines import BASELINES
from talweg.race.entrants import RecipeEntrant
from talweg.race.loading import load_workload
from talweg.race.replicas import Replicas

PRETRAINED, FINE_TUNE_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 100
MODULES = ("argparse", "calendar", "ftplib", "logging", "pickle", "statistics", "tarfile", "typing")


class HalfWeights(nn.Module):
    """Weights and gradients in bfloat16. The passes are in float32, to show the optimiser alone."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = build()
        for param in self.parameters():
            param.data = param.data.bfloat16()

    def forward(self, *inputs: torch.Tensor) -> object:
        wide = {name: x.float() for name, x in self.model.named_parameters()}
        return torch.func.functional_call(self.model, wide, inputs)


def fine_tune(tokens: int = 32, batch_size: int = 8) -> Workload:
    """Tell which module of the standard library a piece of text comes from."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    texts = [inspect.getsource(import_module(name)) for name in MODULES]
    pieces = [torch.tensor(x).unfold(0, tokens, tokens) for x in tokenizer(texts).input_ids]
    inputs = torch.cat(pieces)
    labels = torch.cat([torch.full((len(x),), label) for label, x in enumerate(pieces)])
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    unseen, seen = order[:256], order[256:]

    def batches(seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        shuffled = seen[torch.randperm(len(seen), generator=torch.Generator().manual_seed(seed))]
        return ((inputs[rows], labels[rows]) for rows in shuffled.split(batch_size))

    classifier = transformers.AutoModelForSequenceClassification
    return Workload(
        lambda: classifier.from_pretrained(PRETRAINED, num_labels=len(MODULES)),
        batches,
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]).logits, batch[1]),
        [(inputs[rows], labels[rows]) for rows in unseen.split(64)],
    )


def recipes(name: str) -> tuple[int, dict[str, tw.Recipe]]:
    """The length of a workload's runs, and AdamW and Muon as they suit it."""
    if name == "fine-tune":
        steps, schedule = FINE_TUNE_STEPS, tw.schedules.Cosine(FINE_TUNE_STEPS, warmup=10)
        rules = {"AdamW": tw.AdamW(2e-4), "Muon": tw.Muon(4e-4, rounds=3)}
        return steps, {key: tw.Recipe(x, schedule, settings.CLIP) for key, x in rules.items()}
    steps, adamw, _ = BASELINES[name]
    return steps, {
        "AdamW": tw.Recipe(adamw, settings.schedule(steps), settings.CLIP),
        "Muon": tw.auto(steps),
    }


def losses(workload: Workload, recipe: tw.Recipe, steps: int, seeds: list[int]) -> list[float]:
    run = (RecipeEntrant("talweg", recipe, as_written=True), steps)
    replicas = Replicas(torch.device("cpu"))
    return [train_in_turns(workload, (run,), seed, replicas)[0].loss for seed in seeds]


def compare(name: str, seeds: list[int]) -> Iterator[list[str]]:
    workload = fine_tune() if name == "fine-tune" else load_workload(name)
    half = replace(workload, model=functools.partial(HalfWeights, workload.model))
    steps, by_rule = recipes(name)
    for rule, recipe in by_rule.items():
        wide = losses(workload, recipe, steps, seeds)
        mean, narrow = statistics.mean(wide), replace(recipe, state_dtype="int8", kahan=True)
        gaps = [statistics.mean(losses(x, narrow, steps, seeds)) - mean for x in (workload, half)]
        yield [
            name,
            rule,
            f"{mean:.4g}",
            f"{max(wide) - min(wide):.2g}",
            *map("{:+.2g}".format, gaps),
        ]


if __name__ == "__main__":
    names = [*BASELINES, "fine-tune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    columns = ["workload", "rule", "float32", "its seeds' range", "int8", "int8, bfloat16 weights"]
    for name in options.workloads:
        show(
            "The mean final loss, and what narrow state adds", columns, compare(name, options.seeds)
        )
