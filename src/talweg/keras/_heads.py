"""Finds the heads of a functional or Sequential model by walking back from its outputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from talweg.keras import _hooks
from talweg.keras._layers import NORMS, Known, all_layers
from talweg.keras._parameters import Variable

Node = Any
"""One call of a layer or an operation in a model's graph."""


class _Source(NamedTuple):
    """One result of one call in the graph, and whether a norm lies between it and the output."""

    node: Node
    result: int
    normed: bool


def has_graph(layer: keras.Layer) -> bool:
    """A Sequential model has none before it is built, or if it cannot infer its shapes."""
    return isinstance(layer, keras.Function | keras.Sequential) and hasattr(layer, "outputs")


@dataclass(frozen=True)
class HeadFinder:
    """Finds the kernels that give a model's outputs.

    `matrices` holds the `id` of each weight that is no vector, and what is known of it.
    """

    matrices: Mapping[int, Known | None]

    def heads(self, model: keras.Layer) -> list[Variable]:
        """The kernels that give the outputs. A model that has no others has no head."""
        if not has_graph(model):  # it may only wrap some that have, to train them in its own way
            parts = [x for x in getattr(model, "layers", ()) if self._matrices_of(x)]
            return self.heads(parts[-1]) if parts and all(map(has_graph, parts)) else []
        found = {id(x): x for output in model.outputs for x in self._behind(output, False)}
        return list(found.values()) if len(found) < len(self.matrices) else []

    def _behind(self, output: keras.KerasTensor, normed: bool) -> Iterator[Variable]:
        sources = self._sources(output, normed)
        earlier = _ancestors(source.node for source in sources)
        if any(source.node in earlier for source in sources):
            return  # a residual stream, to which the last layer only adds
        for node, result, normed in sources:
            if has_graph(node.operation):
                yield from self._behind(node.operation.outputs[result], normed)
            elif self._is_head(node.operation, normed, earlier):
                yield self._matrices_of(node.operation)[-1]

    def _sources(self, output: keras.KerasTensor, normed: bool) -> set[_Source]:
        """The last calls with a matrix, behind any activations, pooling, norms and joins."""
        seen, found, waiting = set(), set(), [_source(output, normed)]
        while waiting:
            if (source := waiting.pop()) in seen:
                continue
            seen.add(source)
            operation = source.node.operation
            if self._matrices_of(operation):
                found.add(source)
            else:
                normed = source.normed or _has_norm(operation)
                waiting += [_source(x, normed) for x in source.node.input_tensors]
        return found

    def _is_head(self, layer: keras.Layer, normed: bool, earlier: set[Node]) -> bool:
        """Whether the last matrix of this layer, which feeds an output, is a head."""
        *others, last = self._matrices_of(layer)
        is_block = bool(others) and len(all_layers(layer)) > 1
        if is_block and any(type(node.operation) is type(layer) for node in earlier):
            return False
        known = self.matrices[id(last)]
        if known is None:
            return len(last.shape) == 2
        # A convolution before a norm is how a backbone ends, and gives features.
        return known.role is None and not (known.convolves and (normed or _has_norm(layer)))

    def _matrices_of(self, operation: keras.Operation) -> list[Variable]:
        return [x for x in getattr(operation, "weights", ()) if id(x) in self.matrices]


def _source(tensor: keras.KerasTensor, normed: bool) -> _Source:
    operation, call, result = _hooks.attribute(tensor, "_keras_history")
    return _Source(_hooks.attribute(operation, "_inbound_nodes")[call], result, normed)


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        parents = set(waiting.pop().parent_nodes) - found
        found |= parents
        waiting += parents
    return found


def _has_norm(operation: keras.Operation) -> bool:
    inside = all_layers(operation) if isinstance(operation, keras.Layer) else []
    return any(isinstance(layer, NORMS) for layer in inside)
