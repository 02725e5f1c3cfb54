"""Pruning for people who keep their own optimiser."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from talweg._config import convert
from talweg.engine.parameters import Hints, Parameter
from talweg.engine.report import sparsity_stats
from talweg.engine.routing import select_pruned
from talweg.keras._backends import backend
from talweg.keras._parameters import Variable, describe_all, is_trained
from talweg.ops import Array, host
from talweg.pruning import Prune, masks


class _Target(NamedTuple):
    parameter: Parameter
    variable: Variable
    mask: Array


class Pruner(keras.callbacks.Callback):
    """Prunes after every batch of `fit`, by the same masks as `Recipe(prune=...)`.

    It has no state to save. Its step is the optimiser's `iterations`, and a new Pruner finds the
    masks again in the weights' zeros, so a run resumes in mid-ramp. List it before any callback
    that saves the model.

    Args:
        layouts, roles: As for `Optimizer`.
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
        """`step`, `sparsity` and `sparsity_by_tensor`."""
        found = {name: mask for name, (_, mask) in self._pruned().items()}
        kept = {name: int(mask.sum()) for name, mask in found.items()}
        sizes = {name: mask.size for name, mask in found.items()}
        return {"step": self._step} | sparsity_stats(kept, sizes)

    def on_train_begin(self, logs: Any = None) -> None:
        self._targets, self._step = [], 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Only now has every callback, such as BackupAndRestore, put its weights in place."""
        if not self._targets and self.model.built:
            self._catch_up()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._catch_up()

    def on_train_end(self, logs: Any = None) -> None:
        """An optimiser with `use_ema` has just put its averages in place of the weights."""
        optimizer = self.model.optimizer
        if getattr(optimizer, "inner_optimizer", optimizer).use_ema:
            self._apply_masks()

    def _catch_up(self) -> None:
        """Hold the zeros, and make the last choice of masks that has fallen due."""
        model = self.model  # on JAX, this is what hands the variables their values
        self._targets = self._targets or self._find_targets(model)
        steps = np.arange(self._step, int(keras.ops.convert_to_numpy(model.optimizer.iterations)))
        self._step += len(steps)
        self._apply_masks()
        due = steps[masks.due(host, self.prune, steps)]
        if len(due):
            self._choose(int(due[-1]))
            self._apply_masks()

    def _find_targets(self, model: Any) -> list[_Target]:
        variables = [v for v in model.trainable_variables if is_trained(v)]
        parameters = describe_all(variables, self._hints)
        rows = zip(parameters, variables, select_pruned(self.prune, parameters), strict=True)
        return [_Target(p, v, keras.ops.ones(p.shape, "bool")) for p, v, pruned in rows if pruned]

    def _choose(self, step: int) -> None:
        weights = [keras.ops.convert_to_numpy(target.variable) for target in self._targets]
        layouts = [target.parameter.layout for target in self._targets]
        chosen = masks.choose(host, self.prune, step, weights, layouts)
        self._targets = [
            target._replace(mask=keras.ops.convert_to_tensor(np.ascontiguousarray(mask)))
            for target, mask in zip(self._targets, chosen, strict=True)
        ]

    def _apply_masks(self) -> None:
        for _, variable, mask in self._targets:
            variable.assign(backend.xp.where(mask, variable.value, 0.0))

    def _pruned(self) -> dict[str, tuple[Variable, np.ndarray]]:
        """Each pruned variable and its mask, by name."""
        as_numpy = keras.ops.convert_to_numpy
        return {t.parameter.name: (t.variable, as_numpy(t.mask)) for t in self._targets}
