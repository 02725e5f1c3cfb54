"""The update of one set of arrays, which the eager path calls and the fused path traces."""

from collections.abc import Mapping, Sequence

import torch

from talweg.engine import narrow, phases
from talweg.engine.state import AVERAGE, OWN_ARRAYS
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import State
from talweg.torch import _kernels
from talweg.torch._kernels.fusion import Fusion
from talweg.torch._kernels.kernel import Operand
from talweg.torch._kernels.program import Program
from talweg.torch._kernels.trace import Trace
from talweg.torch._step.inputs import Inputs

WEIGHT_KEYS = ("grad", "param", *OWN_ARRAYS)
"""The arrays that have the parameter's own shape, whatever the rule's view."""


class _Unknown(RuntimeError):
    """Ends an update at a call of `xp.totals` whose results have yet to be found."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        super().__init__("a rule that calls xp.totals must call it alike on NumPy's arrays")
        self.arrays = arrays


def update(
    xp: Ops, inputs: Inputs, arrays: State, work: str, stored_as: str, codes: narrow.Codes
) -> State:
    """The new value of each array that changes, and under "param" what to add to the parameter.

    `xp` is the namespace for the rule: one `on_stacks`, or one `with_known_totals`.
    """
    rule, c, verdict, seed = *inputs[:3], inputs.seed
    grad, param, stored, state = _as_seen(xp, inputs, arrays, work, codes)
    new = phases.observe(xp, rule, grad, state, c)
    delta, changed = rule.update(xp, grad, param, state | new, c)
    delta, own = phases.finish(xp, delta, arrays | {"param": param}, stored_as, codes, seed)
    if AVERAGE in arrays:
        own[AVERAGE] = phases.average(xp, arrays[AVERAGE], param, delta, stored_as, inputs.share)
    new = narrow.encode(xp, codes, stored, new | changed, seed) | own
    kept = {key: verdict.keep(xp, x, arrays[key]) for key, x in new.items()}
    return kept | {"param": verdict.keep(xp, delta, 0.0)}


def summands(
    xp: Ops, inputs: Inputs, arrays: State, work: str, codes: narrow.Codes
) -> Sequence[Array]:
    """The arrays that an element-wise rule wants summed in the pass that `inputs.sums` is for."""
    grad, param, _, state = _as_seen(xp, inputs, arrays, work, codes)
    if inputs.sums and inputs.sums.of_run:
        return list(inputs.rule.summands(xp, grad, param, state, inputs.c).values())
    try:
        inputs.rule.update(with_known_totals(xp, inputs), grad, param, state, inputs.c)
    except _Unknown as call:
        return call.arrays
    raise _Unknown(())


def with_known_totals(xp: Ops, inputs: Inputs) -> Ops:
    """A namespace for one update, whose `totals` returns the sums that earlier passes found.

    At the first call whose sums are not known yet, it stops the update by raising `_Unknown`.
    """
    known = iter(inputs.totals)

    def totals(*arrays: Array) -> Sequence[Array]:
        if (found := next(known, None)) is None:
            raise _Unknown(arrays)
        return found

    return xp.with_totals(totals)


def _as_seen(
    xp: Ops, inputs: Inputs, arrays: State, work: str, codes: narrow.Codes
) -> tuple[Array, Array, State, State]:
    """The gradient and the parameter as a rule sees them, and its slots as stored and as seen."""
    grad, param = inputs.verdict.clip(xp, arrays["grad"], work), xp.astype(arrays["param"], work)
    stored = {key: x for key, x in arrays.items() if key not in WEIGHT_KEYS}
    return grad, param, stored, narrow.decode(xp, codes, stored, work)


def compile_update(
    inputs: Inputs,
    weights: Mapping[str, Operand],
    stacked: Mapping[str, Shape],
    shape: Shape | None,
    work: str,
    codes: narrow.Codes,
    device: torch.device,
) -> Program:
    """`update` as a program, given the operands of the `weights` and the shapes of the rest.

    Without a `shape`, it is element-wise and serves tensors of any shapes.
    """
    backend, full = _kernels.backend_for(device), shape or (2,)
    trace = Trace(work, flat=shape is None, accelerated=device.type != "cpu")
    arrays: dict[str, Array] = {
        key: trace.input(key, full, x.dtype == "bool") for key, x in weights.items()
    }
    arrays |= {key: trace.input(key, size) for key, size in stacked.items()}
    operands = {arrays[key].index: operand for key, operand in weights.items()}
    traced = inputs.traced(trace)
    if inputs.sums:
        summed = list(map(trace.index, summands(trace, traced, arrays, work, codes)))
        return Program(Fusion(trace, full, operands, {}, summed), backend, device)
    xp = trace.on_stacks if shape else with_known_totals(trace, traced)
    new = update(xp, traced, arrays, work, weights["param"].dtype, codes)
    delta = new["param"]
    new["param"] = arrays["param"] + delta
    measured = (arrays["grad"], delta, new["param"]) if inputs.measurements else ()
    outputs = {arrays[key].index: trace.index(x) for key, x in new.items()}
    squares = [trace.index(x * x) for x in measured]
    return Program(Fusion(trace, full, operands, outputs, squares), backend, device)
