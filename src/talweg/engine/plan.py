"""The plan of a run: each parameter's rule and view, and the buckets that hold their state."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from talweg.engine.parameters import Parameter
from talweg.engine.routing import Route, check_routes, route, select_pruned
from talweg.engine.state import ArraySpec, parameter_state
from talweg.layout import Shape, View
from talweg.ops import work_dtype
from talweg.recipe import Recipe
from talweg.rules.base import MatrixRule, Preconditioner, Rule, Slot

_DTYPES = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Entry:
    """How one parameter is trained."""

    parameter: Parameter
    route: Route
    rule: Rule
    pruned: bool
    kahan: bool

    def __post_init__(self) -> None:
        if self.parameter.dtype not in _DTYPES:
            raise TypeError(
                f"{self.name} is {self.parameter.dtype}, and only these types can be trained: "
                + ", ".join(_DTYPES)
            )

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def dtype(self) -> str:
        """The type of the state and the arithmetic."""
        return work_dtype(self.parameter.dtype)

    @property
    def compensated(self) -> bool:
        """Whether the parameter has a Kahan carry."""
        return self.kahan and self.parameter.dtype != self.dtype

    @property
    def preconditioned(self) -> bool:
        return isinstance(self.rule, Preconditioner) and self.view is not None

    @cached_property
    def view(self) -> View | None:
        """None for an element-wise rule, and for a parameter without elements."""
        return self.rule.view(self.parameter.layout) if self.parameter.layout.size else None

    @cached_property
    def stacks(self) -> tuple[Shape, ...]:
        """The shapes that the rule sees."""
        if self.parameter.layout.size == 0:
            return ()
        return self.view.stacks if self.view else (self.parameter.shape,)

    @cached_property
    def slots(self) -> list[dict[str, Slot]]:
        """The state of each stack."""
        return [self.rule.slots(shape) for shape in self.stacks]

    @cached_property
    def state(self) -> Mapping[str, ArraySpec]:
        """The parameter's arrays of state, by key."""
        extras = {"pruned": self.pruned, "compensated": self.compensated}
        return parameter_state(self.parameter, self.rule, self.view, **extras)

    def slots_of(self, stack: int) -> dict[str, str]:
        """The key of each slot of one stack, by the name that the rule gives it."""
        return {x.slot: key for key, x in self.state.items() if x.slot and x.stack == stack}

    @property
    def state_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.state.values())


class Member(NamedTuple):
    """One stack of one entry, and the blocks of a bucket that it takes."""

    entry: int
    stack: int
    blocks: slice


@dataclass
class Bucket:
    """Stacks with one rule and one shape of block, whose state is stored and updated together.

    A parameter under an element-wise rule is a bucket by itself, in its own shape.
    """

    name: str
    first: Entry
    shape: Shape
    members: list[Member] = field(default_factory=list)

    @property
    def slots(self) -> dict[str, Slot]:
        return self.first.rule.slots(self.shape)


@dataclass(frozen=True)
class Plan:
    """Entries and their buckets. Without `batch_all`, only matrix rules share buckets.

    The entries that are updated `elsewhere`, by another process, are in no bucket.
    """

    recipe: Recipe
    entries: Sequence[Entry]
    batch_all: bool = False
    elsewhere: frozenset[int] = frozenset()

    @classmethod
    def make(cls, recipe: Recipe, parameters: Sequence[Parameter]) -> "Plan":
        """The plan for one group of parameters."""
        check_routes(recipe, parameters)
        routes = [route(recipe, parameter) for parameter in parameters]
        rules = {found: found.follow(recipe, recipe.rule) for found in set(routes)}
        rows = zip(parameters, routes, select_pruned(recipe.prune, parameters), strict=True)
        return cls(recipe, [Entry(p, r, rules[r], pruned, recipe.kahan) for p, r, pruned in rows])

    @cached_property
    def buckets(self) -> list[Bucket]:
        buckets: dict[Hashable, Bucket] = {}
        for index, entry in enumerate(self.entries):
            for stack, shape in enumerate(() if index in self.elsewhere else entry.stacks):
                name = f"{entry.name} {entry.rule.name}"
                if entry.view is None:
                    buckets[index] = Bucket(name, entry, shape, [Member(index, 0, slice(None))])
                    continue
                batched = self.batch_all or isinstance(entry.rule, MatrixRule)
                kind = (entry.route, entry.dtype, entry.parameter.device) if batched else index
                name += " " + "x".join(map(str, shape[1:]))
                bucket = buckets.setdefault((kind, shape[1:]), Bucket(name, entry, (0,)))
                start, stop = bucket.shape[0], bucket.shape[0] + shape[0]
                bucket.members.append(Member(index, stack, slice(start, stop)))
                bucket.shape = (stop, *shape[1:])
        return list(buckets.values())

    def pruned(self) -> Iterator[tuple[int, Entry]]:
        return ((index, entry) for index, entry in enumerate(self.entries) if entry.pruned)
