"""A pytree of parameters as the engine sees it: named leaves, in the order of the state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax

from talweg.engine.parameters import Hints
from talweg.engine.plan import Plan
from talweg.jax._names import name_of, place
from talweg.jax._parameters import in_order_of_layers, parameters_of
from talweg.ops import Array
from talweg.recipe import Recipe

PyTree: TypeAlias = Any


class Leaves:
    """The arrays of a tree. Other trees of its structure are flattened in the same order."""

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        names = [name_of(path) for path, _ in pairs]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{count} parameters have the name {name!r}; rename one")
        self._order = sorted(range(len(names)), key=lambda i: place(names[i]))
        self.names = [names[i] for i in self._order]
        self.arrays = [pairs[i][1] for i in self._order]

    @property
    def is_placeholder(self) -> bool:
        """Whether this is the leafless tree that `optax.tree.map_params` passes to `init`."""
        return "Placeholder" in type(self._tree).__name__ and not self.arrays

    def gradients(self, tree: PyTree) -> list[Array]:
        """The gradient of each leaf, or None where it has none."""
        try:
            flat = self._structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"the gradients differ in structure from params: {error}") from None
        grads = [flat[i].todense() if hasattr(flat[i], "todense") else flat[i] for i in self._order]
        for name, param, grad in zip(self.names, self.arrays, grads, strict=True):
            if grad is not None and grad.shape != param.shape:
                raise ValueError(f"{name} has shape {param.shape}, and its gradient {grad.shape}")
        return grads

    def unflatten(self, arrays: Sequence[Array]) -> PyTree:
        placed = dict(zip(self._order, arrays, strict=True))
        return self._structure.unflatten(placed[i] for i in range(len(placed)))

    def plan(self, recipe: Recipe, hints: Hints) -> Plan:
        """The plan for these leaves, with its entries in the order of `names`.

        They are routed in the model's own order first, since `layer_decay` follows that.
        """
        parameters = parameters_of(self._tree, hints)
        if recipe.layer_decay is not None:
            parameters = in_order_of_layers(self._tree, parameters)
        plan = Plan.make(recipe, parameters)
        entries = {entry.name: entry for entry in plan.entries}
        return replace(plan, entries=[entries[name] for name in self.names])
