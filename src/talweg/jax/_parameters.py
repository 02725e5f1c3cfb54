"""The roles and layouts of a pytree's arrays: from types where it has any, and else from shapes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from talweg.engine.parameters import Hints, Parameter, complete, describe
from talweg.jax import _equinox
from talweg.jax._names import is_masked, name_of, place
from talweg.jax._order import guessed_place, warn_of_unclear_order, with_vectors_beside_their_layers
from talweg.jax._stacks import Tensor, find_stacks
from talweg.layout import Layout

_LIFTS = re.compile(r"(?<![^/])(Scan|Vmap)+(?=[A-Z])")


class _Leaf(NamedTuple):
    """An array, or the place of one that `optax.masked` or a filter left out, which has no `dtype`.

    Attributes:
        holder: The framework of the innermost container that has one: "equinox", "nnx" or "".
    """

    tensor: Tensor
    dtype: str | None
    field: _equinox.Field | None
    holder: str


def parameters_of(tree: Any, hints: Hints | None = None) -> list[Parameter]:
    """The tree's arrays in the model's order, from the input to the output."""
    leaves = list(_walk(tree, (), ""))
    find_stacks([leaf.tensor for leaf in leaves if leaf.dtype])
    if not _is_ordered(leaves):
        leaves.sort(key=lambda leaf: guessed_place(_unrolled_name(leaf)))
    whole = list(map(_describe, leaves))
    shown = [p for p, leaf in zip(whole, leaves, strict=True) if leaf.dtype]
    found = complete(shown, hints)
    if len(shown) == len(whole):
        return found
    # The last layer that is shown need not be the last of the model.
    heads = {p.name for p in complete(whole, None) if p.role == "head"}
    given = [pattern for pattern, _ in (hints or Hints()).roles]
    return [
        replace(p, role=before.role, reason=before.reason)
        if p.role == "head" and p.name not in heads and not any(map(p.matches, given))
        else p
        for p, before in zip(found, shown, strict=True)
    ]


def in_order_of_layers(tree: Any, parameters: list[Parameter]) -> list[Parameter]:
    """Reorder what `parameters_of` gave for `layer_decay`, so that vectors follow their layers."""
    if _is_ordered(_walk(tree, (), "")):
        return parameters
    warn_of_unclear_order(parameters)
    return with_vectors_beside_their_layers(parameters)


def _is_ordered(leaves: Iterable[_Leaf]) -> bool:
    return any(leaf.holder == "equinox" for leaf in leaves)


def _walk(
    node: Any, path: tuple[Any, ...], holder: str, field: _equinox.Field | None = None
) -> Iterator[_Leaf]:
    """The leaves in the order of the modules' fields."""
    if is_masked(node):
        yield _Leaf(Tensor(name_of(path), (2, 2)), None, None, holder)
        return
    if jax.tree_util.all_leaves([node]):
        shape, axes = tuple(jnp.shape(node)), field and field.axes
        if len(axes or "") > len(shape):  # the layer holds another array than its own
            field = axes = None
        tensor = Tensor(name_of(path), shape, None if axes is None else len(axes))
        yield _Leaf(tensor, str(jnp.result_type(node)), field, holder)
        return
    if _equinox.is_module(node):
        holder = "equinox"
    elif type(node).__module__.startswith("flax.nnx.statelib"):
        holder = "nnx"
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    if isinstance(node, Mapping):
        children.sort(key=lambda pair: place(name_of(pair[0])))
    fields = _equinox.fields(node)
    for key, child in children:
        known = fields.get(name_of(key))
        if known and not jax.tree.leaves(child):
            absent = Tensor(name_of(path + key), _equinox.absent_shape(node, known))
            yield _Leaf(absent, None, known, holder)
            continue
        for leaf in _walk(child, path + key, holder, known):
            if hasattr(node, "unbox"):
                leaf.tensor.labels = getattr(node, "names", None) or ()
            yield leaf


def _unrolled_name(leaf: _Leaf) -> str:
    """What it would be called in the first layer of the same model without `scan`."""
    tensor = leaf.tensor
    if not tensor.batch:
        return tensor.name
    path, depth = tensor.path, tensor.stacked_in
    if leaf.holder == "nnx" or depth == len(path) - 1:  # the layers would be in a list
        path = [*path[:depth], "0", *path[depth:]]
    return _LIFTS.sub("", "/".join(path))


def _describe(leaf: _Leaf) -> Parameter:
    tensor = leaf.tensor
    single = _describe_single(leaf)
    letters, reason = iter(single.layout.axes), single.reason
    axes = "".join("b" if i in tensor.batch else next(letters) for i in range(len(tensor.shape)))
    if tensor.batch:
        sizes = "x".join(str(tensor.shape[axis]) for axis in sorted(tensor.batch))
        reason = ", ".join(filter(None, [reason, f"in a stack of {sizes}"]))
    is_guess = single.role == "hidden" and (tensor.guessed or not tensor.is_clear)
    return replace(
        single,
        layout=Layout(tensor.shape, axes),
        reason=reason,
        doubt="layout" if is_guess else None,
        stacked_in=tensor.stacked_in if tensor.batch and not tensor.is_expert else None,
    )


def _describe_single(leaf: _Leaf) -> Parameter:
    """Describe a leaf as the array of a single layer, leaving out the axes of any stack."""
    tensor, field, rank = leaf.tensor, leaf.field, len(leaf.tensor.inner)

    def described(**known: Any) -> Parameter:
        known = {"channels_last": _is_channels_last(leaf)} | known
        return describe([tensor.name], tensor.inner, leaf.dtype or "float32", **known)

    if field:
        found = described(axes=field.axes or "o" * rank, role=field.role)
        by_type = field.role or found.role == "hidden"
        return replace(found, reason=f"{tensor.path[-1]} of {field.kind}") if by_type else found
    if tensor.is_bias and rank > 1:
        return replace(described(role="vector"), reason="the bias of the weight beside it")
    if (outputs := len(tensor.outputs or ())) > 1:  # as in DenseGeneral
        return described(axes="i" * (rank - outputs) + "o" * outputs)
    return described()


def _is_channels_last(leaf: _Leaf) -> bool:
    """Whether a leaf is stored as (..., in, out), as in Flax.

    One in an Equinox module is (out, in), unless its name or its bias shows otherwise.
    """
    tensor = leaf.tensor
    if leaf.holder != "equinox" or tensor.path[-1] == "kernel":
        return True
    return tensor.outputs not in (None, tensor.inner[:1])
