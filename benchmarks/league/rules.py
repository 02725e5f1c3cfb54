"""The final loss of each rule on some of the league's workloads, beside tuned AdamW's.

Only the rate is searched, by factors of 2 and with seed 0. The other settings follow those of the
tuned AdamW where a rule has their like. This takes about 40 minutes of one core.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

import talweg as tw
from benchmarks.league.speed_up import train_in_turns
from benchmarks.timing import show
from talweg.race import Workload, settings
from talweg.race.baselines import BASELINES
from talweg.race.entrants import RecipeEntrant
from talweg.race.loading import load_workload
from talweg.race.replicas import Replicas

_FURTHEST = 6  # doublings


def contestants(adamw: tw.AdamW, steps: int) -> dict[str, tuple[tw.Recipe, bool]]:
    """Each with its first rate, and whether that is to be searched."""
    lr, (beta1, beta2), decay = adamw.lr, adamw.betas, {"weight_decay": adamw.weight_decay}
    slow = (beta1, beta2, 1 - 10 / steps)
    searched = {
        "Lion": tw.Lion(lr / 4, (beta1, 1 - (1 - beta1) / 3), **decay),
        "LAMB": tw.LAMB(0.03, adamw.betas, **decay),
        "RMSprop": tw.RMSprop(lr / 2, beta2, decoupled=True, **decay),
        "Adagrad": tw.Adagrad(4 * lr),
        "AdEMAMix": tw.AdEMAMix(lr, slow, alpha=2, t_alpha_beta3=steps, **decay),
        "Cautious(AdamW)": tw.Cautious(adamw),
    }
    decaying, flat = settings.schedule(steps), tw.schedules.Warmup(steps // 10)
    free = tw.ScheduleFree(tw.AdamW(2 * lr, (0, max(beta2, 0.95)), **decay))
    prodigy = tw.Prodigy(betas=(beta1, 0.999), **decay)
    return {
        "AdamW": (tw.Recipe(adamw, decaying, settings.CLIP), False),
        "auto": (tw.auto(steps), False),
        **{key: (tw.Recipe(x, decaying, settings.CLIP), True) for key, x in searched.items()},
        "Prodigy, with no search": (tw.Recipe(prodigy, decaying, settings.CLIP), False),
        "ScheduleFree(AdamW), with no decay of the rate": (
            tw.Recipe(free, flat, settings.CLIP),
            True,
        ),
        "AdamW and Average, with no decay of the rate": (
            tw.Recipe(adamw, flat, settings.CLIP, average=tw.Average(1 - 20 / steps)),
            False,
        ),
    }


def downhill(loss: Callable[[int], float]) -> int:
    """A whole number at which `loss` is lower than at both its neighbours."""
    best = 0
    for way in (1, -1):
        while abs(best) < _FURTHEST and loss(best + way) < loss(best):
            best += way
    return best


def mean_loss(workload: Workload, recipe: tw.Recipe, steps: int, searched: bool) -> str:
    @cache
    def loss(doublings: int, seed: int) -> float:
        rule = recipe.rule.with_checked_settings(lr=recipe.rule.lr * 2**doublings)
        run = (RecipeEntrant("talweg", replace(recipe, rule=rule), as_written=True), steps)
        (done,) = train_in_turns(workload, (run,), seed, Replicas(torch.device("cpu")))
        return math.inf if done.loss is None else done.loss

    best = downhill(lambda doublings: loss(doublings, 0)) if searched else 0
    losses = [loss(best, seed) for seed in range(3)]
    spread, rate = (max(losses) - min(losses)) / 2, recipe.rule.lr * 2**best
    return f"{statistics.mean(losses):.4g} ± {spread:.2g} at {rate:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["text", "conv", "regression"])
    for name in parser.parse_args().workloads:
        workload, (steps, adamw, _) = load_workload(name), BASELINES[name]
        field = contestants(adamw, steps).items()
        rows = ([key, mean_loss(workload, x, steps, searched)] for key, (x, searched) in field)
        show(f"{name}, {steps} steps", ["rule", "mean loss, half its range, and the rate"], rows)
