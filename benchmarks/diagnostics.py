"""What `diagnostics=True` adds to an AdamW step, in torch and in JAX."""

import talweg as tw
from benchmarks import jax_step
from benchmarks.shapes import LARGE, SETS
from benchmarks.timing import at_most, show
from benchmarks.torch_setup import WHERE, interleave, parameters

SWITCH = {"off": False, "on": True}


def in_torch(shapes: dict) -> list[float]:
    steps = {
        name: tw.torch.Optimizer(parameters(shapes), tw.AdamW(), diagnostics=on).step
        for name, on in SWITCH.items()
    }
    return list(interleave(steps, rounds=30, calls=3).values())


def in_jax(shapes: dict) -> list[float]:
    optimizers = {name: tw.jax.optimizer(tw.AdamW(), diagnostics=on) for name, on in SWITCH.items()}
    return jax_step.race(optimizers, shapes)


if __name__ == "__main__":
    rows = []
    for framework, times in {"torch": in_torch, "JAX": in_jax}.items():
        for label, shapes in list(SETS.items())[:2]:
            off, on = times(shapes)
            rows.append(
                [
                    framework,
                    label,
                    off,
                    on,
                    at_most(on / off, 1.15) if shapes is LARGE else on / off,
                ]
            )
    show(
        f"AdamW with diagnostics, ms, {WHERE}", ["framework", "parameters", *SWITCH, "ratio"], rows
    )
