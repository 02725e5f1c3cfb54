"""Measures a case in JAX, beside optax."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import optax

import talweg as tw
from benchmarks.gpu.cases import CLIP, DECAY, LR, Case, Result, Setup
from benchmarks.jax_step import jitted
from benchmarks.timing import interleave


def describe() -> Setup:
    device = jax.devices()[0]
    versions = f"JAX {jax.__version__} with optax {optax.__version__}"
    return Setup(f"{versions}, on {device.device_kind}", device.platform == "gpu")


def measure(case: Case) -> Result:
    keys = map(jax.random.key, itertools.count())
    # Both sides step the same arrays, since a second copy of a large model might not fit.
    params, *pool = (
        [jax.random.normal(next(keys), shape) for shape in case.shapes]
        for _ in range(1 + case.gradients)
    )
    recipe = case.recipe
    if case.rule == "Adafactor":
        recipe = tw.preset("optax.adafactor", learning_rate=LR)
    peer, theirs = _peer(case)
    optimizers = {"talweg": tw.jax.optimizer(recipe), "peer": theirs}
    states = {name: optimizer.init(params) for name, optimizer in optimizers.items()}
    lowered = [jitted(x).lower(params, states[name], pool[0]) for name, x in optimizers.items()]
    with ThreadPoolExecutor() as threads:  # compiling takes longer than all of the steps
        compiled = dict(zip(optimizers, threads.map(lambda x: x.compile(), lowered), strict=True))

    def stepper(name: str) -> Callable[[], None]:
        sets = itertools.cycle(pool)

        def call() -> None:
            params[:], states[name] = compiled[name](params, states[name], next(sets))

        return call

    steps = dict.fromkeys(case.phases, stepper("talweg")) | {"peer": stepper("peer")}
    # Two rounds warm up, because SOAP's first refresh is unlike the later ones. All outputs of a
    # program are ready at once, and waiting on each of hundreds would count as part of the step.
    ms = interleave(steps, warm_up=2, wait=lambda: params[0].block_until_ready(), **case.turns)
    weights = sum(param.nbytes for param in params)
    peaks = [_bytes_needed(program) - 2 * weights for program in compiled.values()]
    failures = tw.jax.stats(states["talweg"])["root_failures"]
    return Result(ms, *peaks, peer, tw.jax.explain(recipe, params), failures)


def _peer(case: Case) -> tuple[str, optax.GradientTransformation]:
    if case.rule == "Adafactor":
        return "adafactor", optax.adafactor(LR)
    if case.rule == "Muon":
        return "contrib.muon", optax.contrib.muon(LR, weight_decay=DECAY)
    adamw = optax.adamw(LR, weight_decay=DECAY)
    if case.recipe.clip:
        return "adamw, clipped", optax.chain(optax.clip_by_global_norm(CLIP), adamw)
    return "adamw", adamw


def _bytes_needed(program: jax.stages.Compiled) -> int:
    """By XLA's plan of the step. The allocator's own peak cannot be reset between contestants."""
    plan = program.memory_analysis()
    fresh_outputs = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + fresh_outputs + plan.temp_size_in_bytes
