"""The settings with which named entrants start."""

from talweg.clipping import Clip
from talweg.rules import (
    LAMB,
    QHM,
    SGD,
    SOAP,
    Adafactor,
    Adagrad,
    Adam,
    AdamW,
    AddSign,
    AdEMAMix,
    Lion,
    Muon,
    PowerSign,
    Prodigy,
    QHAdam,
    RMSprop,
    Rule,
    ScheduleFree,
    Shampoo,
)
from talweg.schedules import WarmupStableDecay

STEPS = 100
CLIP = Clip(norm=1.0)

# What torch's fused AdamW is given.
BASELINE = AdamW(lr=7e-3, betas=(0.7, 0.999), weight_decay=0.0)

# The default entrants, tuned on the text workload. The race adds its own clip and schedule.
TUNED: dict[str, Rule] = {
    "adamw": BASELINE,
    "shampoo": Shampoo(lr=1.1e-2, betas=(0.6, 0.95), block_size=128),
    "soap": SOAP(lr=1.1e-2, betas=(0.75, 0.95), block_size=128),
    "muon": Muon(lr=3e-2, momentum=0.78, rounds=3),
}

# Starting points for the other rules. One that is in neither table keeps its own defaults.
UNTUNED: dict[str, Rule] = {
    "adam": Adam(lr=7e-3, betas=(0.7, 0.999)),
    "qhadam": QHAdam(lr=7e-3, betas=(0.9, 0.999), nus=(0.7, 1.0)),
    "adafactor": Adafactor(lr=5e-2, beta1=0.7),
    "sgd": SGD(lr=0.3, momentum=0.9),
    "qhm": QHM(lr=1.0, momentum=0.9),
    "powersign": PowerSign(lr=0.3),
    "addsign": AddSign(lr=0.3),
    "lion": Lion(lr=1e-3, betas=(0.7, 0.9)),
    "lamb": LAMB(lr=3e-2, betas=(0.7, 0.99)),
    "rmsprop": RMSprop(lr=3e-3),
    "adagrad": Adagrad(lr=5e-2),
    "ademamix": AdEMAMix(lr=7e-3, betas=(0.7, 0.999, 0.99), alpha=2.0),
    "prodigy": Prodigy(betas=(0.7, 0.999)),
    "schedulefree(adamw)": ScheduleFree(AdamW(lr=1e-2, betas=(0.0, 0.99), weight_decay=0.0)),
}


def schedule(length: int) -> WarmupStableDecay:
    """A tenth of warm-up, and a line down to zero over the last half."""
    return WarmupStableDecay(length, warmup=length // 10, decay=length // 2)
