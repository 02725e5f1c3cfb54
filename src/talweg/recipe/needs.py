"""Tries a rule on a small NumPy array, to find its faults and its needs before a run begins."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from talweg.layout import Layout, Shape
from talweg.ops import Array, host
from talweg.rules.base import Inseparable, Rule, Scalars, Slot, State, structure, wrapped_by

RESERVED = ("grad", "param", "step", "mask", "carry", "weight_average")
"""The keys of the engine's own arrays."""

_LAYOUT = Layout((3, 5), "oi")
_MOST_REMEMBERED = 1024


class Needs(NamedTuple):
    """What a rule asks of a step, besides what its methods say.

    Attributes:
        totals: For each call of `xp.totals` in an update, the number of its arrays.
        summands: The run's slots for which it sums over all parameters.
        observes: Whether `observe` does anything.
        reads_param: Whether its update was seen to depend on the parameter.
    """

    totals: tuple[int, ...] = ()
    summands: tuple[str, ...] = ()
    observes: bool = True
    reads_param: bool = False


class BrokenRule(ValueError):
    def __init__(self, rule: Rule, fault: str) -> None:
        super().__init__(f"{rule.title}: {fault}")


_known: dict[Hashable, Needs] = {}


def needs_of(rule: Rule) -> Needs:
    """What a rule needs of a step, which is found once for each structure of rule.

    It raises a ValueError that names the rule if that does not keep to the contract of `Rule`.
    """
    try:
        needs = _known.get(key := structure(rule))
    except TypeError:  # its settings are JAX's arrays, and the pure executor has no use for needs
        return Needs()
    if needs is None:
        if len(_known) > _MOST_REMEMBERED:
            _known.clear()
        needs = _known[key] = _examine(rule)
    return needs


def checked_slots(rule: Rule, shape: Shape, stacked: bool) -> dict[str, Slot]:
    slots = rule.slots(shape)
    if not isinstance(slots, Mapping) or not all(isinstance(x, Slot) for x in slots.values()):
        raise BrokenRule(rule, f"`slots` must return a dict of Slot, got {slots!r:.80}")
    for name, slot in slots.items():
        if not isinstance(name, str) or name in RESERVED:
            raise BrokenRule(
                rule,
                f"a slot cannot be called {name!r}; these names are taken: {', '.join(RESERVED)}",
            )
        if isinstance(slot.fill, str) and (slot.fill != "param" or tuple(slot.shape) != shape):
            raise BrokenRule(
                rule,
                f'the slot {name!r} needs a number for its fill, or "param" and the shape {shape}',
            )
        if stacked and tuple(slot.shape[:1]) != shape[:1]:
            raise BrokenRule(
                rule,
                f"the slot {name!r} of {slot.shape} must keep the first axis of {shape}",
            )
    return slots


def _examine(rule: Rule) -> Needs:
    for fault in _faults_as_a_wrapper(rule):
        raise BrokenRule(rule, f"{fault}. Derive it from talweg.rules.Wrapper")
    view = rule.view(_LAYOUT)
    if view is None and (rule.refreshed or rule.companion()):
        raise BrokenRule(rule, "a rule with a companion or a refresh needs a `view`")
    shape = view.stacks[0] if view else _LAYOUT.shape
    try:
        slots = checked_slots(rule, shape, stacked=view is not None)
    except NotImplementedError:
        raise BrokenRule(rule, "it must define `slots`") from None
    for name in sorted(set(rule.refreshed) - slots.keys()):
        raise BrokenRule(rule, f"`refreshed` names {name!r}, which is not among its slots")
    if type(rule).update is Rule.update:
        raise BrokenRule(rule, "it must define `update`")
    try:
        with np.errstate(all="ignore"):
            return _try(rule, shape, slots, stacked=view is not None)
    except BrokenRule:
        raise
    except Inseparable as error:
        raise BrokenRule(rule, str(error)) from None
    except _Undeclared as error:
        raise BrokenRule(
            rule, f"it reads {error.args[0]!r}, which is not among its slots"
        ) from None
    except Exception as error:
        if isinstance(error, AttributeError) and isinstance(error.obj, Scalars):
            raise BrokenRule(
                rule, f"it reads {error.name!r}, which is not among its scalars"
            ) from None
        if isinstance(error, TypeError) and "multiple values for keyword" in str(error):
            raise BrokenRule(rule, f"two scalars have the name {str(error).split()[-1]}") from None
        return Needs()  # it may be written for one framework's arrays, and work there


