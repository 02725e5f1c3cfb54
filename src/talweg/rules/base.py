"""What a rule is."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar, Literal, Self, TypeAlias

from talweg._config import Config, conform, hints
from talweg.layout import Layout, Shape, View
from talweg.ops import Array, Ops
from talweg.schedules.base import Rate, evaluate

State: TypeAlias = dict[str, Array]
Scalars = SimpleNamespace
"""Numbers and flags that hold for a parameter's whole step, by name.

In a stack of blocks from several parameters, a number may be an array of shape (blocks, 1, 1).
"""


@dataclass(frozen=True)
class Slot:
    """One array of state: its shape and first value. It is float32, or float64 like its weight.

    With `fill="param"` it starts as the parameter's value at its first update, in its shape.

    A recipe's `state_dtype` narrows the slots that have a value for each weight, unless they are
    such copies or their `kind` is "wide". Say "signed" of a momentum and "nonnegative" of a sum of
    squares, and each gets the 8-bit code that suits it. Without a `kind`, a slot gets a code that
    serves both a little less well.
    """

    shape: Shape
    fill: float | Literal["param"] = 0.0
    kind: Literal["signed", "nonnegative", "wide"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        conform(self.kind, hints(Slot)["kind"], "Slot: kind")


class Rule(Config, family="rule"):
    """A frozen dataclass of hyper-parameters, with three pure methods.

    `update` is traced, so it takes every number from `scalars` and none from `self`: that is how
    a new rate or momentum takes effect without a new kernel.
    """

    lr: Rate
    weight_decay: Rate

    def view(self, layout: Layout) -> View | None:
        """The stacks that `update` is given, or None if it treats each element on its own."""
        return None

    def slots(self, shape: Shape) -> dict[str, Slot]:
        """The state of a parameter or stack of this shape. A stack's state keeps its first axis."""
        raise NotImplementedError

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        """What is constant across a step, given the number of updates that a parameter has had.

        `step` may be a vector, with a count for each parameter.
        """
        return self.at(xp, step)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        """What to add to the parameter, and the slots that changed."""
        raise NotImplementedError

    def run_slots(self) -> dict[str, float]:
        """The numbers that all of the rule's parameters share, with their first values.

        A rule that has any also defines `summands` and `advance_run`. Each of these methods, and
        `update`, finds them among its scalars.
        """
        return {}

    def summands(self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars) -> State:
        """For some of the run's slots, an array to sum over all parameters and shards.

        It is element-wise, and may be given a shard. A rule that has a view is given no `state`.
        """
        return {}

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        """The run's slots that change, given the sum for each. `update` then sees the new ones."""
        return {}

    @property
    def reads_param(self) -> bool:
        """Whether `update` depends on the parameter's value."""
        return not is_zero(self.weight_decay)

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        """What `explain()` shows as the precision of a rule that has a choice of one."""
        return ""

    def at(self, xp: Ops, step: Array) -> Scalars:
        """The hyper-parameters, with each schedule among them read at `step`."""
        return Scalars(**{key: evaluate(xp, getattr(self, key), step) for key in hints(type(self))})

    def with_settings(self, **settings: Array) -> Self:
        """This rule with the values of one step, which may be traced and so go unchecked."""
        rule = object.__new__(type(self))
        vars(rule).update(vars(self), **settings)
        return rule

    @classmethod
    def _default_name(cls) -> str:
        return cls.__name__.lower()


class MatrixRule(Rule, abstract=True):
    """A rule for hidden weight matrices. Blocks of equal shape are batched across parameters."""

    def companion(self) -> Rule:
        """The rule for everything else: vectors, scalars, embeddings and the head."""
        raise NotImplementedError


class Preconditioner(MatrixRule, abstract=True):
    """A matrix rule with a costly part that is redone now and then.

    A step runs `observe`, then `refresh` if the scalar `refresh` is true, then `update`.
    """

    refreshed: ClassVar[tuple[str, ...]]
    """The slots that `refresh` returns."""

    def observe(self, xp: Ops, grad: Array, state: State, c: Scalars) -> State:
        """The statistics that must be current before a refresh."""
        return {}

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        """The refreshed slots, and for each block (n, 1, 1) whether a solver failed on it."""
        raise NotImplementedError


def average(old: Array, new: Array, beta: Array) -> Array:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def is_zero(setting: object) -> bool:
    """Whether a setting is certain to stay 0: not a schedule, and not an injected array."""
    return isinstance(setting, int | float) and setting == 0


def decay_scalars(c: Scalars, decoupled: bool) -> dict[str, Array]:
    """Weight decay as the two factors on θ: `l2` joins the gradient, `shrink` joins the step."""
    if decoupled:
        return {"l2": 0.0, "shrink": c.lr * c.weight_decay}
    return {"l2": c.weight_decay, "shrink": 0.0}


def with_l2(grad: Array, param: Array, c: Scalars) -> Array:
    """g + λθ. XLA cannot drop 0·θ, and would read θ again for each slot."""
    return grad if is_zero(c.l2) else grad + c.l2 * param
