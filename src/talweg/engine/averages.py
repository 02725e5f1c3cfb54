"""The weights to evaluate, where a recipe or its rule keeps an average."""

from talweg.engine import merging
from talweg.engine.plan import Entry
from talweg.engine.state import AVERAGE
from talweg.ops import Array, Ops
from talweg.rules.base import TO_AVERAGE, State


def none_kept() -> ValueError:
    return ValueError(
        "there are no averaged weights: give the recipe an average=talweg.Average(decay), or a "
        "rule that keeps its own, such as ScheduleFree"
    )


def while_swapped(action: str) -> RuntimeError:
    return RuntimeError(
        f"the optimiser cannot {action} while the averaged weights are swapped in; do that outside "
        "averaged()"
    )


def offset_of(xp: Ops, entry: Entry, arrays: State) -> Array:
    """What to add to the parameter to get its rule's own average, or None if there is none."""
    own = {key: arrays[key] for key, spec in entry.state.items() if spec.slot == TO_AVERAGE}
    return merging.merge(xp, entry.state, entry.view, own).get(TO_AVERAGE)


def averaged(xp: Ops, param: Array, count: Array, arrays: State) -> Array:
    """One parameter's averaged weights, in the parameter's type.

    `arrays` may have the recipe's average, a rule's offset to its own average, and a pruning mask.
    Before its first update, a parameter is its own average.
    """
    if (offset := arrays.get(TO_AVERAGE)) is not None:
        weight = xp.astype(param, xp.dtype(offset)) + offset
    elif (weight := arrays.get(AVERAGE)) is None:
        return param
    if arrays.get("mask") is not None:
        weight = xp.where(arrays["mask"], weight, 0.0)
    return xp.where(count > 0, xp.astype(weight, xp.dtype(param)), param)
