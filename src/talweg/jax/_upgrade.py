"""Opens state that an earlier release saved."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from talweg.engine import format1, merging
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints
from talweg.engine.state import ArraySpec
from talweg.engine.validation import check_version
from talweg.jax import _format1_routing, _rerouting
from talweg.jax._names import in_order, is_masked, name_of
from talweg.jax._rerouting import Routing
from talweg.jax._state import Held, State, held, map_arrays, mirror_of
from talweg.jax._treatment import Treatment
from talweg.jax._tree import PyTree
from talweg.layout import Shape
from talweg.ops import Array, host


def upgrade(
    restored: PyTree, target: PyTree, *, layouts: Mapping[str, str] | None = None
) -> PyTree:
    """The state that an earlier talweg saved, in the form of `target`.

    Each parameter's count starts at the run's step. State that does not fit is a ValueError. If
    the run was routed otherwise than `target`, it prints the `roles` and `layouts` that restore it.

    Args:
        restored: A checkpoint restored without a target, or an unpickled state. It may be the state
            of a chain, or anything else that holds ours.
        target: What `tx.init(params)` gives, or a tree that holds it as `restored` holds the old
            state. The result has its structure and its shardings.
        layouts: Those that a run of format 1 was given. They are needed only where the error asks
            for them, because the saved shapes fit either way round.
    """
    given = None if layouts is None else dict(Hints.of(layouts, None).layouts)

    def fill(path: tuple[Any, ...], like: Any) -> Any:
        saved, where = _follow(restored, path), jax.tree_util.keystr(path) or "its root"
        if not isinstance(like, State):
            return _placed(saved, like, where)
        if is_format1(saved):
            return _from_format1(saved, like, given)
        for key in _child(saved, "format") or ():
            check_version(int(key.split()[-1]), "the optimiser's state")
            _check_routing(saved, like)
            kept = like._replace(diagnostics=None)  # they may have been off
            kept = jax.tree.map_with_path(lambda rest, x: fill((*path, *rest), x), kept)
            return kept._replace(diagnostics=like.diagnostics)
        raise ValueError(f"the restored tree has no state of talweg's at {where}")

    return jax.tree.map_with_path(fill, target, is_leaf=lambda x: isinstance(x, State))


def is_format1(state: object) -> bool:
    version = _child(state, "format")
    return isinstance(version, Mapping) and "version 1" in version


def _check_routing(saved: Any, like: State) -> None:
    """Raise if state of the present format is that of the same recipe under another routing."""
    slots, masks = _child(saved, "slots") or {}, _child(saved, "masks")
    if set(slots) != set(like.slots) or bool(jax.tree.leaves(masks)) != (like.masks is not None):
        return
    found, statistics = held(like), _child(saved, "statistics") or {}
    was: dict[str, Routing] = {}
    shapes: dict[str, Shape] = {}
    for name, path in _paths(like).items():
        arrays = {
            rule: [x for tree in trees.values() for x in jax.tree.leaves(_follow(tree, path))]
            for rule, trees in slots.items()
        }
        mask = jax.tree.leaves(_follow(masks, path))
        keys = [*(statistics.get(name) or ()), *filter(arrays.get, arrays), ""]
        was[name] = Routing(Treatment.parse(keys[0]), bool(mask))
        if was[name].treatment.is_matrix_rule and not was[name].treatment.view:
            was[name] = found[name].routing  # its key held no array, and some formats drop those
        sizes = [found[name].shape, *map(np.shape, sum(arrays.values(), mask))]
        for shape in (x for x in sizes if x is not None):
            if shapes.setdefault(name, shape) != shape:
                return
    now = {name: found[name].routing for name in was}
    if moved := [name for name in was if was[name] != now[name]]:
        unaided = _rerouting.defaults(mirror_of(like), shapes)
        if len(shapes) < jax.tree.leaves(like.counts)[0].size:
            unaided = {}  # the shapes that are missing may have decided them
        if choices := _rerouting.infer(was, now, unaided):
            raise _rerouting.refusal(moved, _rerouting.advice(choices, unaided))


def _check_format1_routing(saved: Any, like: State, layouts: Mapping[str, str] | None) -> None:
    slots, masks = (
        {key: x for key, box in (_child(saved, table) or {}).items() for x in jax.tree.leaves(box)}
        for table in ("slots", "masks")
    )
    old, found, names = _format1_routing.Saved.of(slots, masks), held(like), _paths(like)
    rules = {*like.slots, *(x.routing.treatment.rule for x in found.values())}
    if not old.rules <= rules or bool(masks) != (like.masks is not None):
        return  # the recipe has changed
    shapes = {name: x.shape for name, x in masks.items() if name in names}
    shapes |= {name: x.shape for name, x in found.items() if x.shape is not None}
    target = _format1_routing.Target(
        routings={name: found[name].routing for name in shapes},
        unaided=_rerouting.defaults(mirror_of(like), shapes),
        others=names.keys() - shapes.keys(),
        is_whole=len(shapes) == jax.tree.leaves(like.counts)[0].size,
    )
    _format1_routing.check(old, target, layouts)


def _paths(state: State) -> dict[str, tuple[Any, ...]]:
    """Where each parameter lies in the mirrored trees."""
    pairs = jax.tree.leaves_with_path(mirror_of(state), is_leaf=is_masked)
    return {name_of(path): path for path, _ in pairs}


def _from_format1(saved: Any, like: State, layouts: Mapping[str, str] | None) -> State:
    _check_format1_routing(saved, like, layouts)
    named = {key: _child(_child(saved, "tally"), key) for key in Counters._fields}
    names = {"format": "format {}", "slots": "{}", "masks": "{} mask", "carries": "{} carry"}
    for table, name in names.items():
        named |= {name.format(key): x for key, x in (_child(saved, table) or {}).items()}
    named = {key: np.asarray(x) for key, box in named.items() for x in jax.tree.leaves(box)}

    found = held(like)
    owners = [_owner(name, found[name]) for name in in_order(found)]
    old = format1.unstack(owners, named)
    arrays = {
        owner.name: merging.merge(host, owner.state, owner.view, table)
        for owner, table in zip(owners, old.arrays, strict=True)
    }
    new = map_arrays(lambda name, key, _, x: _placed(arrays[name][key], x, name), like)

    def refill(field: str, values: list[Array]) -> PyTree:
        leaves, structure = jax.tree.flatten(getattr(like, field))
        return structure.unflatten(map(_placed, values, leaves, [field] * len(leaves)))

    counts = np.full(jax.tree.leaves(like.counts)[0].shape, old.counters.step)
    return new._replace(
        format=refill("format", [int(key.split()[-1]) for key in like.format]),
        counters=refill("counters", list(old.counters)),
        counts=refill("counts", [counts]),
    )


def _owner(name: str, found: Held) -> format1.Owner:
    """Work back from a parameter's new arrays to the stacks that it had in format 1."""
    rule, view, twin, _ = treatment = found.routing.treatment
    stacks, specs = view.stacks if view else (), {}
    for key, x in found.arrays.items():
        dtype = str(x.dtype)
        if key in ("mask", "carry") or view is None:
            specs[key] = ArraySpec(x.shape, dtype, slot=None if key in ("mask", "carry") else key)
        elif key in found.mirrored:
            for i, shape in enumerate(stacks):
                specs[f"{key}_{i}"] = ArraySpec(shape, dtype, axes="blocks", slot=key, stack=i)
        else:
            slot, stack = key.rsplit("_", 1) if len(stacks) > 1 else (key, "0")
            specs[key] = ArraySpec(x.shape, dtype, slot=slot, stack=int(stack))
    stacked = treatment.is_matrix_rule
    dtypes = frozenset(spec.dtype for spec in specs.values() if spec.slot)
    return format1.Owner(name, rule, view, (rule, twin, dtypes) if stacked else name, specs)


