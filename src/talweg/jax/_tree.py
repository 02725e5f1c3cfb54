"""A pytree of parameters as the engine sees it: named leaves, from the input to the output."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from talweg.engine.parameters import Hints, Parameter, complete, describe
from talweg.engine.plan import Plan
from talweg.ops import Array
from talweg.recipe import Recipe

PyTree: TypeAlias = Any

_FIRST = re.compile(r"(^|_)(in|input|stem)(_|$)", re.IGNORECASE)
_LAST = re.compile(r"(^|_)(out|output|final|readout)(_|$)", re.IGNORECASE)


class Leaves:
    """The arrays of a tree. Other trees of its structure are flattened in the same order."""

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        names = [name_of(path) for path, _ in pairs]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{count} parameters have the name {name!r}; rename one")
        self._order = sorted(range(len(names)), key=lambda i: _place(names[i]))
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
        described = [
            describe([name], jnp.shape(x), str(jnp.result_type(x)), channels_last=True)
            for name, x in zip(self.names, self.arrays, strict=True)
        ]
        heads = self._heads(described)
        parameters = [
            replace(p, role="hidden") if p.role == "head" and p.name not in heads else p
            for p in complete(described, hints)
        ]
        return Plan.make(recipe, parameters)

    def _heads(self, described: list[Parameter]) -> set[str]:
        """The heads of the whole model: the last layer that `optax.masked` shows may not be one."""
        pairs = jax.tree.leaves_with_path(self._tree, is_leaf=_is_masked)
        masked = [
            describe([name_of(path)], (2, 2), "float32", channels_last=True)
            for path, x in pairs
            if _is_masked(x)
        ]
        whole = sorted(described + masked, key=lambda parameter: _place(parameter.name))
        return {p.name for p in complete(whole, None) if p.role == "head"}


def _is_masked(x: object) -> bool:
    return isinstance(x, optax.MaskedNode)


def name_of(path: tuple[Any, ...]) -> str:
    """The keys joined by "/", without the `value` of the box that Flax may keep an array in."""
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/") or "params"


def in_order(names: Iterable[str]) -> list[str]:
    """These names in the order of the engine's entries."""
    return sorted(names, key=_place)


def _place(name: str) -> tuple[Any, ...]:
    """Dicts forget their order, so guess it: nested blocks first, and "layer2" before "layer10".

    The counts are saved in this order, so it is part of the format.
    """
    path = name.split("/")
    layer = path[-2] if len(path) > 1 else name
    stage = bool(_LAST.search(layer)) - bool(_FIRST.search(layer))
    words = [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))]
    return -len(path), stage, words, name