def _faults_as_a_wrapper(rule: Rule) -> Iterator[str]:
    for inner in wrapped_by(rule):
        if inner.refreshed and not rule.refreshed:
            yield f"it holds {inner.title}, whose `refresh` it does not pass on"
        if inner.run_slots().keys() - rule.run_slots().keys():
            yield f"it holds {inner.title}, whose `run_slots` it does not pass on"


class _Undeclared(KeyError):
    pass


class _Slots(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise _Undeclared(name)


def _try(rule: Rule, shape: Shape, slots: Mapping[str, Slot], stacked: bool) -> Needs:
    grad = param = np.ones(shape)
    state = _Slots({name: np.ones(slot.shape) for name, slot in slots.items()})
    c, run = rule.with_settings(lr=1e-3).scalars(host, 0), rule.run_slots()
    if not isinstance(c, Scalars):
        raise BrokenRule(rule, f"`scalars` must return Scalars, got {c!r:.80}")
    if rule.refreshed and not hasattr(c, "refresh"):
        raise BrokenRule(rule, "its scalars need the flag `refresh`")
    vars(c).update({name: np.float64(first) for name, first in run.items()})
    summands = rule.summands(host, grad, param, {} if stacked else state, c) if run else {}
    _check_state(rule, "summands", summands, dict.fromkeys(run, shape))
    if run:
        sums = dict.fromkeys(run, np.float64(1))
        _check_state(rule, "advance_run", rule.advance_run(host, sums, c), dict.fromkeys(run, ()))
    shapes = {name: tuple(slot.shape) for name, slot in slots.items()}
    observed = rule.observe(host, grad, state, c) if rule.refreshed else {}
    _check_state(rule, "observe", observed, shapes)
    xp, calls = host.on_stacks if stacked else host, []

    def totals(*arrays: Array) -> Sequence[Array]:
        if any(np.shape(x) != shape for x in arrays):
            raise BrokenRule(rule, "`xp.totals` takes arrays that have a value for each weight")
        calls.append(len(arrays))
        return xp.totals(*arrays)

    result = rule.update(xp.with_totals(totals), grad, param, state, c)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise BrokenRule(rule, "`update` must return two things: the delta, and a dict of slots")
    if not _fits(result[0], shape):
        raise BrokenRule(
            rule, f"`update` gave a delta of {_shown(result[0])} for a parameter of shape {shape}"
        )
    _check_state(rule, "update", result[1], shapes)
    varied = np.linspace(-2, 3, grad.size).reshape(shape)
    _check_parts(rule, xp, grad, varied, state, c)
    other = rule.update(xp, grad, varied, state, c)
    pairs = zip((result[0], *result[1].values()), (other[0], *other[1].values()), strict=True)
    reads_param = not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
    return Needs(tuple(calls), tuple(summands), bool(observed), reads_param)


def _check_parts(rule: Rule, *arguments: Any) -> None:
    """Where a wrapper takes an inner rule's `parts`, they must add up to that rule's update."""
    for inner in wrapped_by(rule):
        if hasattr(type(rule).update, "sums_parts"):
            direction, decay, _ = inner.parts(*arguments)
            if not np.allclose(direction + decay, inner.update(*arguments)[0], 1e-6, 1e-12, True):
                raise Inseparable.of(inner)
        _check_parts(inner, *arguments)


def _check_state(rule: Rule, method: str, new: State, shapes: Mapping[str, Shape]) -> None:
    if not isinstance(new, Mapping):
        raise BrokenRule(rule, f"`{method}` must give its slots as a dict, got {new!r:.80}")
    for name, x in new.items():
        if name not in shapes:
            raise BrokenRule(rule, f"`{method}` gave {name!r}, which it has not declared")
        if not _fits(x, shapes[name]):
            raise BrokenRule(
                rule, f"`{method}` gave {name!r} of {_shown(x)}, and not of shape {shapes[name]}"
            )


def _fits(x: Any, shape: Shape) -> bool:
    if not (hasattr(x, "shape") or isinstance(x, int | float)):
        return False
    own = tuple(np.shape(x))
    return len(own) <= len(shape) and all(
        a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
    )


def _shown(x: Any) -> str:
    return f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"type {type(x).__name__}"
