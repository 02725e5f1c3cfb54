"""Pruning for people who keep their own optimiser."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from talweg._config import convert
from talweg.engine.parameters import Hints, Parameter
from talweg.engine.plan import Plan
from talweg.keras._backends import backend
from talweg.keras._parameters import Variable, is_trained
from talweg.keras._sparsity import sparsity_stats
from talweg.keras._survey import Survey
from talweg.layout import Layout
from talweg.ops import Array, host
from talweg.pruning import Prune, masks
from talweg.recipe.recipe import pruning_alone


class _Target(NamedTuple):
    parameter: Parameter
    variable: Variable
    mask: Array


class Pruner(keras.callbacks.Callback):
    """A callback that prunes after every batch of `fit`, with the masks of `Recipe(prune=...)`.

    It works with any optimiser, and has no state to save. Its step is the optimiser's `iterations`,
    and a new Pruner finds the masks again in the weights' zeros, so a run resumes in mid-ramp. List
    it before any callback that saves the model. It knows the layers as
    `Optimizer(recipe, model=model)` does.

    Args:
        prune: How much to prune, and when.
        layouts: What each axis of a variable means, by name pattern, as for `Optimizer`.
        roles: What a matrix is, by name pattern, as for `Optimizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, (8, 1))])
        >>> model.compile("sgd", loss="mse")
        >>> pruner = tw.keras.Pruner(tw.Prune(0.75))
        >>> run = model.fit(np.ones((8, 4)), np.ones(8), callbacks=[pruner], verbose=0)
        >>> pruner.stats()["sparsity"]
        0.75
    """

    def __init__(
        self,
        prune: Prune,
        *,
        layouts: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.prune = convert(prune, Prune, "prune")
        self._hints = Hints.of(layouts, roles)
        self._targets: list[_Target] = []
        self._step = 0

    def stats(self) -> dict[str, Any]:
        """The `step`, and the share of zeros as `sparsity` and as `sparsity_by_tensor`."""
        return {"step": self._step} | sparsity_stats(self._pruned())

    def on_train_begin(self, logs: Any = None) -> None:
        self._targets, self._step = [], 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Find the masks before the first batch, when other callbacks have loaded their weights."""
        if not self._targets and self.model.built:
            self._catch_up()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._catch_up()

    def on_train_end(self, logs: Any = None) -> None:
        """Prune the averages that an optimiser with `use_ema` has just put in the model."""
        optimizer = self.model.optimizer
        if getattr(optimizer, "inner_optimizer", optimizer).use_ema:
            self._apply_masks()

    def _catch_up(self) -> None:
        """Put the pruned weights back to zero, and choose new masks if any fell due meanwhile."""
        model = self.model  # on JAX, this is what hands the variables their values
        if not self._targets:
            self._targets = self._find_targets(model)
            if masks.inherits(self.prune):
                self._renew(partial(masks.inherit, host, self.prune))
        steps = np.arange(self._step, int(keras.ops.convert_to_numpy(model.optimizer.iterations)))
        self._step += len(steps)
        self._apply_masks()
        due = steps[masks.due(host, self.prune, steps)]
        if len(due):
            self._renew(partial(masks.choose, host, self.prune, int(due[-1])))
            self._apply_masks()

    def _find_targets(self, model: Any) -> list[_Target]:
        variables = [v for v in model.trainable_variables if is_trained(v)]
        plan = Plan.make(pruning_alone(self.prune), Survey(self._hints, model).describe(variables))
        found = ((entry.parameter, variables[index]) for index, entry in plan.pruned())
        return [_Target(p, variable, keras.ops.ones(p.shape, "bool")) for p, variable in found]

    def _renew(self, choose: Callable[[Sequence[Array], Sequence[Layout]], list[Array]]) -> None:
        weights = [keras.ops.convert_to_numpy(target.variable) for target in self._targets]
        layouts = [target.parameter.layout for target in self._targets]
        self._targets = [
            target._replace(mask=keras.ops.convert_to_tensor(np.ascontiguousarray(mask)))
            for target, mask in zip(self._targets, choose(weights, layouts), strict=True)
        ]

    def _apply_masks(self) -> None:
        for _, variable, mask in self._targets:
            variable.assign(backend.xp.where(mask, variable.value, 0.0))

    def _pruned(self) -> dict[str, Array]:
        """The present value of each pruned variable, by name."""
        if self.model is None:  # on JAX, reading this hands the variables their values
            return {}
        return {x.parameter.name: keras.ops.convert_to_tensor(x.variable) for x in self._targets}
