"""The base classes of rules, and the helpers that their maths shares."""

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

It is `types.SimpleNamespace`: give it the numbers as keywords, and read them as attributes.

Examples:
    >>> c = tw.rules.Scalars(lr=0.1, beta=0.9)
    >>> c.beta
    0.9
"""

TO_AVERAGE = "to_average"
"""A rule that averages the weights itself keeps the average less the weight in this slot."""


@dataclass(frozen=True)
class Slot:
    """Declares one array of a rule's state. It is float32, or float64 if its weight is.

    A recipe's `state_dtype` stores in fewer bits the slots that have a value for each weight,
    except for copies of the parameter and those whose `kind` is "wide".

    Args:
        shape: The array's shape, which is usually the one that `Rule.slots` was given.
        fill: Its first value. With "param" it is a copy of the parameter, taken at its first
            update.
        kind: What it holds, which chooses its 8-bit code: "signed" for a momentum, "nonnegative"
            for a sum of squares, or "wide" for what must not be narrowed. None gives a code that
            serves the first two a little less well.

    Examples:
        >>> tw.Lion().slots((3, 4))
        {'m': Slot(shape=(3, 4), fill=0.0, kind='signed')}
    """

    shape: Shape
    fill: float | Literal["param"] = 0.0
    kind: Literal["signed", "nonnegative", "wide"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        conform(self.kind, hints(Slot)["kind"], "Slot: kind")


class Rule(Config, family="rule"):
    """The base class of update rules, which turn a gradient into a step.

    To write one, subclass it as a frozen dataclass whose fields are the hyper-parameters, with `lr`
    and `weight_decay` among them. The fields' annotations check the arguments. Then define `slots`,
    `scalars` and `update`. The rule runs in every framework, and recipe files know it by the name
    of its class in lower case.

    `update` is traced, so it takes every number from `scalars` and none from `self`: that is how a
    new rate or momentum takes effect without a new kernel.

    The other methods are how the engine asks what more a rule needs. It never tests a rule's class.

    Examples:
        >>> from talweg.rules import Beta, Rate, Scalars, Slot
        >>> @dataclass(frozen=True)
        ... class Signum(tw.Rule):
        ...     lr: Rate = 1e-4
        ...     momentum: Beta = 0.9
        ...     weight_decay: Rate = 0.0
        ...
        ...     def slots(self, shape):
        ...         return {"m": Slot(shape, kind="signed")}
        ...
        ...     def scalars(self, xp, step):
        ...         c = self.at(xp, step)
        ...         return Scalars(lr=c.lr, beta=c.momentum, shrink=c.lr * c.weight_decay)
        ...
        ...     def update(self, xp, grad, param, state, c):
        ...         m = c.beta * state["m"] + (1 - c.beta) * grad
        ...         return -c.lr * xp.sign(m) - c.shrink * param, {"m": m}
        >>> descend(Signum(lr=0.1))
        [[0.9, 1.0], [1.0, 1.1]]
    """

    lr: Rate
    weight_decay: Rate

    refreshed: ClassVar[tuple[str, ...]] = ()
    """The slots that `refresh` returns. A rule that has any is a preconditioner."""

    shared_settings: ClassVar[tuple[str, ...]] = ()
    """The arguments that `advance_run` reads. All of the rule's parameters must agree on them."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Derive `parts` from a class's own `update`, or `update` from its own `parts`.

        Otherwise it would inherit the other one, which knows nothing of its maths.
        """
        super().__init_subclass__(**options)
        if "update" in vars(cls) and "parts" not in vars(cls):
            cls.parts = _separated(vars(cls)["update"])  # type: ignore[method-assign]
        elif callable(parts := vars(cls).get("parts")) and "update" not in vars(cls):
            cls.update = _summed(parts)  # type: ignore[method-assign]

    def slots(self, shape: Shape) -> dict[str, Slot]:
        """Declare the arrays of state that one parameter needs, by name.

        Args:
            shape: The parameter's shape. A rule with a `view` gets that of a stack of blocks, and
                its slots must keep the first axis.
        """
        raise NotImplementedError

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        """Compute the numbers that hold for a whole step, such as the rate and bias corrections.

        Args:
            xp: The array operations of the framework that is running.
            step: How many updates the parameter has had. It may be a vector, with a count for each
                of several parameters.
        """
        return self.at(xp, step)

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        """Return what to add to the parameter, and the slots that changed.

        Args:
            xp: The array operations of the framework that is running.
            grad: The gradient, after any clipping.
            param: The parameter's present value.
            state: Its slots, by name.
            c: What `scalars` returned for this step.
        """
        raise NotImplementedError

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        """Return `update`'s step as a direction and a decoupled weight decay, and the new slots.

        Wrappers call this to change one of the two and not the other. A class defines either
        `update` or `parts`, and gets the other. Given `update`, the decay is −shrink·θ for the
        scalar `shrink`, and the direction is the step when that is 0. Decay that joins the gradient
        is part of the direction.

        Args:
            xp: The array operations of the framework that is running.
            grad: The gradient, after any clipping.
            param: The parameter's present value.
            state: Its slots, by name.
            c: What `scalars` returned for this step.
        """
        return _separated(type(self).update)(self, xp, grad, param, state, c)

    # For a rule that works on matrices

    def view(self, layout: Layout) -> View | None:
        """How to cut a parameter into the stacks of matrices that `update` is given.

        None, the default, says that the rule treats each element on its own.

        Args:
            layout: The parameter's shape, and what its axes mean.
        """
        return None

    def companion(self) -> "Rule | None":
        """If this rule is only for hidden matrices: the rule for all the other parameters."""
        return None

    def observe(self, xp: Ops, grad: Array, state: State, c: Scalars) -> State:
        """Return the statistics that must take in this step's gradient before a refresh.

        Args:
            xp: The array operations of the framework that is running.
            grad: The gradient of a stack of blocks.
            state: The stack's slots, by name.
            c: What `scalars` returned for this step.
        """
        return {}

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        """Redo the costly part of a preconditioner, such as its inverse roots.

        It returns the slots named in `refreshed`, and an array of shape (blocks, 1, 1) that says on
        which blocks a solver failed.

        Args:
            xp: The array operations of the framework that is running.
            state: The stack's slots, with those that `observe` has just changed.
            c: What `scalars` returned for this step.
        """
        raise NotImplementedError

    # For a rule whose parameters share some numbers

    def run_slots(self) -> dict[str, float]:
        """The numbers that all of the rule's parameters share, with their first values.

        A rule that has any also defines `advance_run`. That, `summands` and `update` find them
        among their scalars.
        """
        return {}

    def summands(self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars) -> State:
        """Return, for some of the run's slots, an array to sum over all parameters and shards.

        It must work element by element, since it may be given a shard.

        Args:
            xp: The array operations of the framework that is running.
            grad: The gradient, after any clipping.
            param: The parameter's present value.
            state: Its slots, by name. A rule that has a view is given none.
            c: What `scalars` returned for this step, with the run's slots.
        """
        return {}

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        """Return the run's slots that change in this step. `update` then sees the new values.

        Args:
            xp: The array operations of the framework that is running.
            sums: The sum of each of the `summands`, by name.
            c: The scalars of the first parameter, at the highest rate that any parameter has.
        """
        return {}

    # What the engine reads

    @property
    def reads_param(self) -> bool:
        """Whether `update` depends on the parameter's value."""
        return not is_zero(self.weight_decay)

    @property
    def title(self) -> str:
        """The rule's name in tables and messages."""
        return type(self).__name__

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        """What `explain()` shows as the precision of a rule that has a choice of one.

        Args:
            dtype: The type of the rule's arithmetic, such as "float32".
            accelerated: Whether the parameter is on a GPU or the like.
        """
        return ""

    def setting_types(self) -> Mapping[str, Any]:
        """The annotation of each argument that a group or an override may set."""
        return hints(type(self))

    def at(self, xp: Ops, step: Array) -> Scalars:
        """The hyper-parameters, with each schedule among them replaced by its present value.

        Args:
            xp: The array operations of the framework that is running.
            step: The step at which to read the schedules.
        """
        keys = self.setting_types()
        return Scalars(**{key: evaluate(xp, getattr(self, key), step) for key in keys})

    def with_settings(self, **settings: Array) -> Self:
        """A copy of the rule with other settings, which are not checked and so may be traced.

        Args:
            **settings: The new values, by the names of the rule's arguments.
        """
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
    """The base class of rules for hidden weight matrices, such as `Muon`.

    `update` is given stacks of shape (blocks, rows, columns), in which the matrices of several
    parameters may lie together. It sees each matrix whole, unless the rule has a `view` of its own.
    A subclass also defines `companion`.

    Examples:
        This rule gives each matrix a step of length `lr`.

        >>> @dataclass(frozen=True)
        ... class Normalised(tw.rules.MatrixRule):
        ...     lr: tw.rules.Rate = 0.1
        ...     weight_decay: tw.rules.Rate = 0.0
        ...
        ...     def companion(self):
        ...         return tw.AdamW(self.lr)
        ...
        ...     def slots(self, shape):
        ...         return {}
        ...
        ...     def update(self, xp, grad, param, state, c):
        ...         return -c.lr * (grad / (xp.norm(grad) + 1e-8) + c.weight_decay * param), {}
        >>> descend(Normalised())
        [[0.903, 1.0], [1.0, 1.024]]
    """

    def view(self, layout: Layout) -> View | None:
        return layout.matrices()

    def companion(self) -> Rule:
        """The rule for everything else: vectors, scalars, embeddings and the head."""
        raise NotImplementedError


class Preconditioner(MatrixRule, abstract=True):
    """The base class of matrix rules with a costly part that is redone now and then.

    A subclass names in `refreshed` the slots that hold that part, and gives a flag `refresh` among
    its scalars. A step runs `observe`, then `refresh` if that flag is true, and then `update`.

    Examples:
        >>> isinstance(tw.Shampoo(), tw.rules.Preconditioner)
        True
        >>> tw.Shampoo.refreshed
        ('left_root', 'right_root', 'ready')
    """


def settings_of(rule: Rule) -> dict[str, Any]:
    """The value of each argument that a group or an override may set."""
    return {key: getattr(rule, key) for key in rule.setting_types()}


def structure(rule: Rule) -> tuple[Any, ...]:
    """A key that is equal for rules that differ only in numbers, and so can share their kernels."""
    settings = (_without_numbers(getattr(rule, k)) for k in rule.setting_types() if k != "lr")
    return _classes(rule), isinstance(rule.lr, Schedule), *settings


def option(rule: Rule, owner: type[Rule], key: str) -> Any:
    """Read an option of the class `owner`, unless a subclass implements that option by itself.

    A user's subclass may declare the same name beside maths of its own. The owner's code must not
    apply the option a second time, so it is then given the owner's default.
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
