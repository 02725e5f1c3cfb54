"""The optimiser's entry in a .keras or .weights.h5 file, and whether it fits a model.

Keras numbers its layers as they are made, so names change from process to process. Arrays are
therefore stored by position, as Keras stores them, beside a manifest that says what they are.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from talweg.engine.functional import blank_state
from talweg.engine.parameters import Parameter
from talweg.engine.plan import Entry, Plan
from talweg.engine.state import FORMAT_VERSION
from talweg.engine.validation import check_state, check_version
from talweg.layout import Layout

HEAD = 2
"""The arrays that an optimiser has before it is built: its iterations and its learning rate."""

_MANIFEST = "talweg"


@dataclass(frozen=True)
class Saved:
    """An optimiser's `arrays`: the head, one for each of the `keys` of its state, then Keras' own.

    `options` are the arguments that decide which arrays Keras adds. `first_rate` is what the
    learning rate began as.
    """

    arrays: Sequence[np.ndarray]
    keys: Sequence[str]
    parameters: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]
    first_rate: float

    @classmethod
    def of(
        cls,
        arrays: Sequence[np.ndarray],
        plan: Plan | None,
        options: Mapping[str, Any],
        rate: float,
    ) -> Self:
        if plan is None:
            return cls(arrays, [], [], options, rate)
        keys = list(blank_state(plan, "float32").named())
        return cls(arrays, keys, [_record(entry) for entry in plan.entries], options, rate)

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
        return cls(
            arrays, manifest["keys"], manifest["parameters"], manifest["options"], first_rate
        )

    def write(self, store: Any) -> None:
        manifest = {**vars(self), "arrays": len(self.arrays), "version": FORMAT_VERSION}
        store[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        for index, array in enumerate(self.arrays):
            # Counts are int32 in the file, whatever the backend keeps them in.
            store[str(index)] = array.astype("int32") if array.dtype == "int64" else array

    def with_head(self, head: Sequence[np.ndarray]) -> Self:
        return replace(self, arrays=[*head, *self.arrays[HEAD:]])

    def state(self) -> dict[str, np.ndarray]:
        """The arrays under the names of `RunState.named`."""
        return dict(zip(self.keys, self.arrays[HEAD:], strict=False))

    def described(self) -> list[Parameter]:
        """The parameters as they were when the state was saved."""
        return [
            Parameter((p["name"],), Layout(tuple(p["shape"]), p["layout"]), p["dtype"], p["role"])
            for p in self.parameters
        ]

    def check(self, plan: Plan, options: Mapping[str, Any]) -> None:
        """Raise unless the same parameters are trained in the same way."""
        for key, value in options.items():
            if self.options[key] != value:
                raise _misfit(f"{key} is {value} here, and {self.options[key]} in the file")
        for entry, saved in zip_longest(plan.entries, self.parameters):
            _compare(entry, saved)
        names = {p["name"]: e.name for p, e in zip(self.parameters, plan.entries, strict=True)}
        check_state(plan, {_renamed(key, names): x for key, x in self.state().items()})


def _record(entry: Entry) -> dict[str, Any]:
    parameter = entry.parameter
    return {
        "name": entry.name,
        "shape": list(parameter.shape),
        "dtype": parameter.dtype,
        "role": parameter.role,
        "layout": parameter.layout.axes,
        "rule": type(entry.rule).__name__,
    }


def _compare(entry: Entry | None, saved: Mapping[str, Any]) -> None:
    if entry is None:
        raise _misfit(f"the file has state for {saved['name']}, which is not trained here")
    if saved is None:
        raise _misfit(f"the file has no state for {entry.name}")
    own = _record(entry)
    for key in ("shape", "rule", "layout") if entry.view else ("shape", "rule"):
        if own[key] != saved[key]:
            raise _misfit(f"{entry.name} has {key} {own[key]} here, and {saved[key]} in the file")


def _renamed(key: str, names: Mapping[str, str]) -> str:
    """A key begins with its parameter's name, which may itself have spaces in it."""
    name = key
    while name := name.rpartition(" ")[0]:
        if name in names:
            return names[name] + key.removeprefix(name)
    return key


def _misfit(difference: str) -> ValueError:
    return ValueError(f"the saved state does not fit this optimiser: {difference}")
