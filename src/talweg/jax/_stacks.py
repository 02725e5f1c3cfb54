"""Finds the axes along which `scan` and `vmap` have stacked layers, from shapes and names.

Stacking gives every array of a module one more axis, of one size and in one place. A convolution's
window can do the same by chance, so a module counts as stacked only if something in it shows that.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from talweg.layout import Shape

_WEIGHT = re.compile(r"(^|_)(w|weights?|kernel)(?=\d*($|_))", re.IGNORECASE)
_BIAS = re.compile(r"(^|_)(b|bias)(?=\d*($|_))")
_NORM = re.compile(r"(.*_)?(scale|offset|gamma|beta|ln_?\w?|\w*norm_?\d*)(_[gw])?", re.IGNORECASE)
_DENSE = re.compile(r"Dense_\d+|linear_?\d*")
_CONVOLUTION = re.compile(r"conv", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|(^|[_/])moe", re.IGNORECASE)
_INTO_HEADS = re.compile(r"w?_?(q|k|v|kv|qkv|query|key|value)(_proj|_einsum)?")
_ATTENTION = ("query", "key", "value", "out", "attention_output")
_LIFTED = re.compile(r"(?:Scan|Vmap)(?=[A-Z_])|layer_stack")  # in names that Flax and Haiku give
_STACK = re.compile(r"(.*_)?(layers|blocks|experts|stack|stacked|scan|scanned)(_[a-z]+)?")
_STACK_LABEL = re.compile(r"(.*_)?(layers?|experts?|stack|scan)")


@dataclass
class Tensor:
    """An array of a model, with the axes that have been found to be a batch.

    Attributes:
        rank: That of a single layer's array, if its type says.
        labels: The names of its axes, if it is in one of Flax's `Partitioned` boxes.
        stacked_in: How many keys of its path lead to the module that is stacked.
        guessed: Whether nothing but a common size speaks for the batch.
    """

    name: str
    shape: Shape
    rank: int | None = None
    labels: Sequence[object] = ()
    batch: list[int] = field(default_factory=list)
    stacked_in: int = 0
    guessed: bool = False
    bias: "Tensor | None" = None
    is_bias: bool = False

    @cached_property
    def path(self) -> list[str]:
        return self.name.split("/")

    @cached_property
    def layer(self) -> str:
        """The name of the layer that it is the weight of, or else its own."""
        is_plain = len(self.path) > 1 and _WEIGHT.fullmatch(self.path[-1])
        return self.path[-2 if is_plain else -1]

    @property
    def free(self) -> list[int]:
        """The axes that are not a batch."""
        return [axis for axis in range(len(self.shape)) if axis not in self.batch]

    @property
    def inner(self) -> Shape:
        """The shape in a single layer."""
        return tuple(self.shape[axis] for axis in self.free)

    @property
    def is_norm(self) -> bool:
        return self.path[-1] != "kernel" and bool(_NORM.fullmatch(self.layer))

    @property
    def is_expert(self) -> bool:
        return bool(_EXPERTS.search("/".join(self.path[-3:])))

    @property
    def is_weight(self) -> bool:
        """Whether it can only be a matrix or a kernel."""
        named = self.path[-1] in ("kernel", "embedding", "embeddings") or self.bias
        return bool(named or (self.path[-1] in ("w", "weight") and not self.is_norm))

    @property
    def outputs(self) -> Shape | None:
        """The sizes of its output axes, if a bias beside it shows them."""
        return _outputs(self.inner, self.bias.inner) if self.bias else None

    @property
    def has_window(self) -> bool:
        """Whether it starts as nearly all kernels of images do: 3x3, or 1x7, or 3x3x3."""
        is_regular = len(self.inner) > 3 and len(set(self.inner[:-2]) - {1}) < 2
        return is_regular and "einsum" not in self.layer.lower()

    @property
    def is_convolution(self) -> bool:
        return self.has_window or bool(_CONVOLUTION.search(self.layer))

    @property
    def is_clear(self) -> bool:
        """Whether the axes of a single layer's array are more than a guess."""
        if len(self.inner) < 3 or self.rank is not None or self.outputs or self.is_convolution:
            return True
        return len(self.inner) == 3 and (self.layer in _ATTENTION or self.inner[0] == 1)


def find_stacks(tensors: Sequence[Tensor]) -> None:
    """Give each tensor its `batch`, and each weight the `bias` beside it."""
    _pair(tensors)
    if tensors:
        _descend(tensors, 0)


def _pair(tensors: Sequence[Tensor]) -> None:
    """Match "kernel" with "bias", "w1" with "b1", and "up" with "up_bias"."""

    def stem(tensor: Tensor, word: re.Pattern[str]) -> tuple[str, ...]:
        return *tensor.path[:-1], word.sub("", tensor.path[-1])

    untyped = [x for x in tensors if x.rank is None]
    biases = {stem(x, _BIAS): x for x in untyped if _BIAS.search(x.path[-1])}
    for weight in untyped:
        bias = biases.get(stem(weight, _WEIGHT))
        if bias and any(_agree(weight.shape, bias.shape, axis) for axis in (0, 1)):
            weight.bias, bias.is_bias = bias, True


