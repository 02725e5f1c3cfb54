"""One update of one set of arrays: the function that the eager path calls and the fused traces."""

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from talweg.engine import phases
from talweg.engine.phases import Verdict
from talweg.layout import Shape
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, State
from talweg.torch import _kernels
from talweg.torch._kernels.fusion import Fusion
from talweg.torch._kernels.program import Program
from talweg.torch._kernels.trace import Trace

WEIGHT_KEYS = ("grad", "param", "mask", "carry")
"""The arrays that have the parameter's own shape, whatever the rule's view."""

_FLAGS = (bool, np.bool_, str)


class Setting(NamedTuple):
    """Everything that an update takes besides the arrays. `observed` skips `Rule.observe`."""

    rule: Rule
    c: Scalars
    verdict: Verdict
    observed: bool = False

    def form(self) -> tuple[Any, ...]:
        """Two settings of one rule with the same form are served by the same program."""
        values = (self.observed, *vars(self.c).values(), *self.verdict)
        return tuple([x if isinstance(x, _FLAGS) else type(x) for x in values])

    def number(self, path: Any) -> Any:
        """The value of an input that `traced` made."""
        value = getattr(self[path[0]], path[1])
        return value[path[2]] if path[2:] else value

    def traced(self, trace: Trace) -> "Setting":
        """This setting, with an input of the trace in place of each number."""

        def swap(value: Any, *path: Hashable) -> Any:
            if isinstance(value, torch.Tensor):
                return trace.input(path, (), value.dtype == torch.bool)
            if isinstance(value, tuple):
                return tuple(swap(x, *path, i) for i, x in enumerate(value))
            if isinstance(value, _FLAGS) or not isinstance(value, Real | np.ndarray):
                return bool(value) if isinstance(value, np.bool_) else value
            return trace.input(path, None)

        floats = {key: x for key, x in vars(self.rule).items() if isinstance(x, float | tuple)}
        tables = enumerate((floats, vars(self.c), self.verdict._asdict()))
        rule, c, verdict = (
            {k: swap(x, part, k) for k, x in table.items()} for part, table in tables
        )
        parts = self.rule.with_settings(**rule), Scalars(**c), Verdict(**verdict)
        return Setting(*parts, self.observed)


def update(xp: Ops, setting: Setting, arrays: State, work: str, stored_as: str) -> State:
    """The new value of each slot that changes, and under "param" what to add to the parameter."""
    rule, c, verdict, observed = setting
    grad, param = verdict.clip(xp, arrays["grad"], work), xp.astype(arrays["param"], work)
    state = {key: x for key, x in arrays.items() if key not in WEIGHT_KEYS}
    new = {} if observed else phases.observe(xp, rule, grad, state, c)
    delta, changed = rule.update(xp, grad, param, state | new, c)
    delta, carry = phases.finish(xp, delta, param, stored_as, *map(arrays.get, ("mask", "carry")))
    new |= changed if carry is None else changed | {"carry": carry}
    kept = {key: verdict.keep(xp, x, arrays[key]) for key, x in new.items()}
    return kept | {"param": verdict.keep(xp, delta, 0.0)}


def compile_update(
    setting: Setting,
    scattered: Mapping[str, str],
    stacked: Mapping[str, Shape],
    shape: Shape | None,
    work: str,
    device: torch.device,
) -> Program:
    """`update` as a program, given the types of the `scattered` arrays and the shapes of the rest.

    Without a `shape`, it is element-wise and serves tensors of any shapes.
    """
    backend, full = _kernels.backend_for(device), shape or (2,)
    trace = Trace(work, flat=shape is None, accelerated=device.type != "cpu")
    arrays: dict[str, Array] = {k: trace.input(k, full, x == "bool") for k, x in scattered.items()}
    arrays |= {key: trace.input(key, size) for key, size in stacked.items()}
    new = update(trace, setting.traced(trace), arrays, work, scattered["param"])
    new["param"] = arrays["param"] + new["param"]
    types = {arrays[key].index: dtype for key, dtype in scattered.items()}
    outputs = {arrays[key].index: trace.index(x) for key, x in new.items()}
    return Program(Fusion(trace, full, types, outputs), backend, device)
