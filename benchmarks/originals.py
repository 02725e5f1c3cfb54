"""The element-wise rules and the average of the weights, beside their originals in torch."""

from functools import partial

import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import talweg as tw
from benchmarks.shapes import LARGE
from benchmarks.timing import at_least, at_most, show
from benchmarks.torch_setup import WHERE, interleave, parameters


def both_ways(original: type, **arguments: object) -> list[partial]:
    return [partial(original, foreach=foreach, **arguments) for foreach in (False, True)]


# The target is 1 where the original is fused. Of several originals, the fastest counts.
CASES = {
    "Lion": (tw.Lion(), 3, both_ways(pytorch_optimizer.Lion)),
    "RMSprop": (tw.RMSprop(), 3, both_ways(torch.optim.RMSprop)),
    "Adagrad": (tw.Adagrad(), 1, [partial(torch.optim.Adagrad, fused=True)]),
    "AdEMAMix": (tw.AdEMAMix(), 3, both_ways(pytorch_optimizer.AdEMAMix)),
    "AMSGrad": (tw.AdamW(amsgrad=True), 1, [partial(torch.optim.AdamW, amsgrad=True, fused=True)]),
    "Cautious(Lion)": (tw.Cautious(tw.Lion()), 3, [partial(pytorch_optimizer.Lion, cautious=True)]),
    "ScheduleFree(RMSprop)": (
        tw.preset("optax.schedule_free_adamw"),
        3,
        both_ways(schedulefree.AdamWScheduleFree),
    ),
    "LAMB": (tw.LAMB(), 2, both_ways(pytorch_optimizer.Lamb)),
    "Prodigy": (tw.Prodigy(), 2, [prodigyopt.Prodigy]),
}


def rules() -> None:
    rows = []
    for name, (rule, target, originals) in CASES.items():
        optimizers = [tw.torch.Optimizer(parameters(LARGE), rule)]
        optimizers += [make(parameters(LARGE)) for make in originals]
        for optimizer in optimizers:
            getattr(optimizer, "train", list)()
        ours, *theirs = interleave({str(i): x.step for i, x in enumerate(optimizers)}).values()
        rows.append([name, ours, min(theirs), at_least(min(theirs) / ours, target)])
    show(f"A step on 30M weights, {WHERE}", ["rule", "ms", "the original, ms", "speed-up"], rows)


def average() -> None:
    model = torch.nn.ParameterList(parameters(LARGE))
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    recipes = {"plain": tw.AdamW(), "fused": tw.Recipe(tw.AdamW(), average=tw.Average(0.999))}
    steps = {key: tw.torch.Optimizer(parameters(LARGE), x).step for key, x in recipes.items()}
    steps["torch"] = partial(theirs.update_parameters, model)
    plain, fused, added = interleave(steps, rounds=45).values()
    row = [plain, fused - plain, added, at_most((fused - plain) / added, 0.5)]
    show("What an average adds to AdamW, ms", ["step", "talweg", "AveragedModel", "ratio"], [row])


if __name__ == "__main__":
    rules()
    average()
