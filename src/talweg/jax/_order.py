"""The order of a model's layers, which a dict of parameters forgets."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from talweg._warnings import warn
from talweg.engine.depth import families
from talweg.engine.parameters import Parameter, listed
from talweg.jax._names import place


def guessed_place(name: str) -> tuple[Any, ...]:
    """A key that sorts names as `place` does, but with a decoder after its encoder."""
    return place(re.sub(r"([Dd])ecoder", lambda x: "e~" if x[1] == "d" else "E~", name))


def with_vectors_beside_their_layers(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Put "LayerNorm_1" after "Dense_1", and "b1" after "w1", where there is one for each layer."""
    layers, vectors = _families(parameters)
    places: dict[int, float] = {}
    for blocks in vectors:
        for others in (x for x in layers if len(x) - len(blocks) in (0, 1)):
            for block, layer in zip(blocks, others, strict=False):
                places |= {index: places.get(index, max(layer) + 0.5) for index in block}
    order = sorted(range(len(parameters)), key=lambda index: places.get(index, index))
    return [parameters[index] for index in order]


def warn_of_unclear_order(parameters: Sequence[Parameter]) -> None:
    """Warn if the order of the layers, which `layer_decay` needs, can only be guessed.

    Flax numbers each class of layer by itself, which does not say how the classes alternate.
    """
    layers, vectors = _families(parameters)
    lengths = {len(blocks) - spare for blocks in layers for spare in (0, 1)}
    unclear = layers + [blocks for blocks in vectors if len(blocks) not in lengths]
    firsts = [parameters[blocks[0][0]] for blocks in unclear]
    if len({guessed_place(x.name) != place(x.name) for x in firsts}) < len(firsts):
        warn(
            f"layer_decay can only guess the order of {listed([x.name for x in firsts])} and the "
            "layers that are numbered after each. Check the rates in explain(). If they are wrong, "
            "put each layer into one numbered module, or give it an lr_scale in overrides"
        )


def _families(parameters: Sequence[Parameter]) -> tuple[list[list[list[int]]], ...]:
    """The families that have hidden weights, and those that have only vectors."""
    found: dict[frozenset[str], list[list[list[int]]]] = defaultdict(list)
    for blocks in families(parameters):
        roles = {parameters[index].role for block in blocks for index in block}
        found[frozenset({"hidden"} & roles or roles)].append(blocks)
    return found[frozenset({"hidden"})], found[frozenset({"vector"})]