def _placed(value: Any, like: Any, where: str) -> Any:
    """`value` with the type and the sharding of `like`."""
    if value is None:
        raise ValueError(f"the restored tree has nothing at {where}")
    if np.shape(value) != np.shape(like):
        raise ValueError(
            f"the restored tree has shape {np.shape(value)} at {where}, not {np.shape(like)}"
        )
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return value
    if not hasattr(value, "dtype") or value.dtype != like.dtype:
        value = np.asarray(value, like.dtype)
    # An array that was never placed is free to follow the others into a computation.
    return jax.device_put(value, like.sharding if getattr(like, "committed", True) else None)


def _follow(tree: Any, path: tuple[Any, ...]) -> Any:
    """What lies at a path, or None. Without a target, containers come back as dicts and lists."""
    for step in path:
        key = next(getattr(step, name) for name in ("key", "name", "idx") if hasattr(step, name))
        if key != "value" or not hasattr(tree, "dtype"):  # Flax saves arrays without their boxes
            tree = _child(tree, key)
    return tree


def _child(node: Any, key: Any) -> Any:
    if isinstance(node, Mapping):
        return node.get(key, node.get(str(key)))
    if isinstance(key, int):
        return node[key] if isinstance(node, list | tuple) and key < len(node) else None
    return getattr(node, key, None)
