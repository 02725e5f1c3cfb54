"""What a rule is."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self, TypeAlias

from talweg._config import Config, conform, hints
from talweg.layout import Layout, Shape, View
from talweg.ops import Array, Ops
from talweg.schedules.base import Rate, Schedule, evaluate

State: TypeAlias = dict[str, Array]
Scalars = SimpleNamespace
"""Numbers and flags that hold for a parameter's whole step, by name.

In a stack of blocks from several parameters, a number may be an array of shape (blocks, 1, 1).
"""

TO_AVERAGE = "to_average"
"""A rule that averages the weights itself keeps the average less the weight in this slot."""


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
    """A frozen dataclass of hyper-parameters, with the methods `slots`, `scalars`, `update`.

    `update` is traced, so it takes every number from `scalars` and none from `self`: that is how
    a new rate or momentum takes effect without a new kernel.

    The other methods are how the engine asks what more a rule needs. It never tests a rule's class.
    """

    lr: Rate
    weight_decay: Rate

    refreshed: ClassVar[tuple[str, ...]] = ()
    """The slots that `refresh` returns. A rule that has any is a preconditioner."""

    shared_settings: ClassVar[tuple[str, ...]] = ()
    """The arguments that `advance_run` reads. All of the rule's parameters must agree on them."""

    def __init_subclass__(cls, **options: Any) -> None:
        """An inherited `update` would pass over a class's own `parts`, and the other way round."""
        super().__init_subclass__(**options)
        if "update" in vars(cls) and "parts" not in vars(cls):
            cls.parts = _separated(vars(cls)["update"])  # type: ignore[method-assign]
        elif callable(parts := vars(cls).get("parts")) and "update" not in vars(cls):
            cls.update = _summed(parts)  # type: ignore[method-assign]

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

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        """`update` for a wrapper: its direction, its decoupled weight decay, and the new slots.

        A class defines either of the two, and gets the other. Given `update`, the decay is
        −shrink·θ for the scalar `shrink`, and the direction is the delta when that is 0. Decay
        that joins the gradient is part of the direction.
        """
        return _separated(type(self).update)(self, xp, grad, param, state, c)

    # For a rule that works on matrices

    def view(self, layout: Layout) -> View | None:
        """The stacks that `update` is given, or None if it treats each element on its own."""
        return None

    def companion(self) -> "Rule | None":
        """If this rule is only for hidden matrices: the rule for all the other parameters."""
        return None

    def observe(self, xp: Ops, grad: Array, state: State, c: Scalars) -> State:
        """The statistics that must be current before a refresh."""
        return {}

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        """The `refreshed` slots, and for each block (n, 1, 1) whether a solver failed on it."""
        raise NotImplementedError

    # For a rule whose parameters share some numbers

    def run_slots(self) -> dict[str, float]:
        """The numbers that all of the rule's parameters share, with their first values.

        A rule that has any also defines `advance_run`. That, `summands` and `update` find them
        among their scalars.
        """
        return {}

    def summands(self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars) -> State:
        """For some of the run's slots, an array to sum over all parameters and shards.

        It is element-wise, and may be given a shard. A rule that has a view is given no `state`.
        """
        return {}

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        """The run's slots that change, given the sum for each. `update` then sees the new ones.

        The scalars are those of the first parameter, at the highest rate that any of them has.
        """
        return {}

    # What the engine reads

    @property
    def reads_param(self) -> bool:
        """Whether `update` depends on the parameter's value."""
        return not is_zero(self.weight_decay)

    @property
    def title(self) -> str:
        """How tables and messages call it."""
        return type(self).__name__

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        """What `explain()` shows as the precision of a rule that has a choice of one."""
        return ""

    def setting_types(self) -> Mapping[str, Any]:
        """The annotation of each argument that a group or an override may set."""
        return hints(type(self))

    def at(self, xp: Ops, step: Array) -> Scalars:
        """The hyper-parameters, with each schedule among them read at `step`."""
        keys = self.setting_types()
        return Scalars(**{key: evaluate(xp, getattr(self, key), step) for key in keys})

    def with_settings(self, **settings: Array) -> Self:
        """This rule with the values of one step, which may be traced and so go unchecked."""
        rule = object.__new__(type(self))
        vars(rule).update(vars(self), **settings)
        return rule

    def with_checked_settings(self, **settings: Any) -> Self:
        return replace(self, **settings)

    @classmethod
    def _default_name(cls) -> str:
        return cls.__name__.lower()


