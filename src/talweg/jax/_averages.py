"""The averaged weights that a state holds."""

from typing import Any

import jax

from talweg.engine import averages
from talweg.engine.state import AVERAGE
from talweg.jax._state import PrunerState, State
from talweg.jax._tree import Leaves, PyTree
from talweg.ops.jax import xp
from talweg.rules.base import TO_AVERAGE


def averaged(state: PyTree, params: PyTree) -> PyTree:
    """The averaged weights to evaluate, as a tree like `params`. It also works under `jit`.

    They are those of the recipe's `average`, or of a rule that keeps its own. A parameter without
    an average is returned as it is.

    Args:
        state: The optimiser's state, or anything that holds it.
        params: The present weights.

    Examples:
        >>> params, grads = {"w": jnp.zeros(1)}, {"w": jnp.ones(1)}
        >>> tx = tw.jax.optimizer(tw.Recipe(tw.SGD(lr=1.0), average=tw.Average()))
        >>> state = tx.init(params)
        >>> for _ in range(3):  # the weight goes to -1, -2 and -3
        ...     updates, state = tx.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> tw.jax.averaged(state, params)["w"].tolist()
        [-2.0]
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, State | PrunerState))
    runs = [x.pruning if isinstance(x, PrunerState) else x for x in nodes]
    leaves = Leaves(params)
    weights = dict(zip(leaves.names, leaves.arrays, strict=True))
    found: dict[str, dict[str, Any]] = {name: {} for name in weights}
    for run in (x for x in runs if isinstance(x, State)):
        trees = [(key, x.get(key)) for x in run.slots.values() for key in (AVERAGE, TO_AVERAGE)]
        trees.append(("mask", run.masks))
        for key, held in ((key, Leaves(tree)) for key, tree in trees):
            for name, x in zip(held.names, held.arrays, strict=True):
                if name not in weights or weights[name].shape != x.shape:
                    raise ValueError(f"the state has {name} of shape {x.shape}, which params lacks")
                found[name][key] = x
                if key != "mask":
                    found[name]["count"] = jax.tree.leaves(run.counters.step)[0]
    if not any("count" in arrays for arrays in found.values()):
        raise averages.none_kept()
    return leaves.unflatten(
        [averages.averaged(xp, x, found[k].get("count"), found[k]) for k, x in weights.items()]
    )
