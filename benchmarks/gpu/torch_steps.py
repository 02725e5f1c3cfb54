"""Measures a case in torch, beside `torch.optim`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch

import talweg as tw
from benchmarks.gpu.cases import CLIP, DECAY, LR, Case, Result, Setup
from benchmarks.torch_setup import DEVICE, WHERE, interleave, parameters

ON_GPU = DEVICE.type == "cuda"
Step = Callable[[], object]


def describe() -> Setup:
    triton = import_module("triton").__version__ if find_spec("triton") else "missing"
    where = f"{WHERE}, CUDA {torch.version.cuda}" if ON_GPU else "the CPU"
    return Setup(f"torch {torch.__version__} with Triton {triton}, on {where}", ON_GPU)


def measure(case: Case) -> Result:
    torch.cuda.empty_cache()
    # Both sides step the same tensors, since a second copy of a large model might not fit.
    params = parameters({str(i): shape for i, shape in enumerate(case.shapes)})
    pool = [[param.grad for param in params]]
    pool += [[torch.randn_like(param) for param in params] for _ in range(case.gradients - 1)]
    recipe = tw.preset("torch.adafactor") if case.rule == "Adafactor" else case.recipe

    # Two rounds warm up, because SOAP's first refresh is unlike the later ones.
    with _peak_memory() as peak:
        optimizer = tw.torch.Optimizer(params, recipe, roles={"*": "hidden"})
        steps = dict.fromkeys(case.phases, _cycling(optimizer.step, params, pool))
        for step in 2 * list(steps.values()):
            step()
    with _peak_memory() as peer_peak:
        peer, step = _peer(case, params)
        if step:
            steps["peer"] = _cycling(step, params, pool)
            step(), step()
    ms = interleave(steps, warm_up=0, **case.turns)
    failures = optimizer.stats()["root_failures"]
    return Result(ms, *peak, *peer_peak, peer, optimizer.explain(), failures)


def _peer(case: Case, params: list[torch.Tensor]) -> tuple[str, Step | None]:
    if case.rule == "Adafactor":
        return "Adafactor, foreach", torch.optim.Adafactor(params, foreach=True).step
    if case.rule == "Muon":
        if not hasattr(torch.optim, "Muon"):
            return "none before 2.9", None
        return "Muon", torch.optim.Muon(params, LR, DECAY, adjust_lr_fn="match_rms_adamw").step
    adamw = torch.optim.AdamW(params, LR, weight_decay=DECAY, fused=True)

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(params, CLIP, foreach=True)
        adamw.step()

    return ("fused AdamW, clipped", clipped) if case.recipe.clip else ("fused AdamW", adamw.step)


def _cycling(step: Step, params: list[torch.Tensor], pool: Sequence[list[torch.Tensor]]) -> Step:
    """A step that first moves on to the next set of gradients, if there are several."""
    sets = itertools.cycle(pool)

    def call() -> None:
        for param, grad in zip(params, next(sets), strict=True):
            param.grad = grad
        step()

    return call if len(pool) > 1 else step


@contextmanager
def _peak_memory() -> Iterator[list[int | None]]:
    """Gives a cell that ends up with the most bytes that the block added on the card."""
    cell: list[int | None] = [None]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    yield cell
    if ON_GPU:
        cell[0] = torch.cuda.max_memory_allocated() - before