class Inseparable(ValueError):
    """A wrapper asked for the `parts` of a rule that has none."""

    @classmethod
    def of(cls, rule: Rule) -> Self:
        return cls(
            f"the weight decay of {rule.title} cannot be told from its direction. Have its "
            "`scalars` give shrink = lr·weight_decay and its `update` subtract shrink·param, "
            "or define `parts`"
        )


class MatrixRule(Rule, abstract=True):
    """A rule for hidden weight matrices. Blocks of equal shape are batched across parameters.

    It sees each matrix whole, unless it has a `view` of its own.
    """

    def view(self, layout: Layout) -> View | None:
        return layout.matrices()

    def companion(self) -> Rule:
        """The rule for everything else: vectors, scalars, embeddings and the head."""
        raise NotImplementedError


class Preconditioner(MatrixRule, abstract=True):
    """A matrix rule with a costly part that is redone now and then.

    It names its `refreshed` slots. A step runs `observe`, then `refresh` if the scalar `refresh`
    is true, then `update`.
    """


def settings_of(rule: Rule) -> dict[str, Any]:
    """The value of each argument that a group or an override may set."""
    return {key: getattr(rule, key) for key in rule.setting_types()}


def structure(rule: Rule) -> tuple[Any, ...]:
    """Rules of one structure differ only in numbers, and so share their kernels."""
    settings = (_without_numbers(getattr(rule, k)) for k in rule.setting_types() if k != "lr")
    return _classes(rule), isinstance(rule.lr, Schedule), *settings


def option(rule: Rule, owner: type[Rule], key: str) -> Any:
    """One of the `owner` class's options, or its default if a subclass has taken over the name.

    A subclass that declares it again beside maths of its own applies it by itself.
    """
    for kind in type(rule).__mro__:
        if kind is owner:
            break
        if key in vars(kind) and vars(kind).keys() & {"slots", "scalars", "update"}:
            return getattr(owner, key)
    return getattr(rule, key)


def keeps_average(rule: Rule) -> bool:
    view = rule.view(layout := Layout((2, 3), "oi"))
    return TO_AVERAGE in rule.slots(view.stacks[0] if view else layout.shape)


def wrapped_by(rule: Rule) -> list[Rule]:
    """The rules that are among its arguments."""
    return [x for x in vars(rule).values() if isinstance(x, Rule)]


def _separated(
    update: Callable[..., tuple[Array, State]],
) -> Callable[..., tuple[Array, Array, State]]:
    def parts(
        self: Rule, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        decay = getattr(self, "weight_decay", 0.0)
        if wrapped_by(self):
            raise Inseparable(f"{self.title} has no `parts`, so it must be the outer of the two")
        if not hasattr(c, "shrink") and isinstance(decay, float | Schedule) and decay != 0:
            raise Inseparable.of(self)
        direction, new = update(self, xp, grad, param, state, Scalars(**vars(c) | {"shrink": 0.0}))
        return direction, -getattr(c, "shrink", 0.0) * param, new

    return parts


def _summed(parts: Callable[..., tuple[Array, Array, State]]) -> Callable[..., tuple[Array, State]]:
    def update(
        self: Rule, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        direction, decay, new = parts(self, xp, grad, param, state, c)
        return direction + decay, new

    vars(update)["sums_parts"] = True
    return update


def _classes(rule: Rule) -> Hashable:
    return type(rule), *map(_classes, wrapped_by(rule))


def _without_numbers(setting: Any) -> Hashable:
    if isinstance(setting, tuple):
        return tuple(map(_without_numbers, setting))
    if isinstance(setting, dict):
        return tuple(setting.items())
    return is_zero(setting) if isinstance(setting, float) else setting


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
