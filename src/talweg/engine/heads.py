"""Finds the output layers that are not named like a head themselves.

There is no forward pass to follow, so a layer is taken to feed another if it has as many outputs
as the other has inputs.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from talweg.engine.experts import ROUTES
from talweg.engine.names import Path, any_of, parse, word
from talweg.engine.roles import IN_ROUTER
from talweg.pruning.patterns import channels

if TYPE_CHECKING:
    from talweg.engine.parameters import Parameter

Layers: TypeAlias = dict[int, "Parameter"]

_HEAD = re.compile(
    r"(?!pre_|conv_head|multi_head)(\w+_)?(heads?|classifiers?|predictions|predictor|router(_mlp)?)"
    r"|actor|critic|cls|score|qa_outputs|\w*(class|box)_embed|logit_fc"
)
_ATTENTION = any_of("attn|attention|query|key|qkv|[qkv]_proj")
_ROUTER = any_of("router|gate|gating")
_TOWER = re.compile(r"(text|visual|vision|image|audio)_proj(ection)?")
_INNER = any_of("attn|attention|mlp|ffn|ff|feed_forward|experts?")
_BLOCKS = re.compile(r"(\w+_)?(layers?|blocks?)|h|stages")
_OUTPUT = re.compile(
    any_of(r"out|outputs?|final|readout|logits?|scores?|pred\w*|ctc|heads?|classifier").pattern
    + r"|^(decoder|seq_relationship)$"
)
_OUTPUT_CONVOLUTION = re.compile(r"conv_(out|last)|(out|output|final|last)_?conv|outc|final")


def revisions(parameters: Sequence["Parameter"]) -> Iterator[tuple[int, "Parameter"]]:
    """Each hidden layer that turns out to be a head, by its index."""
    layers = {i: x for i, x in enumerate(parameters) if _is_layer(x)}
    tied, modules = _tied_heads(parameters), _head_modules(layers)
    found = dict.fromkeys(_unfed(layers), "it is an output that no other layer takes")
    images = dict.fromkeys(_output_convolutions(layers), "it is named like the output")
    following = dict(zip(layers, list(layers.values())[1:], strict=False))
    for path, members in modules.items():
        if not any(x[: len(path)] == path for x in tied):
            outputs = _outputs_of(members, path, following.get(max(members)))
            found |= dict.fromkeys(outputs, "it is the output of a head")
    if not tied and not images and not any(map(_is_head, parameters)):
        last = _last(parameters, layers)
        if not any(last in x and x.keys() & found for x in modules.values()) and last is not None:
            found[last] = "it is the last layer"
    found = (
        dict.fromkeys(_beside_the_last(layers, found), "it is beside the last layer")
        | found
        | images
    )
    for index, reason in found.items():
        if parameters[index].role == "hidden":
            yield index, replace(parameters[index], role="head", reason=reason, doubt=None)


def _is_layer(parameter: "Parameter") -> bool:
    """A convolution from many channels to one is a layer, though it has a vector's shape."""
    name = parameter.place
    if parameter.role == "vector":
        return bool(name.weight) and len(parameter.shape) > 2 and _sizes(parameter)[1] > 1
    return not name.adapter and bool(name.weight or "b" in parameter.layout.axes)


def _is_head(parameter: "Parameter") -> bool:
    """Whether it is an output of the model, which a router is not."""
    name = parameter.place
    return (
        parameter.role == "head"
        and parameter.reason not in (ROUTES, IN_ROUTER)
        and not _ROUTER.search(f"{name.parent}.{name.own}")
    )


def _tied_heads(parameters: Sequence["Parameter"]) -> list[Path]:
    """The paths of the layers that share an embedding's weight.

    A list of parameters has that weight only once, so such a layer may show only by a lone bias
    with the size of the vocabulary.
    """
    tables = [x for x in parameters if x.role == "embedding"]
    tied = [parse(name).layer for x in tables for name in x.names[1:]]
    sizes = {x.shape[:1] for x in tables}
    biases = [x.path[:-1] for x in parameters if x.shape in sizes and x.place.own == "bias"]
    members = Counter(x.path[:-1] for x in parameters) if biases else Counter()
    layers = {x.place.layer for x in parameters}
    return tied + [x for x in biases if x and members[x] == 1 and x not in layers]


def _head_modules(layers: Layers) -> dict[Path, Layers]:
    """The layers of each module that is named like a head, or is in a list that is."""
    owners = {x: _head_module(x) for x in {layer.place.layer[:-1] for layer in layers.values()}}
    modules: dict[Path, Layers] = defaultdict(dict)
    for index, layer in layers.items():
        path = layer.place.layer
        if owner := owners[path[:-1]]:
            is_list = word(owner[-1]).endswith(("heads", "classifiers"))
            modules[path[: len(owner) + is_list]][index] = layer
    # A head that ends in another has no output of its own.
    ends = {path: max(members) for path, members in modules.items()}
    outer = {x[:i] for x in ends for i in range(len(x)) if ends.get(x[:i], ends[x]) < ends[x]}
    return {path: members for path, members in modules.items() if path not in outer}


def _head_module(path: Path) -> Path:
    for end in range(len(path), 0, -1):
        if _HEAD.fullmatch(word(path[end - 1])):
            of_attention = "head" in word(path[end - 1]) and _ATTENTION.search(_words(path[:end]))
            return () if of_attention else path[:end]
    return ()


