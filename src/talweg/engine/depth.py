"""How far below a model's last layer each parameter is, for layer-wise decay of the rate.

As in BEiT's fine-tuning (Bao et al., arXiv 2106.08254), a layer is one of the model's numbered
blocks. All that comes before them is one more layer, and so is all that comes after.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from talweg.engine.names import Path
from talweg.engine.parameters import Parameter

_FIRST, _LAST = ("<first>",), ("<last>",)
_NUMBER = re.compile(r"_?\d+$")
_LISTS = re.compile(r"layers|\w*blocks|stages|h|\d+")  # whose numbered members are layers too
_INPUT = re.compile(r"embed|stem|token|(^|_)(in|input|pos)(_|$)", re.IGNORECASE)
_OUTPUT = re.compile(r"^final|^(project|proj|ln)_out$|^(norm|ln_f|norm_f|ln_post)$")


def depths(parameters: Sequence[Parameter]) -> list[int]:
    """Each parameter's depth: 0 in the last layer, 1 in the one below it, and so on.

    The parameters must be listed from the model's input to its output.
    """
    blocks = _blocks([_path(parameter) for parameter in parameters])
    for parameter, block in zip(parameters, blocks, strict=True):
        _check(parameter, block)
    ranks = _by_number(blocks)
    found = _depths([parameters[i] for i in ranks], [blocks[i] for i in ranks])
    return [depth for _, depth in sorted(zip(ranks, found, strict=True))]


def families(parameters: Sequence[Parameter]) -> list[list[list[int]]]:
    """The blocks that are numbered together, each as the indices of its parameters."""
    found: dict[Path, dict[Path, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, block in enumerate(_blocks([_path(parameter) for parameter in parameters])):
        if block:
            found[_family(block)][block].append(index)
    return [list(blocks.values()) for blocks in found.values()]


def _family(block: Path) -> Path:
    return tuple(_NUMBER.sub("", name) for name in block)


def _by_number(blocks: Sequence[Path]) -> list[int]:
    """An order of the parameters in which the blocks of each family come by their numbers.

    Groups may bring the layers in any order, as when they are thawed from the top down. A family's
    parameters only swap places among themselves.
    """
    places: dict[Path, list[int]] = defaultdict(list)
    for index, block in enumerate(blocks):
        places[_family(block)].append(index)
    order = list(range(len(blocks)))
    for indices in places.values():
        numbers = {i: [int(x) for x in re.findall(r"\d+", ".".join(blocks[i]))] for i in indices}
        for place, index in zip(indices, sorted(indices, key=numbers.__getitem__), strict=True):
            order[place] = index
    return order


def _depths(parameters: Sequence[Parameter], blocks: Sequence[Path]) -> list[int]:
    modules = list(map(_module, parameters))
    if all(block in ((), module) for block, module in zip(blocks, modules, strict=True)):
        blocks = modules  # a plain chain, in which each module is a layer
    layers = _layers(parameters, blocks)
    order = sorted(dict.fromkeys(layers), key=lambda x: (x == _LAST) - (x == _FIRST))
    below = {layer: depth for depth, layer in enumerate(reversed(order))}
    return [below[layer] for layer in layers]


def _path(parameter: Parameter) -> Path:
    """The parameter's path. An adapter or a parametrisation gets that of the weight it serves."""
    name = parameter.place
    return (*name.layer, name.weight) if name.weight else name.layer


def _module(parameter: Parameter) -> Path:
    path = _path(parameter)
    return path[:-1] or path


def _layers(parameters: Sequence[Parameter], blocks: Sequence[Path]) -> list[Path]:
    """The layer that each parameter belongs to.

    A module that has only vectors, such as a norm, joins the layer before it.
    """
    modules = [block or _module(p) for p, block in zip(parameters, blocks, strict=True)]
    roles: dict[Path, set[str]] = defaultdict(set)
    for parameter, module in zip(parameters, modules, strict=True):
        roles[module] |= {parameter.role} - {"vector"}
    inside = [i for i, block in enumerate(blocks) if block and "hidden" in roles[block]] or [0]
    layers: list[Path] = []
    for index, (module, block) in enumerate(zip(modules, blocks, strict=True)):
        if "hidden" not in roles[module] and roles[module]:
            layers.append(_LAST if "head" in roles[module] else _FIRST)
        elif not block and index < inside[0] and _is_output(module):  # whatever its place says
            layers.append(_LAST)
        elif not block and (index < inside[0] or any(map(_INPUT.search, module))):
            layers.append(_FIRST)
        elif not block and index > inside[-1]:
            layers.append(_LAST)
        else:
            layers.append(module if roles[module] else (layers or [_FIRST])[-1])
    return layers


def _is_output(module: Path) -> bool:
    return bool(_OUTPUT.search(module[-1])) and not any(map(_INPUT.search, module))


def _blocks(paths: Sequence[Path]) -> list[Path]:
    """For each path, its part up to the number of its block, or () if it is in none."""
    siblings: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        for i, name in enumerate(path):
            siblings[(*path[:i], _NUMBER.sub("", name))].add(name)

    def is_numbered(path: Path, i: int) -> bool:
        """Whether this part of the path is a number, or has siblings that differ only in one.

        So the 2 of "gpt2" numbers no block, and Keras' "dense" beside "dense_1" is a block.
        """
        return path[i].isdigit() or len(siblings[(*path[:i], _NUMBER.sub("", path[i]))]) > 1

    def block(path: Path) -> Path:
        numbered = [i for i in range(len(path)) if is_numbered(path, i)]
        end = numbered[0] if numbered else -1
        for i in numbered[1:]:
            if path[i].isdigit() and (i == end + 1 or _LISTS.fullmatch(path[i - 1])):
                end = i
        return path[: end + 1]

    blocks = list(map(block, paths))
    if any(x and x[-1].isdigit() and x[1:] for x in blocks):
        # Beside a list of blocks, a lone "conv2" or "linear_1" is part of a stem or of a head.
        lone = {x for x in blocks if x and not any(map(str.isdigit, x))}
        lone -= {x for x, path in zip(blocks, paths, strict=True) if len(path) > len(x) + 1}
        return [() if x in lone else x for x in blocks]
    return blocks


def _check(parameter: Parameter, block: Path) -> None:
    if parameter.doubt == "role":
        raise ValueError(
            "layer_decay finds the layers by their names, and these parameters have none: give the "
            "optimiser the model, or its named parameters"
        )
    if parameter.stacked_in is not None and not 0 < len(block) <= parameter.stacked_in:
        raise ValueError(
            f"layer_decay needs a tensor for each layer, but {parameter.name} {parameter.shape} "
            "stacks several, as nn.scan does"
        )
