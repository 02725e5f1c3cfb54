"""What a recipe would do to a model and the memory that it would take, from shapes alone."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from talweg.engine.parameters import listed
from talweg.engine.report import Explanation
from talweg.recipe import Recipe
from talweg.torch import Optimizer


class Inspection(NamedTuple):
    """`summary` describes the model, `memory` has bytes by their use, and `caveat` their limits."""

    summary: str
    explanation: Explanation
    memory: dict[str, int]
    caveat: str


def inspect_model(
    model: Any, recipe: Recipe, dtype: str | None, **hints: Mapping[str, str]
) -> Inspection:
    """Inspect a torch model, which moves to the meta device, or a JAX tree of arrays or shapes."""
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Layer):  # on torch it is a module too
        raise ValueError(
            "a Keras model cannot be built without its weights: build its optimiser, and print "
            "optimizer.explain()"
        )
    try:
        if isinstance(model, nn.Module):
            return _in_torch(model, recipe, dtype, hints)
        if _is_jax_tree(model):
            return _in_jax(model, recipe, dtype, hints)
    except TypeError as error:  # such as a parameter of a type that cannot be trained
        raise ValueError(str(error)) from error
    raise ValueError(
        "the model must be a torch.nn.Module, a race's Workload or a JAX tree of parameters, got "
        + type(model).__name__
    )


def _in_torch(
    model: nn.Module, recipe: Recipe, dtype: str | None, hints: Mapping[str, Any]
) -> Inspection:
    _move_to_meta(model)
    params = list(model.parameters())
    if not any(param.requires_grad for param in params):
        raise ValueError(f"{type(model).__name__} has no parameter to train")
    for param in params:
        if dtype and param.is_floating_point() and not nn.parameter.is_lazy(param):
            param.data = param.data.to(getattr(torch, dtype))
    explanation = Optimizer(model, recipe, **hints).explain()
    summary = _summary(type(model).__name__, ((x.numel(), str(x.dtype)) for x in params))
    if frozen := sum(param.numel() for param in params if not param.requires_grad):
        summary += f", of which {frozen:,} are frozen"
    memory = {
        "weights": sum(param.nbytes for param in params),
        "gradients": sum(param.nbytes for param in params if param.requires_grad),
        "state": explanation.state_bytes,
        "workspace": explanation.workspace_bytes,
    }
    caveat = "That is on one GPU, with nothing sharded. Activations come on top."
    return Inspection(summary, explanation, memory, caveat)


def _move_to_meta(model: nn.Module) -> None:
    """Replace any real weights by meta ones, so that the optimiser allocates no real state.

    `model.to("meta")` would untie those that are tied.
    """
    real = {
        param: name
        for name, param in model.named_parameters()
        if not param.is_meta and not nn.parameter.is_lazy(param)
    }
    if real:
        names = listed(list(real.values()))
        warnings.warn(f"the model's code allocated {names} off the meta device", stacklevel=2)
    empty = {x: nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad) for x in real}
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if param in empty:
                setattr(module, name, empty[param])


def _is_jax_tree(model: Any) -> bool:
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    leaves = jax.tree.leaves(model)
    return bool(leaves) and all(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in leaves)


def _in_jax(tree: Any, recipe: Recipe, dtype: str | None, hints: Mapping[str, Any]) -> Inspection:
    import jax

    from talweg.jax import explain
    from talweg.ops.jax import xp

    def shape_of(x: Any) -> Any:
        cast = dtype and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)
        return jax.ShapeDtypeStruct(x.shape, dtype if cast else x.dtype)

    shapes = jax.tree.map(shape_of, tree)
    with xp.wide_types():  # or float64 weights would be explained as float32
        explanation, leaves = explain(recipe, shapes, **hints), jax.tree.leaves(shapes)
    weights = sum(x.size * x.dtype.itemsize for x in leaves)
    return Inspection(
        _summary("A JAX tree", ((x.size, str(x.dtype)) for x in leaves)),
        explanation,
        {"weights": weights, "gradients": weights, "state": explanation.state_bytes},
        "That is with nothing sharded. Activations, and the temporaries of XLA, come on top.",
    )


def _summary(name: str, tensors: Iterable[tuple[int, str]]) -> str:
    sizes, dtypes = zip(*tensors, strict=True)
    types = " and ".join(sorted({dtype.removeprefix("torch.") for dtype in dtypes}))
    return f"{name}: {sum(sizes):,} weights in {types}"
