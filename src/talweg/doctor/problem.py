"""The few steps that every framework takes, and their outcome in NumPy float64."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from talweg.clipping import Clip
from talweg.engine import functional
from talweg.engine.parameters import describe
from talweg.engine.plan import Plan
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.rules import AdamW, Muon, Shampoo

Arrays: TypeAlias = Sequence[np.ndarray]

# Each of these rules treats a matrix and its transpose alike, so one set of arrays serves torch's
# layout and that of JAX and Keras.
RECIPES = {
    "clipped AdamW": Recipe(AdamW(lr=0.01, weight_decay=0.1), clip=Clip(1.0)),
    "Muon": Recipe(Muon(lr=0.01, weight_decay=0.1)),
    # The statistics of a few steps are singular. With less damping, rounding would decide the root.
    "Shampoo": Recipe(Shampoo(lr=0.01, refresh_every=3, relative_damping=1e-3)),
}
# No size is a multiple of a kernel's tile.
_SHAPES = ((40, 72), (1100,))
# Adam ignores a scale that all gradients share. Only if they differ does a fault in clipping show.
_GRADIENT_SCALES = (1.0, 0.005, 3.0, 0.5)


class Problem(NamedTuple):
    """The parameters at the start, and their gradients at each step, in float32."""

    params: Arrays
    steps: Sequence[Arrays]

    @classmethod
    def draw(cls) -> Self:
        rng = np.random.default_rng(0)

        def arrays(scale: float) -> Arrays:
            return [scale * rng.standard_normal(shape, np.float32) for shape in _SHAPES]

        return cls(arrays(1.0), [arrays(scale) for scale in _GRADIENT_SCALES])

    def error(self, recipe: Recipe, result: Arrays) -> float:
        """The worst distance from NumPy's result, as a share of the distance that NumPy moved.

        Doing nothing therefore scores 1. A NaN anywhere gives NaN.
        """
        triples = zip(result, self._reference(recipe), self.params, strict=True)
        norm = np.linalg.norm
        return float(np.max([norm(x - end) / norm(end - start) for x, end, start in triples]))

    def _reference(self, recipe: Recipe) -> Arrays:
        params = [x.astype("float64") for x in self.params]
        described = [
            describe([str(i)], x.shape, "float64", channels_last=False)
            for i, x in enumerate(params)
        ]
        plan = Plan.make(recipe, described)
        state = functional.initial_state(host, plan, params)
        for grads in self.steps:
            wide = [grad.astype("float64") for grad in grads]
            with np.errstate(all="ignore"):  # a rule computes both sides of each `where`
                deltas, state = functional.step(host, plan, wide, params, state)
            params = [x + delta for x, delta in zip(params, deltas, strict=True)]
        return params
