"""Opens state that an earlier release saved."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from talweg._warnings import warn
from talweg.engine import format1, merging, narrow
from talweg.engine.counters import Counters
from talweg.engine.narrow import has_8_bits, is_scales
from talweg.engine.parameters import Hints
from talweg.engine.state import ArraySpec
from talweg.engine.validation import check_version, misfit, scale_differences
from talweg.jax import _format1_routing, _rerouting
from talweg.jax._names import in_order, is_masked, name_of
from talweg.jax._rerouting import Routing
from talweg.jax._state import OF_THE_RECIPE, Held, State, held, map_arrays, mirror_of
from talweg.jax._treatment import Treatment
from talweg.jax._tree import PyTree
from talweg.layout import Shape
from talweg.ops import Array, host, work_dtype


def upgrade(
    restored: PyTree,
    target: PyTree,
    *,
    layouts: Mapping[str, str] | None = None,
    params: PyTree = None,
) -> PyTree:
    """The state of an earlier talweg or of another `state_dtype`, in the form of `target`.

    From format 1, each parameter's count starts at the run's step. State that does not fit is a
    ValueError. If the run was routed otherwise than `target`, it prints the `roles` and `layouts`
    that restore it.

    Args:
        restored: A checkpoint restored without a target, or an unpickled state. It may be the state
            of a chain, or anything else that holds ours.
        target: What `tx.init(params)` gives, or a tree that holds it as `restored` holds the old
            state. The result has its structure and its shardings.
        layouts: Those that a run of format 1 was given. They are needed only where the error asks
            for them, because the saved shapes fit either way round.
        params: The weights. A Kahan carry needs them to go to or from 8 bits. Without them it is
            dropped with a warning, which moves no weight by more than half of its last digit.

    Examples:
        Go on in bfloat16 from state that was kept in float32.

        >>> params = {"w": jnp.ones((64, 64))}
        >>> restored = tw.jax.optimizer(tw.Lion()).init(params)
        >>> tx = tw.jax.optimizer(tw.Recipe(tw.Lion(), state_dtype="bfloat16"))
        >>> state = tw.jax.upgrade(restored, tx.init(params))
        >>> [str(x.dtype) for x in jax.tree.leaves(state) if x.shape == (64, 64)]
        ['bfloat16']
    """
    weights = {name_of(path): x for path, x in jax.tree.leaves_with_path(params)}
    given = None if layouts is None else dict(Hints.of(layouts, None).layouts)

    def fill(path: tuple[Any, ...], like: Any) -> Any:
        saved, where = _follow(restored, path), jax.tree_util.keystr(path) or "its root"
        if not isinstance(like, State):
            return placed(saved, like, where)
        if is_format1(saved):
            return _from_format1(saved, like, given, weights)
        if not (versions := _child(saved, "format")):
            raise ValueError(f"the restored tree has no state of talweg's at {where}")
        check_version(int(next(iter(versions)).split()[-1]), "the optimiser's state")
        _check_routing(saved, like)
        recoded = _recoded(saved, like, weights)

        def take(rest: tuple[Any, ...], x: Any) -> Any:
            return placed(recoded[rest], x, where) if rest in recoded else fill((*path, *rest), x)

        kept = jax.tree.map_with_path(take, like._replace(diagnostics=None))  # they may be off
        return kept._replace(diagnostics=like.diagnostics)

    return jax.tree.map_with_path(fill, target, is_leaf=lambda x: isinstance(x, State))


def is_format1(state: object) -> bool:
    version = _child(state, "format")
    return isinstance(version, Mapping) and "version 1" in version


def _recoded(saved: Any, like: State, weights: Mapping[str, Array]) -> dict[Any, Array]:
    """The arrays of each parameter whose state is narrow, or was, by their path in `like`."""
    places = map_arrays(lambda name, key, *_: _Place(name, key), like)
    paths: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, place in jax.tree.leaves_with_path(places):
        if isinstance(place, _Place):
            paths[place.name][place.key] = path
    found, statistics = held(like), _child(saved, "statistics") or {}
    recoded: dict[Any, Any] = {}
    for name, own in paths.items():
        arrays = {key: _follow(saved, path) for key, path in own.items() if not is_scales(key)}
        for table in (statistics.get(name) or {}).values():
            arrays |= {key: x for key, x in (table or {}).items() if is_scales(key)}
        now = found[name].arrays
        fits = all(np.shape(arrays[key]) == now[key].shape for key in own if not is_scales(key))
        if fits and _widths(arrays) != _widths(now):
            for difference in (x for key in arrays for x in scale_differences(arrays, key)):
                raise misfit(name, difference)
            arrays = {key: np.asarray(x) for key, x in arrays.items()}
            new = _in_codes_of(now, arrays, weights.get(name))
            recoded |= {own[key]: x for key, x in new.items()}
    return recoded


@dataclass(frozen=True)
class _Place:
    name: str
    key: str


def _widths(arrays: Mapping[str, Array]) -> set[str]:
    """What tells the codes of a parameter's arrays from others that a conversion of type spoils."""
    return {key for key, x in arrays.items() if has_8_bits(x) or is_scales(key)}


def _in_codes_of(like: Mapping[str, Array], arrays: Any, weight: Array) -> Any:
    if (
        "carry" in like
        and weight is None
        and has_8_bits(arrays["carry"]) != has_8_bits(like["carry"])
    ):
        warn("without params=, the Kahan carries cannot change their width, and start at zero")
        arrays = arrays | {"carry": np.zeros(like["carry"].shape, like["carry"].dtype)}
    return narrow.recode(arrays, like, None if weight is None else np.asarray(weight))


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
            if rule != OF_THE_RECIPE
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


def _from_format1(
    saved: Any, like: State, layouts: Mapping[str, str] | None, weights: Mapping[str, Array]
) -> State:
    if OF_THE_RECIPE in like.slots:
        raise misfit("the recipe's average", "format 1 has none")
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
    arrays = {k: _in_codes_of(found[k].arrays, x, weights.get(k)) for k, x in arrays.items()}
    new = map_arrays(lambda name, key, _, x: placed(arrays[name][key], x, name), like)

    def refill(field: str, values: list[Array]) -> PyTree:
        leaves, structure = jax.tree.flatten(getattr(like, field))
        return structure.unflatten(map(placed, values, leaves, [field] * len(leaves)))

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
    for key, x in ((key, x) for key, x in found.arrays.items() if not is_scales(key)):
        dtype = "bool" if key == "mask" else work_dtype(str(x.dtype))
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


def placed(value: Any, like: Any, where: str) -> Any:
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
