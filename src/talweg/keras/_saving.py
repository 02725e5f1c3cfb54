"""The optimiser's entry in a .keras or .weights.h5 file, and whether it fits a model.

Keras numbers its layers as they are made, so names change from process to process. Arrays are
therefore stored by position, as Keras stores them, beside a manifest that says what they are.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import keras
import numpy as np

from talweg.engine.parameters import Parameter, describe
from talweg.engine.plan import FORMAT_VERSION, Entry, Plan
from talweg.keras._parameters import Variable

_MANIFEST = "talweg"


@dataclass(frozen=True)
class Saved:
    """An optimiser's `arrays`, its `parameters`, and the `options` of Keras that add variables."""

    arrays: Sequence[np.ndarray]
    parameters: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls, variables: Sequence[Variable], plan: Plan | None, options: Mapping[str, Any]
    ) -> Self:
        arrays = [keras.ops.convert_to_numpy(variable) for variable in variables]
        return cls(arrays, [_record(entry) for entry in plan.entries] if plan else [], options)

    @classmethod
    def read(cls, store: Any) -> Self | None:
        """None if the store holds nothing that a run has learnt."""
        keys = set(store.keys())
        if _MANIFEST not in keys:
            if "0" in keys and store["0"] != 0:  # every Keras optimiser's count of iterations
                raise ValueError(
                    "the saved state is that of another optimiser. To take the weights alone, "
                    "load them before compile(), or pass skip_mismatch=True"
                )
            return None
        manifest = json.loads(np.asarray(store[_MANIFEST]).tobytes())
        if manifest["version"] > FORMAT_VERSION:
            raise ValueError(
                f"the saved state has format version {manifest['version']}, and this talweg reads "
                f"up to version {FORMAT_VERSION}: upgrade talweg"
            )
        wanted = [str(index) for index in range(manifest["arrays"])]
        if missing := [key for key in wanted if key not in keys]:
            raise ValueError(f"the saved state is damaged: it lacks array {missing[0]}")
        arrays = [np.asarray(store[key]) for key in wanted]
        return cls(arrays, manifest["parameters"], manifest["options"])

    def write(self, store: Any) -> None:
        manifest = {
            "version": FORMAT_VERSION,
            "arrays": len(self.arrays),
            "parameters": self.parameters,
            "options": self.options,
        }
        store[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        for index, array in enumerate(self.arrays):
            store[str(index)] = array

    def after(self, newer: "Saved") -> Self:
        """This state, with its first arrays replaced by the few of an optimiser not yet built."""
        return replace(self, arrays=[*newer.arrays, *self.arrays[len(newer.arrays) :]])

    def described(self) -> list[Parameter]:
        """The parameters as they were when the state was saved."""
        return [
            describe(
                [p["name"]],
                p["shape"],
                p["dtype"],
                channels_last=True,
                axes=p["layout"],
                role=p["role"],
            )
            for p in self.parameters
        ]

    def check(self, plan: Plan, options: Mapping[str, Any]) -> None:
        """Raise unless the same parameters are trained in the same way."""
        for key, value in options.items():
            if self.options[key] != value:
                raise _misfit(f"{key} is {value} here, and {self.options[key]} in the file")
        for entry, saved in zip_longest(plan.entries, self.parameters):
            if entry is None:
                raise _misfit(f"the file has state for {saved['name']}, which is not trained here")
            if saved is None:
                raise _misfit(f"the file has no state for {entry.name}")
            own = _record(entry)
            for key in ("shape", "rule", "blocks", "slots", "pruned", "kahan"):
                if own[key] != saved[key]:
                    raise _misfit(
                        f"{entry.name} has {key} {own[key]} here, and {saved[key]} in the file"
                    )
            if entry.view and own["layout"] != saved["layout"]:
                raise _misfit(
                    f"{entry.name} has layout {own['layout']} here, and {saved['layout']} in the file"
                )


def _record(entry: Entry) -> dict[str, Any]:
    parameter = entry.parameter
    return {
        "name": entry.name,
        "shape": list(parameter.shape),
        "dtype": parameter.dtype,
        "role": parameter.role,
        "layout": parameter.layout.axes,
        "rule": type(entry.rule).__name__,
        "blocks": [list(stack) for stack in entry.stacks],
        "slots": [{key: list(slot.shape) for key, slot in slots.items()} for slots in entry.slots],
        "pruned": entry.pruned,
        "kahan": entry.compensated,
    }


def _misfit(difference: str) -> ValueError:
    return ValueError(f"the saved state does not fit this optimiser: {difference}")
