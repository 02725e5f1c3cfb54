"""The optimiser's entry in a .keras or .weights.h5 file.

Arrays are stored by position, as Keras stores them, beside a manifest that says what they are.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np

from talweg.engine import format1
from talweg.engine.counters import Counters
from talweg.engine.functional import OptimizerState
from talweg.engine.parameters import Parameter
from talweg.engine.plan import Entry, Plan
from talweg.engine.state import FORMAT_VERSION
from talweg.engine.validation import check_entry, check_run, check_version, describe
from talweg.keras._parameters import Variable
from talweg.keras._state import HEAD, unflatten
from talweg.layout import Layout
from talweg.rules import Rule

Record = Mapping[str, Any]
"""What the manifest says of one parameter."""

_MANIFEST = "talweg"


@dataclass(frozen=True)
class Saved:
    """An optimiser's variables as `arrays`, and what it takes to read them.

    Attributes:
        options: The arguments that decide which arrays Keras adds.
        first_rate: What the learning rate began as.
        run_keys: Those of the run's slots.
        keys: In format 1, the names of the arrays that follow the head.
    """

    arrays: Sequence[np.ndarray]
    parameters: Sequence[Record]
    options: Mapping[str, Any]
    first_rate: float
    run_keys: Sequence[str] = ()
    version: int = FORMAT_VERSION
    keys: Sequence[str] = ()

    @classmethod
    def read(cls, store: Any, first_rate: float) -> Self | None:
        """None if the store is empty, or that of another optimiser that has taken no step.

        If the rule's rate is not the saved one, only what was done to it carries over, as a factor.
        """
        present = set(store.keys())
        if _MANIFEST not in present:
            if "0" in present and store["0"] != 0:  # the iterations of any Keras optimiser
                raise ValueError(
                    "the saved state is that of another optimiser. To take the weights alone, "
                    "load them before compile(), or pass skip_mismatch=True"
                )
            return None
        manifest = json.loads(np.asarray(store[_MANIFEST]).tobytes())
        check_version(manifest["version"], "the saved state")
        wanted = [str(index) for index in range(manifest["arrays"])]
        if missing := [key for key in wanted if key not in present]:
            raise ValueError(f"the saved state is damaged: it lacks array {missing[0]}")
        arrays = [np.asarray(store[key]) for key in wanted]
        if (then := manifest["first_rate"]) != first_rate:
            arrays[1] = np.array(first_rate * (float(arrays[1]) / then if then else 1))
        return cls(**manifest | {"arrays": arrays, "first_rate": first_rate})

    def write(self, store: Any) -> None:
        manifest = {**vars(self), "arrays": len(self.arrays)}
        store[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        for index, array in enumerate(self.arrays):
            # Counts are int32 in the file, whatever the backend keeps them in.
            store[str(index)] = array.astype("int32") if array.dtype == "int64" else array

    def with_head(self, head: Sequence[np.ndarray]) -> Self:
        return replace(self, arrays=[*head, *self.arrays[HEAD:]])

    def check_options(self, options: Mapping[str, Any]) -> None:
        for key, value in options.items():
            if self.options[key] != value:
                raise ValueError(
                    f"the saved state does not fit this optimiser: {key} is {value} here, and "
                    f"{self.options[key]} in the file"
                )

    def counters(self) -> Counters:
        """The run's counters, which have the same place in both formats."""
        return unflatten([], [], self.arrays[HEAD:]).counters

    def described(self, places: Sequence[int] | None = None) -> list[Parameter]:
        """The parameters, or those at these places, as they were when the state was saved."""
        records = self.parameters if places is None else [self.parameters[i] for i in places]
        return [
            Parameter((p["name"],), Layout(tuple(p["shape"]), p["layout"]), p["dtype"], p["role"])
            for p in records
        ]

    def rule(self, place: int) -> str:
        """The name of a parameter's rule. Format 1 has the name of its class."""
        rule: str = self.parameters[place]["rule"]
        names = {cls.__name__: name for name, cls in Rule._members.items() if self.version == 1}
        return names.get(rule, rule)

    def state(self, plan: Plan, checked: Sequence[int]) -> OptimizerState:
        """The state, given a plan with an entry for each saved parameter.

        It is a ValueError if one of the `checked` entries is now trained in another way.
        """
        if self.version == 1:
            return self._upgraded(plan, checked)
        state = unflatten(self.run_keys, (p["keys"] for p in self.parameters), self.arrays[HEAD:])
        for place in checked:
            check_entry(plan.entries[place], state.arrays[place], self.parameters[place])
        check_run(plan.recipe, self.run_keys)
        return state

    def _upgraded(self, plan: Plan, checked: Sequence[int]) -> OptimizerState:
        was = self.described()
        for place in checked:
            entry = plan.entries[place]
            then = describe(replace(entry, parameter=was[place])) | {"rule": self.rule(place)}
            check_entry(entry, entry.state, then)
        # The keys begin with the names that the parameters had, and Keras may have renumbered them.
        entries = [
            replace(entry, parameter=replace(entry.parameter, names=parameter.names))
            for entry, parameter in zip(plan.entries, was, strict=True)
        ]
        named = dict(zip(self.keys, self.arrays[HEAD:], strict=False))
        return format1.upgrade(replace(plan, entries=entries), named)


def record(entry: Entry, variable: Variable) -> Record:
    parameter = entry.parameter
    return describe(entry) | {
        "dtype": parameter.dtype,
        "role": parameter.role,
        "layout": parameter.layout.axes,
        "keys": list(entry.state),
        "checksum": checksum(variable),
    }


def checksum(variable: Variable) -> int:
    """A checksum of a weight's values, which identifies it when Keras has renamed its layer."""
    values = np.ascontiguousarray(keras.ops.convert_to_numpy(variable), "float32")
    return zlib.crc32(values.data)
