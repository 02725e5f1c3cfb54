"""What can be read from a state: its counts, its plan and its pruned weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from talweg.engine import report, weight_scale
from talweg.engine.counters import Counters
from talweg.engine.diagnostics import Diagnostics, not_asked_for, read
from talweg.engine.parameters import Hints
from talweg.jax._names import in_order
from talweg.jax._state import PrunerState, State
from talweg.jax._tree import Leaves, PyTree
from talweg.ops.jax import xp
from talweg.ops.jax_versions import is_traced
from talweg.recipe.recipe import Recipe, as_recipe
from talweg.rules import Rule


class _Summary(NamedTuple):
    """The part of a state that is reported. The masks are by the names of their parameters."""

    counters: Counters
    counts: jax.Array
    masks: dict[str, jax.Array]
    diagnostics: dict[str, jax.Array] | None
    run: dict[str, float]


def stats(state: PyTree, params: PyTree = None) -> dict[str, Any]:
    """The run's figures so far, as Python numbers. Call it outside `jit`.

    They are `step`, `lr`, `grad_norm`, `skipped` and `root_failures`, and the sparsity if anything
    is pruned. `talweg.torch.Optimizer.stats` says what each means.

    Args:
        state: The state of an optimiser or a pruner, or anything that holds one. Of several
            optimisers, the first gives the counts, and the root failures of all are added.
        params: The weights whose sparsity to report. Without them, it is that of the state's masks.

    Examples:
        >>> params, grads = {"w": jnp.zeros(1)}, {"w": jnp.ones(1)}
        >>> tx = tw.jax.optimizer(tw.SGD(lr=0.5))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> tw.jax.stats(state)
        {'step': 1, 'lr': 0.5, 'grad_norm': None, 'skipped': 0, 'root_failures': 0}
    """
    optimizers, pruners = _find(state)
    if optimizers:
        counts = optimizers[0].counters.stats() | report.run_stats(optimizers[0].run)
        counts["root_failures"] = sum(int(run.counters.root_failures) for run in optimizers)
    else:
        counts = {"step": int(pruners[0].counters.step)}
    masks = _masks(state)
    sizes = {name: math.prod(mask.shape) for name, mask in masks.items()}
    return counts | report.sparsity_stats(_kept(_pruned(params, masks)), sizes)


def diagnostics(state: PyTree) -> Diagnostics:
    """By name, each parameter's `grad_rms`, `update_rms` and `weight_rms` in the last step.

    Args:
        state: The state of an optimiser made with `diagnostics=True`, or anything that holds one.

    Examples:
        >>> params, grads = {"w": jnp.zeros(1)}, {"w": jnp.ones(1)}
        >>> tx = tw.jax.optimizer(tw.SGD(lr=0.5), diagnostics=True)
        >>> updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
        >>> tw.jax.diagnostics(state)
        {'w': {'grad_rms': 1.0, 'update_rms': 0.5, 'weight_rms': 0.5}}
    """
    found = [run.diagnostics for run in _find(state)[0] if run.diagnostics is not None]
    if not found:
        raise not_asked_for("talweg.jax.optimizer")
    stored = jax.device_get({name: x for table in found for name, x in table.items()})
    return read({name: stored[name] for name in in_order(stored)})


def explain(
    recipe: Recipe | Rule,
    params: PyTree,
    state: PyTree = None,
    *,
    layouts: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
) -> report.Explanation:
    """A printable table of how each parameter is trained. It allocates nothing.

    Args:
        recipe: A recipe, or a bare rule.
        params: The weights, or their shapes as `jax.eval_shape` gives them.
        state: The optimiser's state, which says how far the run is. Without it, the table shows the
            first step.
        layouts: Those that `optimizer` is given.
        roles: Those that `optimizer` is given.

    Examples:
        >>> params = {"mlp": {"kernel": np.ones((4, 8))}, "lm_head": {"kernel": np.ones((8, 2))}}
        >>> [(row.name, row.rule) for row in tw.jax.explain(tw.Muon(), params)]
        [('lm_head/kernel', 'AdamW'), ('mlp/kernel', 'Muon')]
    """
    leaves, recipe = Leaves(params), as_recipe(recipe)
    plan = leaves.plan(recipe, Hints.of(layouts, roles))
    entries, kept, step, counts, scale = plan.entries, {}, 0, [0] * len(plan.entries), 0.0
    if state is not None:
        kept, (optimizers, _) = _kept(_masks(state)), _find(state)
        for run in (run for run in optimizers[:1] if len(run.counts) == len(entries)):
            step, counts = int(run.counters.step), np.asarray(run.counts).tolist()
            scale = run.run.get(weight_scale.KEY, 0.0)
    if recipe.auto_rate and not scale and all(map(_has_values, leaves.arrays)):
        scale = float(weight_scale.measure(xp, plan.parameters, leaves.arrays, "float32"))
    rules = [entry.rule for entry in entries]
    moment = report.Moment(recipe, step, counts, rules, weight_scale=scale)
    accelerated = map(xp.on_accelerator, leaves.arrays)
    return report.explain(entries, ["xla"] * len(entries), accelerated, kept, moment)


def _has_values(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not is_traced(x)


def to_sparse(params: PyTree, state: PyTree) -> dict[str, BCOO]:
    """The pruned weights by name, as sparse `BCOO` arrays in their own shapes.

    Args:
        params: The present weights.
        state: The state of an optimiser or a pruner, whose masks say which parameters are pruned.

    Examples:
        >>> params = {"w": jnp.array([[0.0, 0.0], [3.0, 4.0]])}
        >>> state = tw.jax.pruner(tw.Prune(0.5, include="w")).init(params)
        >>> tw.jax.to_sparse(params, state)["w"].data.tolist()
        [3.0, 4.0]
    """
    if not (masks := _masks(state)):
        raise ValueError("nothing is pruned: this state has no masks")
    sparse = {}
    for name, weight in _pruned(params, masks).items():
        dense = np.asarray(weight)
        values, places = dense[dense != 0], np.argwhere(dense != 0).astype("int32")
        sparse[name] = BCOO(
            (values, places), shape=dense.shape, indices_sorted=True, unique_indices=True
        )
    return sparse


def _pruned(params: PyTree, masks: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The parameters that have these masks, or the masks themselves if there are none."""
    if params is None:
        return masks
    leaves = Leaves(params)
    weights = dict(zip(leaves.names, leaves.arrays, strict=True))
    for name, mask in masks.items():
        if name not in weights or jnp.shape(weights[name]) != mask.shape:
            raise ValueError(f"the state prunes {name} of shape {mask.shape}, which params lacks")
    return {name: weights[name] for name in masks}