def _descend(tensors: Sequence[Tensor], seen: int) -> None:
    """Unstack the smallest module that holds these tensors, and then each of its parts."""
    levels = zip(*(x.path[:-1] for x in tensors), strict=False)
    module = [keys[0] for keys in itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)]
    _unstack(tensors, len(module), module[seen:])
    modules, bare = defaultdict(list), defaultdict(list)
    for x in tensors:
        if len(x.path) > len(module) + 1:
            modules[x.path[len(module)]].append(x)
        else:  # a plain dict may have stacked arrays beside others
            bare[x.inner[:1]].append(x)
    for part in modules.values():
        _descend(part, len(module))
    for part in bare.values():
        _unstack(part, len(module), [])


def _unstack(tensors: Sequence[Tensor], depth: int, names: Sequence[str]) -> None:
    """Take off the axes that all share as a batch. `names` are the keys that lead only to these."""
    lifts = len(_LIFTED.findall("/".join(names)))
    # A list that is called "layers" is no stack: its members are there one by one.
    keys = [*names, tensors[0].path[depth]]
    is_named = any(_STACK.fullmatch(x) and not keys[i + 1].isdigit() for i, x in enumerate(names))
    while possible := [axis for axis in (0, 1) if _may_be_batch(tensors, axis)]:
        shown = [axis for axis in possible if _is_shown(tensors, axis) or (lifts > 0 and not axis)]
        if shown:
            axis = max(shown, key=lambda x: (_is_labelled(tensors, x), _is_ring(tensors, x)))
        elif possible[0] == 0 and _is_likely(tensors, is_named, keys[-1].isdigit()):
            axis = 0
        else:
            return
        for x in tensors:
            x.stacked_in = x.stacked_in if x.batch else depth
            x.guessed |= not shown and (not is_named or x.is_convolution)
            x.batch.append(x.free[axis])
        lifts, is_named = lifts - 1, False


def _may_be_batch(tensors: Sequence[Tensor], axis: int) -> bool:
    """Whether all have one size on this axis, and would be whole layers without it."""
    sizes = {x.inner[axis : axis + 1] for x in tensors}
    if len(sizes) > 1 or sizes == {()}:
        return False
    for x in tensors:
        if len(x.inner) <= (2 * x.is_weight if x.rank is None else x.rank):
            return False
        if x.bias and not _agree_in_stack(x.inner, x.bias.inner, axis):
            return False
    return True


def _is_shown(tensors: Sequence[Tensor], axis: int) -> bool:
    """Whether some array makes no sense unless this axis is a batch."""
    if any(x.rank is not None for x in tensors):
        return axis == 0
    weights = [x for x in tensors if len(x.inner) > 2 and not x.is_norm and not x.is_bias]
    if weights and any(x.is_norm and len(x.inner) > 1 for x in tensors):
        return True
    if _is_labelled(weights, axis) or any(x.bias and not x.outputs for x in weights):
        return True
    return axis == 0 and any(_outranks_its_name(x) for x in weights if not x.bias)


def _outranks_its_name(x: Tensor) -> bool:
    if x.layer in _ATTENTION[:3]:
        return len(x.inner) > 3 and not x.has_window
    is_expert = x.is_expert and not _INTO_HEADS.fullmatch(x.layer)
    is_other = x.layer in _ATTENTION or _CONVOLUTION.search(x.layer)
    return bool(_DENSE.fullmatch(x.layer) or (is_expert and not is_other))


def _is_labelled(tensors: Sequence[Tensor], axis: int) -> bool:
    labelled = [x for x in tensors if len(x.labels) == len(x.shape)]
    return any(_STACK_LABEL.fullmatch(str(x.labels[x.free[axis]])) for x in labelled)


def _is_ring(tensors: Sequence[Tensor], axis: int) -> bool:
    """Whether, without this axis, the matrices' input sizes are the same as their output sizes.

    That is so in a scanned block, which gives back the width that it takes.
    """
    shapes = [_without(x.inner, axis) for x in tensors if len(x.inner) == 3 and not x.is_bias]
    return {inputs for inputs, _ in shapes} == {outputs for _, outputs in shapes}


def _is_likely(tensors: Sequence[Tensor], is_named: bool, is_list: bool) -> bool:
    """Whether a common first size is better read as a batch than as a window or as inputs."""
    weights = [x for x in tensors if len(x.inner) > 2 and not x.is_bias]
    for x in weights:
        if x.has_window or (x.is_convolution and not (is_named and len(x.inner) > 3)):
            return False
    into_heads = [x.inner for x in weights if _INTO_HEADS.fullmatch(x.layer)]
    out_of_heads = {(*shape[1:], shape[0]) for shape in into_heads}
    if len(into_heads) == len(weights) or any(x.inner in out_of_heads for x in weights):
        return False
    is_block = len(weights) > 1 and not is_list and _is_ring(weights, 0)
    return is_named or is_block or any(x.bias for x in weights)


def _agree(weight: Shape, bias: Shape, axis: int) -> bool:
    """Whether these can be a layer's weight and bias, or a stack of them along this axis."""
    return bool(_outputs(weight, bias)) or _agree_in_stack(weight, bias, axis)


def _agree_in_stack(weight: Shape, bias: Shape, axis: int) -> bool:
    if min(len(weight), len(bias)) < 2 or weight[axis] != bias[axis]:
        return False
    return _agree(_without(weight, axis), _without(bias, axis), 0)


def _outputs(weight: Shape, bias: Shape) -> Shape | None:
    """The bias without the axes of 1 that broadcast it, if it fits one end of the weight."""
    if len(bias) == len(weight) and set(bias[:-1]) == {1}:
        bias = bias[-1:]
    fits = 0 < len(bias) < len(weight) and bias in (weight[-len(bias) :], weight[:1])
    return bias if fits else None


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
