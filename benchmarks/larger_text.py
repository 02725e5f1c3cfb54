"""Whether `auto` stays ahead on the text workload as a run grows longer, or its model wider.

`auto` gets fewer steps than AdamW, and so less time. Each baseline is the best of a few runs with
seed 0. This takes about 45 minutes of one core, so `make bench` leaves it out.
"""

import argparse

import torch

from benchmarks.league.speed_up import train_in_turns
from benchmarks.timing import show
from talweg import AdamW
from talweg.race.entrants import line_up
from talweg.race.replicas import Replicas
from talweg.race.text import text

# The width, AdamW's steps and auto's, and AdamW as tuned there.
CASES = {
    "long": (128, 3000, 2400, AdamW(0.012, (0.88, 0.98), weight_decay=0.05)),
    "wide": (256, 300, 180, AdamW(0.0035, (0.6, 0.8), weight_decay=0.02)),
}


def compare(case: str, seed: int) -> list[object]:
    width, theirs, ours, adamw = CASES[case]
    baseline, auto = line_up(["auto"], adamw)
    runs = (baseline, theirs), (auto, ours)
    first, second = train_in_turns(text(width=width), runs, seed, Replicas(torch.device("cpu")))
    return [case, seed, f"{first.loss:.3f}", f"{second.loss:.3f}", second.seconds / first.seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    rows = [compare(case, seed) for case in options.cases for seed in options.seeds]
    show("Final loss", ["case", "seed", "AdamW", "auto", "auto's share of AdamW's time"], rows)