def _find(state: PyTree) -> tuple[list[_Summary], list[_Summary]]:
    """The states of optimisers and of pruners, wherever they are nested."""
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, State | PrunerState))
    optimizers = [_summarise(x) for x in nodes if isinstance(x, State)]
    pruners = [_summarise(x.pruning) for x in nodes if isinstance(x, PrunerState)]
    if not optimizers and not pruners:
        raise ValueError(f"there is no state of talweg's in this {type(state).__name__}")
    return optimizers, pruners


def _summarise(state: State) -> _Summary:
    """The counters and masks, out of NNX's boxes, and of one replica where `pmap` stacks them."""
    masks = Leaves(state.masks)
    counters = Counters(*jax.tree.leaves(state.counters))
    if is_traced(counters.step):
        raise TypeError("the state is being traced: read it outside jit")
    first = (0,) * np.ndim(counters.step)

    def one(x: jax.Array) -> Any:
        if not first:
            return x
        stacked = np.asarray(x)
        if not np.array_equal(stacked, np.broadcast_to(stacked[first], x.shape), equal_nan=True):
            raise ValueError("the state is a stack of runs that differ: take one of them first")
        return stacked[first]

    kept = dict(zip(masks.names, map(one, masks.arrays), strict=True))
    figures = state.diagnostics and {
        name: one(*jax.tree.leaves(x)) for name, x in state.diagnostics.items()
    }
    counts = one(*jax.tree.leaves(state.counts))
    run = {key: float(one(*jax.tree.leaves(x))) for key, x in state.run.items()}
    return _Summary(Counters(*map(one, counters)), counts, kept, figures, run)


def _masks(state: PyTree) -> dict[str, jax.Array]:
    optimizers, pruners = _find(state)
    return {name: mask for run in optimizers + pruners for name, mask in run.masks.items()}


def _kept(arrays: Mapping[str, Any]) -> dict[str, int]:
    with xp.wide_types():
        return {name: int(xp.count(x != 0)) for name, x in arrays.items()}
