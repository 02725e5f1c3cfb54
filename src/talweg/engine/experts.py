"""Finds a model's mixtures of experts: their routers, and the tensors that fuse their experts.

A router has one output for each expert, and its inputs are the experts' own. So the experts show
which layer is the router, and the router which way round the experts are stored.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from talweg.engine.names import Name, Path, word
from talweg.engine.roles import IN_ROUTER, ROUTER, is_expert
from talweg.layout import Layout

if TYPE_CHECKING:
    from talweg.engine.parameters import Parameter

FUSED = "it holds a matrix for each expert"
ROUTES = "it has an output for each of the experts beside it"

_GATE = re.compile(r"(^|_)(gate|gating|router|routing|wg)(_(net\w*|layer|linear|weights?))?$")
_DOWN = re.compile(r"down|(^|_)(out|output|wo|c_proj)(_|$)|2$")
_NUMBER = re.compile(r"(?:^|_)(\d+)$")
_BIAS = re.compile(r"b|b_\w+|\w+_b")

Revisions = Iterator[tuple[int, "Parameter"]]


def revisions(parameters: Sequence["Parameter"]) -> Revisions:
    """Each parameter that turns out to be a router, fused experts or their biases, by its index."""
    matrices = {i: x for i, x in enumerate(parameters) if len(x.shape) > 1 and not x.place.adapter}
    counts, routers = _counts(list(matrices.values())), dict[Path, tuple[int, int]]()
    sizes = {i: size for i, x in matrices.items() if (size := _routing(x, counts))}
    homes = {_home(matrices[i].place) for i in sizes if _is_gate(matrices[i].place)}
    served = homes | {home[:-1] for home in homes}
    for index, size in sizes.items():
        matrix, home = matrices[index], _home(matrices[index].place)
        # Its size alone makes a layer the router only where none is named like one.
        if _is_gate(matrix.place) or home not in served:
            routers[home] = max(size, routers.get(home, size))
            if matrix.role == "hidden":
                yield index, replace(matrix, role="head", reason=ROUTES)
    modules: dict[Path, dict[int, Parameter]] = defaultdict(dict)
    for index, matrix in matrices.items():
        layer = matrix.place.layer
        if len(matrix.shape) == 3 or not matrix.place.weight:
            modules[layer[:-2] if layer[-1] == "bias" else layer[:-1]][index] = matrix
    for path, members in modules.items():
        router = next((routers[x] for x in (path, path[:-1], path[:-2]) if x in routers), None)
        yield from _batches(members, router)
        if router and "experts" in path[-2:] and not path[-1][-1].isdigit():
            yield from _flattened(members, *router)


def _counts(matrices: Sequence["Parameter"]) -> dict[Path, dict[int, bool]]:
    """For each module, how many experts it may have, and whether they are known to be experts."""
    counts: dict[Path, dict[int, bool]] = defaultdict(dict)
    for matrix in matrices:
        layer = matrix.place.layer
        if len(matrix.shape) == 3 and (matrix.doubt or matrix.layout.axes[0] == "b"):
            named = is_expert(matrix.place) or matrix.doubt == "orientation"
            for module in (layer[:-1], layer[:-2]):
                counts[module][matrix.shape[0]] = named
    lengths: dict[tuple[Path, str], int] = defaultdict(int)
    for layer in {x.place.layer[:end] for x in matrices for end in (None, -1, -2)}:
        if layer and (number := _NUMBER.search(layer[-1])):
            in_list = not word(layer[-1]) or layer[-2:-1] == ("experts",)
            module = layer[:-1] if in_list else layer
            key = module[:-1], word(module[-1]) if module else ""
            lengths[key] = max(lengths[key], int(number[1]) + 1)
    for (module, kind), length in lengths.items():
        if kind and length > 1:
            counts[module][length] = counts[module].get(length) or "expert" in kind
    return counts


def _home(name: Name) -> Path:
    """The path of the module that would hold the experts, if this layer were their router."""
    return name.layer[:-2] if _GATE.search(name.parent) else name.layer[:-1]


def _routing(matrix: "Parameter", counts: dict[Path, dict[int, bool]]) -> tuple[int, int] | None:
    """The number of experts and their width, if this is a router.

    "gate" also names a gated unit's first layer, so that name is not enough.
    """
    name, beside = matrix.place, counts.get(_home(matrix.place), {})
    is_gate = _is_gate(name)
    is_router = matrix.reason in (ROUTER, IN_ROUTER) or (is_gate and matrix.role == "head")
    if len(matrix.shape) > 2 or matrix.role in ("vector", "embedding") or not (is_router or beside):
        return None
    _, outputs, inputs = matrix.layout.dims
    if not name.weight and inputs in beside and outputs not in beside:
        outputs, inputs = inputs, outputs  # a bare matrix may be stored either way round
    if is_router or (is_gate and beside.get(outputs)):
        return outputs, inputs
    if is_gate:  # it may have a few more outputs, for shared experts, or only one
        fits = outputs in beside or any(x and outputs < 2 * count for count, x in beside.items())
    else:
        fits = bool(name.weight and beside.get(outputs)) and not is_expert(name)
    return (outputs, inputs) if fits and outputs < inputs else None


def _is_gate(name: Name) -> bool:
    return bool(_GATE.search(name.own) or _GATE.search(name.parent))


def _batches(members: dict[int, "Parameter"], router: tuple[int, int] | None) -> Revisions:
    """The tensors of one module that its router or its biases show to be batches of matrices."""
    tensors = {i: x for i, x in members.items() if len(x.shape) == 3 and x.role == "hidden"}
    biases = {
        i: x
        for i, x in members.items()
        if (x.shape[1:-1] in ((), (1,)) and ("bias" in x.place.own or _BIAS.fullmatch(x.place.own)))
        and any(x.shape[0] == y.shape[0] and x.shape[-1] in y.shape[1:] for y in tensors.values())
    }
    for index, bias in biases.items():
        if bias.role == "hidden":
            yield index, replace(bias, role="vector", reason="it is a batch of biases", doubt=None)
    tensors = {i: x for i, x in tensors.items() if i not in biases and x.place.weight != "kernel"}
    sizes = {bias.shape[0] for bias in biases.values()} | ({router[0]} if router else set())
    has_company = router or len(tensors) > 1  # a name alone is not enough
    batches = {
        i: x
        for i, x in tensors.items()
        if x.doubt in ("layout", "orientation")
        and (x.shape[0] in sizes or (has_company and is_expert(x.place)))
    }
    axes = _orientation(list(batches.values()), list(biases.values()), router and router[1])
    for index, batch in batches.items():
        guess = "boi" if batch.layout.axes.index("o") < batch.layout.axes.index("i") else "bio"
        layout = Layout(batch.shape, axes or guess)
        reason = FUSED if router or is_expert(batch.place) else "it is a batch of matrices"
        batch = replace(batch, layout=layout, reason=reason, doubt=None)
        yield index, batch if axes else replace(batch, doubt="orientation")


def _orientation(
    batches: Sequence["Parameter"], biases: Sequence["Parameter"], width: int | None
) -> str | None:
    """Whether a module stores its experts as "boi" or as "bio", or None if nothing shows it.

    All its experts lie the same way round, so one tensor that is not square settles it.
    """
    if len(batches) == 2:  # a fused gate and up projection has twice the down projection's inputs
        down, up = sorted((x.shape[1:] for x in batches), key=math.prod)
        if up in ((2 * down[1], down[0]), (down[1], 2 * down[0])):
            return "boi" if up[1] == down[0] else "bio"
    for position, batch in enumerate(batches):
        _, rows, columns = batch.shape
        stem = _stem(batch.place)
        outputs = next((x.shape[-1] for x in biases if _stem(x.place) == stem), None)
        if rows != columns and outputs in (rows, columns):
            return "boi" if outputs == rows else "bio"
        if rows != columns and width in (rows, columns):
            is_down = _DOWN.search(batch.place.layer[-1]) and (position or len(batches) > 1)
            return "boi" if (width == rows) == bool(is_down) else "bio"
    return None


def _stem(name: Name) -> str:
    """What a weight and its bias have in common: "1" for "w1" and "b1"."""
    last = name.layer[-2] if name.layer[-1] == "bias" and name.layer[1:] else name.layer[-1]
    return re.sub(r"^(weight|bias|w|b)(_|(?=\d))|_(weight|bias|w|b)$", "", last)


def _flattened(members: dict[int, "Parameter"], count: int, width: int) -> Revisions:
    """Find the matrices that hold all experts one below the other, as DBRX's do, and cut them."""
    for index, matrix in members.items():
        rows, remainder = divmod(matrix.shape[0], count)
        fits = matrix.shape[1:] == (width,) and rows > 1 and not remainder
        if fits and matrix.role == "hidden" and matrix.layout.axes == "oi":
            layout = replace(matrix.layout, parts=(rows,) * count)
            yield index, replace(matrix, layout=layout, reason=FUSED)
