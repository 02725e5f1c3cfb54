"""The schema of an optimiser's state, which is the same in every framework.

Each parameter has a count of its own updates, and the arrays that `parameter_state` lists. The run
has its counters and those of `run_state`. Allocation, validation, memory and sharding read this.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from talweg.engine import narrow, weight_scale
from talweg.engine.counters import Counters
from talweg.engine.narrow import Code
from talweg.engine.parameters import Parameter
from talweg.engine.routing import all_rules, table_setting
from talweg.layout import Shape, View
from talweg.ops import Array, Ops, host, work_dtype
from talweg.ops.strips import STRIP, scales_shape
from talweg.recipe import Recipe
from talweg.recipe.needs import checked_slots
from talweg.rules.base import Rule, Slot

FORMAT_VERSION = 2
"""The version of saved state in every framework. It covers the keys, shapes and types below."""

AVERAGE = "weight_average"
"""The key of a parameter's average over the steps, if the recipe keeps one."""

OWN_ARRAYS = ("mask", "carry", AVERAGE)
"""The keys of the arrays that are the engine's and no rule's. They are shaped like the weight."""

LEAST_NARROW = 4096
"""A parameter with fewer weights keeps wide state, which costs little and is often sensitive."""

_BYTES = {"bool": 1, "int8": 1, "uint8": 1, "bfloat16": 2, "float16": 2}
_BYTES |= {"int32": 4, "float32": 4, "float64": 8}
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
        code: How its values are kept, if it is narrow. Any scales are an array of their own.
    """

    shape: Shape
    dtype: str
    fill: Array | Literal["param"] = 0.0
    axes: Literal["param", "blocks", "other"] = "other"
    slot: str | None = None
    stack: int = 0
    code: Code | None = None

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


class Storage(NamedTuple):
    """How one parameter's state is kept: in `dtype`, apart from the slots that stay `wide`.

    With `by_row`, no strip reaches from one row into the next, so a row can be updated alone.
    """

    dtype: str = "float32"
    wide: tuple[str, ...] = ()
    by_row: bool = False

    @classmethod
    def of(cls, recipe: Recipe, parameter: Parameter) -> Self:
        dtype = table_setting(recipe, parameter, "state_dtype") or recipe.state_dtype
        if dtype == "float32" or parameter.layout.size < LEAST_NARROW:
            return cls()
        whole_strips = len(parameter.shape) > 1 and not parameter.shape[-1] % STRIP
        by_row = recipe.lazy and dtype == "int8" and (parameter.role == "embedding" or whole_strips)
        return cls(dtype, recipe.wide_slots, by_row)

    def code_for(self, name: str, slot: Slot) -> Code | None:
        """The code for a slot that has a value for each weight, or None if it stays wide."""
        if self.dtype == "float32" or name in self.wide or slot.kind == "wide":
            return None
        if isinstance(slot.fill, str):
            return None
        return (
            narrow.SCALED[slot.kind or "undeclared"] if self.dtype == "int8" else narrow.BFloat16()
        )

    def code_for_carry(self, weight_dtype: str) -> Code | None:
        codes = {"int8": narrow.Remainder(weight_dtype), "bfloat16": narrow.BFloat16()}
        return None if "carry" in self.wide else codes.get(self.dtype)


def parameter_state(
    parameter: Parameter,
    rule: Rule,
    view: View | None,
    storage: Storage,
    *,
    pruned: bool,
    compensated: bool,
    averaged: bool,
) -> Mapping[str, ArraySpec]:
    """A parameter's arrays by key: its rule's slots, a pruning mask, a Kahan carry, an average.

    A slot's key is its name, with "_0", "_1" and so on if the view has several stacks.
    """
    dtype, specs = work_dtype(parameter.dtype), {}
    shapes = (view.stacks if view else (parameter.shape,)) if parameter.layout.size else ()
    for stack, shape in enumerate(shapes):
        by_chance = _other_shaped(rule, len(shape))
        for name, slot in checked_slots(rule, shape, stacked=view is not None).items():
            key = name if len(shapes) == 1 else f"{name}_{stack}"
            specs[key] = spec = ArraySpec(tuple(slot.shape), dtype, slot.fill, "other", name, stack)
            if spec.shape == shape and name not in by_chance:
                spec = replace(spec, axes="blocks" if view else "param")
                code = storage.code_for(name, slot)
                specs |= _encoded(key, spec, code, by_row=view is not None or storage.by_row)
    if pruned:
        specs["mask"] = ArraySpec(parameter.shape, "bool", True, "param")
    if compensated:
        carry = ArraySpec(parameter.shape, dtype, 0.0, "param")
        specs |= _encoded("carry", carry, storage.code_for_carry(parameter.dtype), by_row=False)
    if averaged:
        specs[AVERAGE] = ArraySpec(parameter.shape, dtype, "param", "param")
    return specs


def codes_of(specs: Mapping[str, ArraySpec]) -> narrow.Codes:
    return {key: spec.code for key, spec in specs.items() if spec.code}


def _encoded(key: str, spec: ArraySpec, code: Code | None, by_row: bool) -> dict[str, ArraySpec]:
    """The arrays that hold an array's values under a code."""
    if code is None:
        return {key: spec}
    codes, scales_key = replace(spec, dtype=code.dtype, code=code), code.scales_key(key)
    if scales_key is None:
        return {key: codes}
    first = {key: 0, scales_key: 0.0}
    if spec.fill:
        one = np.full(1, spec.fill, "float32")
        first = {k: x.item() for k, x in code.write(host, {scales_key: one}, key, one, 0.0).items()}
    shape, slot = scales_shape(spec.shape, by_row), code.scales_key(str(spec.slot))
    scales = ArraySpec(shape, "float32", first[scales_key], "other", slot, spec.stack)
    return {key: replace(codes, fill=int(first[key])), scales_key: scales}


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
    """The key of a run slot. Rules of one name share it, whatever their groups and settings."""
    return f"{rule.name} {slot}"


def _other_shaped(rule: Rule, rank: int) -> set[str]:
    """The names of a rule's slots that do not have a value for each weight.

    A square block's statistics have the block's shape by chance, so this tries unequal sides.
    """
    if rank > len(_UNLIKE_SIZES):
        return set()
    probe = _UNLIKE_SIZES[:rank]
    return {name for name, slot in rule.slots(probe).items() if tuple(slot.shape) != probe}