def _outputs_of(members: Layers, module: Path, following: "Parameter | None") -> list[int]:
    """The output layers of a head module: those that feed no later layer in it.

    A square layer is taken for a transform inside the head, and not for an output.
    """
    inside = {i: x.place.layer[len(module) :] for i, x in members.items()}
    if any(x.role == "head" or _ATTENTION.search(_words(inside[i])) for i, x in members.items()):
        return []
    last, outputs, taken = max(members), [], set[float]()
    if following and following.role != "embedding" and len(members[last].shape) > 2:
        taken.add(_sizes(following)[1])  # convolutional nets also call a stem or a neck "head"
    for index, layer in reversed(members.items()):
        size, inputs = _sizes(layer)
        is_dense = len(layer.shape) == 2 and not _in_block(inside[index][:-1])
        is_last = layer.shape == members[last].shape
        feeds = size in taken or size / 2 in taken  # a gated unit passes on half
        if not inside[index] or ((is_dense or is_last) and size != inputs and not feeds):
            outputs.append(index)
        taken.add(inputs)
    return outputs


def _unfed(layers: Layers) -> Iterator[int]:
    """Dense layers outside the blocks that feed no other, and have an output's name or size."""
    taken = {_sizes(x)[1] for x in layers.values() if x.role != "embedding"}
    tables = [x.shape[0] for x in layers.values() if x.role == "embedding" and len(x.shape) == 2]
    vocabulary = max(tables, default=0) * (not any(map(_is_head, layers.values())))
    for index, layer in layers.items():
        name, size = layer.place, layer.layout.dims[1]
        if len(layer.shape) == 2 and size not in taken and not _INNER.search(name.parent):
            is_output = size in (1, vocabulary) or _OUTPUT.search(name.own)
            if is_output and not _in_block(name.layer[:-1]):
                yield index


def _output_convolutions(layers: Layers) -> Iterator[int]:
    """The convolutions outside the blocks that are named like an output and narrow the channels.

    A U-Net or a decoder ends in one, which gives the image.
    """
    for index, layer in layers.items():
        name, (outputs, inputs) = layer.place, _sizes(layer)
        own = name.parent if name.own in ("", "conv") else name.own
        named = _OUTPUT_CONVOLUTION.fullmatch(own) and not _in_block(name.layer[:-1])
        if named and len(layer.shape) > 2 and "k" in layer.layout.axes and outputs < inputs:
            yield index


def _last(parameters: Sequence["Parameter"], layers: Layers) -> int | None:
    """The last layer, if it is dense, follows another, and does not end a block."""
    trunk = {i: x for i, x in layers.items() if x.role != "embedding"}
    if not trunk or sum(x.role != "vector" for x in parameters) < 2:
        return None
    index, last = trunk.popitem()
    path = last.place.layer
    in_block = _in_block(path[:-2]) or "experts" in path or last.place.own.endswith("_transform")
    if len(last.shape) != 2 or in_block or any(_twins(last, x) for x in trunk.values()):
        return None
    # Flax numbers `Dense(10)(Dense(16)(x))` from the outside in, but the sizes show the chain.
    sizes = {i: _sizes(x) for i, x in trunk.items() if x.place.layer[:-1] == path[:-1]}
    taken = {inputs for _, inputs in (*sizes.values(), _sizes(last))}
    ends = [
        i for i, (outputs, _) in sizes.items() if outputs not in taken and len(layers[i].shape) == 2
    ]
    is_inner = path[-1].startswith("Dense_") and _sizes(last)[0] in taken
    return ends[0] if is_inner and len(ends) == 1 else index


def _beside_the_last(layers: Layers, heads: dict[int, str]) -> list[int]:
    """Layers that end a model side by side.

    A policy and a value are narrow layers on one trunk. CLIP projects two trunks into one space.
    """
    order = list(reversed(layers))
    if not order or not (order[0] in heads or _is_head(layers[order[0]])):
        return []
    last = layers[order[0]]
    module, (outputs, width) = last.place.layer[:-1], _sizes(last)
    towers = [i for i in order[:2] if _TOWER.fullmatch(layers[i].place.own)]
    if len(towers) == 2 and _sizes(layers[towers[1]])[0] == outputs:
        return towers
    for count, index in enumerate(order):
        layer, (size, inputs) = layers[index], _sizes(layers[index])
        is_sibling = len(layer.shape) == 2 and layer.place.layer[:-1] == module and layer.place.own
        if not (is_sibling and size < inputs == width):
            return order[:count] if size == width else []
    return []


def _in_block(path: Path) -> bool:
    """Whether the path goes through something like "layers.3" or "block_3"."""
    pairs = itertools.pairwise(("", *path))
    return any(x[-1:].isdigit() and _BLOCKS.fullmatch(word(x) or word(up)) for up, x in pairs)


def _twins(a: "Parameter", b: "Parameter") -> bool:
    """Whether two weights have the same place in two numbered blocks."""
    first, second = a.place.layer, b.place.layer
    alike = a.shape == b.shape and first[-1] == second[-1]
    return alike and len({re.sub(r"_?\d+", "", ".".join(x[:-1])) for x in (first, second)}) == 1


def _sizes(layer: "Parameter") -> tuple[int, int]:
    """A layer's number of outputs, and its number of inputs without the spatial axes."""
    return layer.layout.dims[1], channels(layer.layout)


def _words(path: Path) -> str:
    return ".".join(map(word, path))
