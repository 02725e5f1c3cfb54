"""The first step in a new process, with the kernel cache empty and filled."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.timing import at_most, show

RULES = ("adamw", "adafactor", "shampoo", "soap", "muon")


def first_step(name: str) -> float:
    """Seconds from asking for talweg's optimiser to the end of a clipped step."""
    import torch

    import talweg as tw
    from benchmarks.shapes import SETS
    from benchmarks.torch_setup import parameters

    shapes = SETS["1M in 52"]
    params = parameters(shapes)
    torch.optim.SGD(params)  # any optimiser pays for the imports that torch makes here
    start = time.perf_counter()
    recipe = tw.Recipe(tw.Rule.from_dict({"name": name}), clip=tw.Clip())
    optimizer = tw.torch.Optimizer(zip(shapes, params, strict=True), recipe)
    optimizer.step()
    optimizer.stats()
    return time.perf_counter() - start


def in_new_process(name: str, cache: str) -> float:
    command = [sys.executable, "-m", "benchmarks.startup", name]
    folders = {"TALWEG_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=os.environ | folders))


def main() -> None:
    rows = []
    for name in RULES:
        with tempfile.TemporaryDirectory() as cache:
            rows.append([name, *(at_most(in_new_process(name, cache), most) for most in (3, 1))])
    show("The first step, with clipping, in seconds", ["rule", "cold", "cached"], rows)


if __name__ == "__main__":
    print(first_step(sys.argv[1])) if sys.argv[1:] else main()
