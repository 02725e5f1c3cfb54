"""The snapshot itself: what it holds, and how that is saved and loaded."""

import json
import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from talweg._config import suggest
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints
from talweg.recipe import Recipe
from talweg.recipe.recipe import FORMAT_VERSION as RECIPE_VERSION
from talweg.snapshot import axes
from talweg.snapshot.records import Record
from talweg.snapshot.tensors import TensorFile, Truncated

FORMAT_VERSION = 1
_FORMAT = "talweg.snapshot"


@dataclass(frozen=True)
class Contents:
    """All that a snapshot holds beside its arrays.

    Attributes:
        framework: The one that it was exported from: "torch", "jax" or "keras".
        recipe: As a recipe file has it, if it is known.
        run: The slots of the whole run.
    """

    framework: str
    recipe: Mapping[str, Any] | None
    counters: Counters
    run: Mapping[str, float]
    records: Sequence[Record]

    def to_json(self) -> str:
        records = [record.to_dict() for record in self.records]
        return json.dumps(vars(self) | {"counters": self.counters._asdict(), "records": records})

    @classmethod
    def from_json(cls, text: str) -> Self:
        table = json.loads(text)
        records = list(map(Record.from_dict, table["records"]))
        return cls(**table | {"counters": Counters(**table["counters"]), "records": records})


class Snapshot:
    """An optimiser's state by parameter name, in a form that any framework can go on from.

    A driver's `export_state` makes one, and `import_state` puts it into another optimiser. It has
    each parameter's slots, count, mask and average, and the run's step and recipe. It does not
    have the weights. Its arrays wait in a file and are read one at a time, so it takes little
    memory, and later steps of the optimiser do not change it.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = tw.torch.Optimizer(model, tw.AdamW())
        >>> tw.torch.export_state(optimizer).save("run.safetensors")
        >>> snapshot = tw.Snapshot.load("run.safetensors")
        >>> snapshot.step, snapshot.counts
        (0, {'weight': 0, 'bias': 0})
        >>> snapshot.arrays("weight")["m"].shape
        (2, 3)
    """

    _contents: Contents
    _tensors: TensorFile

    def __init__(self) -> None:
        raise TypeError("a Snapshot comes from a driver's export_state, or from Snapshot.load")

    @property
    def step(self) -> int:
        """How many steps the run has applied."""
        return self._contents.counters.step

    @property
    def counts(self) -> dict[str, int]:
        """How many updates each parameter has had, by its name."""
        return {record.name: record.count for record in self._contents.records}

    @property
    def recipe(self) -> Recipe | None:
        """The run's recipe. It is None for a framework's own optimiser, or if none was given."""
        return None if self._contents.recipe is None else Recipe.from_dict(self._contents.recipe)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """Read one parameter's arrays, by key.

        Those that have a value for each weight are in canonical axes: batch, outputs, inputs and
        then space, as in torch. Narrow slots come as float32.

        Args:
            name: The parameter's name in the optimiser that the snapshot was taken from.
        """
        records = {record.name: record for record in self._contents.records}
        if name not in records:
            raise KeyError(f"the snapshot has no {name!r}; {suggest(name, list(records)[:50])}")
        return {key: read(self, records[name], key) for key in records[name].keys}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It is replaced in one move, so it is never half written.

        Args:
            path: Where to write it.
        """
        text = self._contents.to_json()
        metadata = {"format": _FORMAT, "version": str(FORMAT_VERSION), "contents": text}
        self._tensors.save(Path(path), metadata | {"contents_crc32": _checksum(text)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Snapshot":
        """Open a file that `save` wrote. This reads only its header, and never runs code.

        A file that is truncated, damaged or of another kind is a ValueError that says so.

        Args:
            path: The file to open.
        """
        try:
            tensors, metadata = TensorFile.open(Path(path))
            _check_format(metadata)
            return _snapshot(_checked(tensors, metadata), tensors)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Snapshot cannot be pickled; use its save method, and Snapshot.load")

    def __repr__(self) -> str:
        contents = self._contents
        rules = ", ".join(sorted({record.rule for record in contents.records} - {""}))
        return (
            f"<Snapshot of {len(contents.records)} parameters at step {self.step}, from "
            f"{contents.framework}{rules and ': ' + rules}>"
        )


def capture(contents: Contents, hints: Hints, array: Callable[[int, str], np.ndarray]) -> Snapshot:
    """Make a snapshot from `array(index of a record, key)`, which gives its own axes."""
    records = [axes.with_evidence(x, contents.framework, hints) for x in contents.records]
    contents, tensors = replace(contents, records=records), TensorFile.temporary()
    for index, record in enumerate(contents.records):
        for key in record.keys:
            x = array(index, key)
            tensors.append(
                _name(record, key), record.to_canonical(x) if key in record.by_weight else x
            )
            del x
    return _snapshot(contents, tensors)


def read(snapshot: Snapshot, record: Record, key: str) -> np.ndarray:
    name = _name(record, key)
    return snapshot._tensors.read(name).reshape(snapshot._tensors.index[name].shape)


def read_span(snapshot: Snapshot, record: Record, key: str, span: range) -> np.ndarray:
    """Some of an array's elements, flat and in canonical order."""
    return snapshot._tensors.read(_name(record, key), span.start, span.stop)


def recipe_table(recipe: Recipe | None) -> dict[str, Any] | None:
    """A recipe as a recipe file has it."""
    return None if recipe is None else {"version": RECIPE_VERSION, **recipe.to_dict()}


def plain_counters(counters: Counters) -> Counters:
    """As Python numbers."""
    return Counters(*(type(first)(x) for first, x in zip(Counters(), counters, strict=True)))


def _snapshot(contents: Contents, tensors: TensorFile) -> Snapshot:
    snapshot = object.__new__(Snapshot)
    snapshot._contents, snapshot._tensors = contents, tensors
    return snapshot


def _name(record: Record, key: str) -> str:
    return f"{record.name}:{key}"


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _check_format(metadata: Any) -> None:
    if not isinstance(metadata, dict) or metadata.get("format") != _FORMAT:
        raise ValueError(
            "it is a safetensors file, but not a snapshot; it may be a model's weights"
        )
    if (version := metadata.get("version")) != str(FORMAT_VERSION):
        raise ValueError(
            f"the snapshot has format version {version}, and this talweg reads up to version "
            f"{FORMAT_VERSION}: upgrade talweg"
        )


def _checked(tensors: TensorFile, metadata: Mapping[str, str]) -> Contents:
    """The contents, if the header describes them and their arrays in full."""
    try:
        tensors.find_arrays()
        contents = Contents.from_json(metadata["contents"])
        sizes = {
            _name(record, key): math.prod(record.statistics.get(key, record.layout.shape))
            for record in contents.records
            for key in record.keys
        }
        is_whole = metadata["contents_crc32"] == _checksum(metadata["contents"])
        if is_whole and sizes == {name: math.prod(x.shape) for name, x in tensors.index.items()}:
            return contents
    except Truncated:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ValueError("it is damaged: its header is not as it was written")
