"""Muon's loss on the text workload with half-precision products, beside float32's."""

from dataclasses import replace

import talweg as tw
from benchmarks.timing import at_most, show

SEEDS, STEPS = 3, 300
RULES = {
    "3 fitted": tw.Muon(lr=3e-2, momentum=0.78, rounds=3),
    "the usual 5": tw.Muon(lr=3e-2, momentum=0.78),
}

if __name__ == "__main__":
    entrants = {
        f"{rounds}, {precision}": replace(rule, precision=precision)
        for rounds, rule in RULES.items()
        for precision in ("float32", "half")
    }
    runs = tw.race.race(entrants, steps=STEPS, seeds=SEEDS, progress=False).runs
    losses = {(run.name, run.seed): run.loss for run in runs}
    rows = []
    for rounds in RULES:
        for seed in range(SEEDS):
            wide, half = (losses[f"{rounds}, {x}", seed] for x in ("float32", "half"))
            rows.append(
                [rounds, seed, f"{wide:.4f}", f"{half:.4f}", at_most(abs(half - wide), 0.01)]
            )
    show(f"Muon's loss after {STEPS} steps", ["rounds", "seed", "float32", "half", "gap"], rows)
