"""Parameters on a mesh under `jit`: where their state lies, and who refreshes which block."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from talweg.engine.batched import Refresh
from talweg.engine.narrow import is_scales
from talweg.engine.state import ArraySpec
from talweg.jax._placement import sharded_as
from talweg.jax._tree import PyTree
from talweg.ops import Array
from talweg.ops.jax import xp
from talweg.ops.jax_versions import is_traced
from talweg.rules.base import State


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh over which the compiler spreads these arrays, if it has more than one device."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if _size(mesh, _free_axes(mesh)) > 1), None)


def allocate(spec: ArraySpec, param: Array) -> Array:
    """Make one array of a parameter's state, on the parameter's devices.

    An array with a value for each weight is sharded as the weights are, and so are its scales where
    they can be. Any other is cut over the same devices along whichever axes they divide.
    """
    if spec.axes == "param":
        return _like(param, spec)
    sharding = _known_sharding(param)
    if sharding and not (is_scales(spec.slot) and _divides(sharding, spec.shape, param.ndim)):
        sharding = _spread(sharding, spec.shape)
    return jnp.full(spec.shape, spec.fill, spec.dtype, device=sharding)


def replicate(spec: ArraySpec, params: Sequence[Array]) -> Array:
    """State of the whole run, with a copy on each device of the parameters' mesh."""
    sharding = _known_sharding(params[0]) if params else None
    device = sharding and NamedSharding(sharding.mesh, PartitionSpec())
    return jnp.full(spec.shape, spec.fill, spec.dtype, device=device)


def in_place(function: Callable[..., PyTree], like: PyTree, *args: Any) -> PyTree:
    """Call `function(*args)`, and shard its result as `like`. The compiler places all else."""
    mesh = mesh_of(args)
    if mesh is None:
        return function(*args)
    if not mesh.explicit_axes:
        return jax.tree.map(sharded_as, function(*args), like)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    return _automatic(function, mesh, specs, *args)


def beside(params: PyTree, batch: PyTree) -> PyTree:
    """The parameters, replicated on the batch's mesh if it is explicit and they are on none.

    JAX 0.8 cannot otherwise tell how their gradient is sharded.
    """
    mesh = mesh_of(batch)
    if mesh is None or not mesh.explicit_axes:
        return params

    def place(x: Array) -> Array:
        placed = not jax.typeof(x).sharding.mesh.empty
        return x if placed else jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(place, params)


def rows(x: Array, start: Array, count: int) -> Array:
    """x[start : start + count], on the same devices as x if they divide it."""
    cut, mesh = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=count), mesh_of(x)
    if mesh is None or not mesh.explicit_axes:
        return cut(x, start)
    first, *others = jax.typeof(x).sharding.spec
    divides = count % _size(mesh, jax.tree.leaves(first)) == 0
    return _automatic(cut, mesh, PartitionSpec(first if divides else None, *others), x, start)


def divide(refresh: Refresh) -> Refresh:
    """Wrap a refresh so that each device of the mesh does a share of the blocks."""

    def divided(state: State) -> tuple[State, Array]:
        blocks, mesh = len(next(iter(state.values()))), mesh_of(state)
        if mesh is None or mesh.manual_axes or blocks == 1:
            return refresh(state)
        if spare := -blocks % mesh.size:
            state = {key: x[jnp.arange(blocks + spare) % blocks] for key, x in state.items()}
        spec = PartitionSpec(mesh.axis_names)
        run = jax.shard_map(refresh, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.tree.map(lambda x: x[:blocks], run(state))

    return divided


def _automatic(function: Callable[..., Any], mesh: AbstractMesh, specs: Any, *args: Any) -> Any:
    """Call a function with the mesh's explicit axes made automatic, and its result as `specs`.

    Under explicit axes, every reshape and product would have to spell out its sharding.
    """
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def _like(param: Array, spec: ArraySpec) -> Array:
    if spec.is_copy:
        return spec.initial(xp, param)
    if not isinstance(param, jax.Array):
        return jnp.full(spec.shape, spec.fill, spec.dtype)
    array = jnp.full_like(param, spec.fill, spec.dtype)
    undecided = is_traced(param) and (mesh := mesh_of(param)) and mesh.auto_axes
    return sharded_as(array, param) if undecided else array


def _known_sharding(x: Array) -> NamedSharding | None:
    if is_traced(x):
        mesh = mesh_of(x)
        return jax.typeof(x).sharding if mesh and mesh.are_all_axes_explicit else None
    return (
        x.sharding if isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding) else None
    )


def _divides(sharding: NamedSharding, shape: Sequence[int], rank: int) -> bool:
    """Whether the sharding of an array of this `rank` also cuts this shape evenly."""
    cuts = (_size(sharding.mesh, jax.tree.leaves(axes)) for axes in sharding.spec)
    return len(shape) == rank and not any(map(operator.mod, shape, cuts))


def _spread(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """Give each mesh axis that this sharding uses to the first dimension that it divides."""
    mesh = sharding.mesh
    used = set(jax.tree.leaves(tuple(sharding.spec)))
    spec: list[tuple[str, ...]] = [() for _ in shape]
    for axis in (axis for axis in mesh.axis_names if axis in used):
        fits = (i for i, length in enumerate(shape) if length % _size(mesh, (*spec[i], axis)) == 0)
        if (i := next(fits, None)) is not None:
            spec[i] += (axis,)
    return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in spec)))


def _free_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    return (*mesh.auto_axes, *mesh.explicit_axes)


def _size(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
