"""Opens state that an earlier release saved."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from talweg.engine import format1, merging
from talweg.engine.counters import Counters
from talweg.engine.state import ArraySpec
from talweg.engine.validation import check_version
from talweg.jax._state import Held, State, Treatment, held, map_arrays
from talweg.jax._tree import PyTree, in_order
from talweg.ops import Array, host
from talweg.rules.base import MatrixRule, Rule


def upgrade(restored: PyTree, target: PyTree) -> PyTree:
    """The state that an earlier talweg saved, in the form of `target`.

    Each parameter's count starts at the run's step. State that does not fit is a ValueError.

    Args:
        restored: A checkpoint restored without a target, or an unpickled state. It may be the state
            of a chain, or anything else that holds ours.
        target: What `tx.init(params)` gives, or a tree that holds it as `restored` holds the old
            state. The result has its structure and its shardings.
    """

    def fill(path: tuple[Any, ...], like: Any) -> Any:
        saved, where = _follow(restored, path), jax.tree_util.keystr(path) or "its root"
        if not isinstance(like, State):
            return _placed(saved, like, where)
        if is_format1(saved):
            return _from_format1(saved, like)
        for key in _child(saved, "format") or ():
            check_version(int(key.split()[-1]), "the optimiser's state")
            kept = like._replace(diagnostics=None)  # they may have been off
            kept = jax.tree.map_with_path(lambda rest, x: fill((*path, *rest), x), kept)
            return kept._replace(diagnostics=like.diagnostics)
        raise ValueError(f"the restored tree has no state of talweg's at {where}")

    return jax.tree.map_with_path(fill, target, is_leaf=lambda x: isinstance(x, State))


def is_format1(state: object) -> bool:
    version = _child(state, "format")
    return isinstance(version, Mapping) and "version 1" in version


def _from_format1(saved: Any, like: State) -> State:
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
    rule, view, twin = found.treatment or Treatment("")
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
    stacked = issubclass(Rule._members.get(rule, Rule), MatrixRule)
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
