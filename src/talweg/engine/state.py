"""The schema of an optimiser's state, which is the same in every framework.

Each parameter has a count of its own updates, and the arrays that `parameter_state` lists. The run
has its counters and those of `run_state`. Allocation, validation, memory and sharding read this.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from talweg.engine import weight_scale
from talweg.engine.counters import Counters
from talweg.engine.parameters import Parameter
from talweg.engine.routing import all_rules
from talweg.layout import Shape, View
from talweg.ops import Array, Ops, host, work_dtype
from talweg.recipe import Recipe
from talweg.rules.base import Rule

FORMAT_VERSION = 2
"""Of saved state, in every framework. The keys, shapes and types below are part of it."""

_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "int32": 4, "float32": 4, "float64": 8}
_UNLIKE_SIZES = (2, 3, 5, 7)


@dataclass(frozen=True)
class ArraySpec:
    """One array of state.

    Attributes:
        fill: Its first value. "param" makes it start as a copy of its parameter.
        axes: "param" if it has the parameter's own shape. "blocks" if it has a value for each
            weight of one stack, in its shape. "other" for the rest, such as statistics.
        slot: The name by which the rule knows it, or None for the engine's own arrays.
        stack: Which of the parameter's stacks it belongs to.
    """

    shape: Shape
    dtype: str
    fill: Array | Literal["param"] = 0.0
    axes: Literal["param", "blocks", "other"] = "other"
    slot: str | None = None
    stack: int = 0

    @property
    def nbytes(self) -> int:
        return _BYTES[self.dtype] * math.prod(self.shape)

    @property
    def is_copy(self) -> bool:
        return isinstance(self.fill, str)

    def initial(self, xp: Ops, param: Array = None, view: View | None = None) -> Array:
        """Its first value, on the device of `param`. A copy in blocks needs the rule's `view`."""
        if not isinstance(self.fill, str):
            return xp.full(self.shape, self.fill, self.dtype, param)
        values = view.split(xp, param)[self.stack] if view and self.axes == "blocks" else param
        return xp.astype(values, self.dtype) * 1  # the product is never the parameter's own memory


def parameter_state(
    parameter: Parameter, rule: Rule, view: View | None, *, pruned: bool, compensated: bool
) -> Mapping[str, ArraySpec]:
    """A parameter's arrays by key: its rule's slots, its pruning "mask" and its Kahan "carry".

    A slot's key is its name, with "_0", "_1" and so on if the view has several stacks.
    """
    dtype, specs = work_dtype(parameter.dtype), {}
    shapes = (view.stacks if view else (parameter.shape,)) if parameter.layout.size else ()
    for stack, shape in enumerate(shapes):
        by_chance = _other_shaped(rule, len(shape))
        for name, slot in rule.slots(shape).items():
            per_weight = slot.shape == shape and name not in by_chance
            axes: Literal["param", "blocks"] = "blocks" if view else "param"
            key = name if len(shapes) == 1 else f"{name}_{stack}"
            specs[key] = ArraySpec(
                tuple(slot.shape), dtype, slot.fill, axes if per_weight else "other", name, stack
            )
    if pruned:
        specs["mask"] = ArraySpec(parameter.shape, "bool", True, "param")
    if compensated:
        specs["carry"] = ArraySpec(parameter.shape, dtype, 0.0, "param")
    return specs


def counter_specs(recipe: Recipe, real: str) -> Counters:
    """Each counter is in int32 or in the float type `real`."""
    first = Counters(lr=recipe.rate(host, recipe.rule, 0))
    return Counters(*(ArraySpec((), "int32" if isinstance(x, int) else real, x) for x in first))


def run_state(recipe: Recipe, real: str = "float64") -> Mapping[str, ArraySpec]:
    """The slots of the whole run, by `run_key`, and the scale that an `auto_rate` follows."""
    scale = {weight_scale.KEY: ArraySpec((), real)} if recipe.auto_rate else {}
    return scale | {
        run_key(rule, name): ArraySpec((), real, float(first), slot=name)
        for rule in all_rules(recipe).values()
        for name, first in rule.run_slots().items()
    }


def run_key(rule: Rule, slot: str) -> str:
    """Rules of one name share their run's slots, whatever their groups and settings."""
    return f"{rule.name} {slot}"


def _other_shaped(rule: Rule, rank: int) -> set[str]:
    """A square block's statistics have its shape only by chance, which unequal sides bring out."""
    if rank > len(_UNLIKE_SIZES):
        return set()
    probe = _UNLIKE_SIZES[:rank]
    return {name for name, slot in rule.slots(probe).items() if tuple(slot.shape) != probe}
