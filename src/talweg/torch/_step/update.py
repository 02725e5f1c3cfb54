"""One update of one set of arrays: the function that the eager path calls and the fused traces."""

from collections.abc import Mapping

import torch

from talweg.engine import narrow, phases
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import State
from talweg.torch import _kernels
from talweg.torch._kernels.fusion import Fusion
from talweg.torch._kernels.kernel import Operand
from talweg.torch._kernels.program import Program
from talweg.torch._kernels.trace import Trace
from talweg.torch._step.inputs import Inputs

WEIGHT_KEYS = ("grad", "param", "mask", "carry")
"""The arrays that have the parameter's own shape, whatever the rule's view."""


def update(
    xp: Ops, inputs: Inputs, arrays: State, work: str, stored_as: str, codes: narrow.Codes
) -> State:
    """The new value of each array that changes, and under "param" what to add to the parameter."""
    rule, c, verdict, seed = *inputs[:3], inputs.seed
    grad, param = verdict.clip(xp, arrays["grad"], work), xp.astype(arrays["param"], work)
    stored = {key: x for key, x in arrays.items() if key not in WEIGHT_KEYS}
    state = narrow.decode(xp, codes, stored, work)
    new = phases.observe(xp, rule, grad, state, c)
    delta, changed = rule.update(xp, grad, param, state | new, c)
    delta, carry = phases.finish(xp, delta, arrays | {"param": param}, stored_as, codes, seed)
    new = narrow.encode(xp, codes, stored, new | changed, seed) | carry
    kept = {key: verdict.keep(xp, x, arrays[key]) for key, x in new.items()}
    return kept | {"param": verdict.keep(xp, delta, 0.0)}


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
    new = update(trace, inputs.traced(trace), arrays, work, weights["param"].dtype, codes)
    delta = new["param"]
    new["param"] = arrays["param"] + delta
    measured = (arrays["grad"], delta, new["param"]) if inputs.measurements else ()
    operands = {arrays[key].index: operand for key, operand in weights.items()}
    outputs = {arrays[key].index: trace.index(x) for key, x in new.items()}
    squares = [trace.index(x * x) for x in measured]
    return Program(Fusion(trace, full, operands, outputs, squares), backend, device)
