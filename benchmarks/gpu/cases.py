"""What is timed: which rule, on which of a model's parameters, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import talweg as tw
from benchmarks import shapes
from talweg.engine.report import Explanation
from talweg.rules.base import Preconditioner

LR, DECAY, CLIP = 1e-3, 0.01, 1.0


class Model(NamedTuple):
    """`few` is how many layers the preconditioners get: on CUDA, `eigh` loops over the blocks."""

    name: str
    shapes: Callable[..., shapes.Shapes]
    layers: int
    few: int


MODELS = (
    Model("GPT-2", partial(shapes.transformer, 768, vocabulary=50_257, context=1024), 12, 2),
    Model("Llama 1B", partial(shapes.llama, 2048, vocabulary=128_256), 16, 1),
)
SMALL_MODELS = (
    Model("tiny GPT", partial(shapes.transformer, 8, vocabulary=512, context=8), 1, 1),
    Model("tiny Llama", partial(shapes.llama, 8, vocabulary=32), 1, 1),
)

ADAMW = tw.AdamW(LR, weight_decay=DECAY)
# With these settings the preconditioners take plain steps and refresh steps in turn, a plain one
# first. Adafactor is left to each framework, which has it in the variant that its peer computes.
RECIPES = {
    "AdamW": tw.Recipe(ADAMW),
    "AdamW, clipped": tw.Recipe(ADAMW, clip=tw.Clip(CLIP)),
    "AdamW, 8 bits": tw.Recipe(ADAMW, state_dtype="int8"),
    "Muon": tw.Recipe(tw.Muon(LR, weight_decay=DECAY)),
    "Adafactor": tw.Recipe(tw.Adafactor()),
    "Shampoo, minimax": tw.Recipe(tw.Shampoo(refresh_every=2, start_step=2, root="minimax")),
    "SOAP": tw.Recipe(tw.SOAP(refresh_every=2)),
    "Shampoo, eigh": tw.Recipe(tw.Shampoo(refresh_every=2, start_step=2, root="eigh")),
}


@dataclass(frozen=True)
class Case:
    model: Model
    rule: str
    layers: int

    @property
    def recipe(self) -> tw.Recipe:
        return RECIPES[self.rule]

    @property
    def refreshes(self) -> bool:
        return isinstance(self.recipe.rule, Preconditioner)

    @property
    def hidden_only(self) -> bool:
        """A matrix rule and its peer get only the hidden matrices, so both do the same work."""
        return self.refreshes or self.rule == "Muon"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        named = self.model.shapes(layers=self.layers)
        if self.hidden_only:
            named = {k: x for k, x in named.items() if k.startswith("blocks.") and len(x) == 2}
        return list(named.values())

    @property
    def phases(self) -> tuple[str, ...]:
        """The kinds of step that talweg takes, in turn."""
        return ("plain step", "refresh") if self.refreshes else ("step",)

    @property
    def gradients(self) -> int:
        """How many sets to cycle through. It takes several to give the statistics full rank."""
        return 4 if self.refreshes else 1

    @property
    def turns(self) -> dict[str, int]:
        """For `interleave`. Short steps are queued back to back, as they are in training."""
        if self.model in SMALL_MODELS:
            return {"rounds": 1, "calls": 1}
        if self.hidden_only:
            return {"rounds": 3 if self.refreshes else 7, "calls": 1}
        return {"rounds": 7, "calls": 3}

    def halved(self) -> "Case":
        return replace(self, layers=self.layers // 2)


class Setup(NamedTuple):
    """A framework's versions and device."""

    description: str
    on_gpu: bool


class Result(NamedTuple):
    """`ms` has each of the case's phases, and "peer" unless this release lacks the peer.

    A peak is the bytes of state and temporaries, without the weights and their gradients.
    """

    ms: dict[str, float]
    peak: int | None
    peer_peak: int | None
    peer: str
    explanation: Explanation
    root_failures: int


def cases(on_gpu: bool) -> list[Case]:
    """The slowest come last, so that they are the ones lost if time runs out."""
    models = MODELS if on_gpu else SMALL_MODELS
    whole = [Case(model, rule, model.layers) for rule in RECIPES for model in models]
    parts = [Case(model, rule, model.few) for model in models for rule in RECIPES]
    return [x for x in whole if not x.refreshes] + [x for x in parts if x.refreshes]
