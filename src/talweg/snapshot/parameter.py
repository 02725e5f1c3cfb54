"""Whether one parameter can go on from its pieces of a snapshot, and the arrays that it gets."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from talweg.engine.state import AVERAGE, OWN_ARRAYS
from talweg.ops import work_dtype
from talweg.snapshot import contents, statistics
from talweg.snapshot.contents import Snapshot
from talweg.snapshot.matching import Piece
from talweg.snapshot.records import Record
from talweg.snapshot.statistics import FACTORS, Source
from talweg.snapshot.variants import CORRECTED_MAXIMUM, RATE_IN_MOMENTUM, family

_CALLED = {"mask": "pruning mask", "carry": "Kahan carry", AVERAGE: "average"}


class ParameterImport:
    """The import of one parameter, the `target`, from pairs of its own and the snapshot's pieces.

    Attributes:
        wrong_shape: Why the snapshot's parameter is not this one, if it is not.
        misfit: Why the target's rule cannot go on from the snapshot's slots, if it cannot.
    """

    def __init__(
        self, snapshot: Snapshot, target: Record, pairs: Sequence[tuple[Piece, Piece]]
    ) -> None:
        self._snapshot, self._target = snapshot, target
        self._read = functools.partial(contents.read, snapshot)
        self._records = [snapshot._contents.records[theirs.record] for _, theirs in pairs]
        rows = list(zip(self._records, pairs, strict=True))
        self._sources = [Source(x, theirs.span(x), ours.span(target)) for x, (ours, theirs) in rows]
        shapes = (_wrong_shape(x, theirs, target, ours) for x, (ours, theirs) in rows)
        self.wrong_shape = next(filter(None, shapes), None)
        self.misfit = self.wrong_shape or next(self._misfits(), None)

    @property
    def count(self) -> int:
        return 0 if self.misfit else self._records[0].count

    @property
    def keys(self) -> list[str]:
        """Those of the target's arrays that come from the snapshot."""
        own = [key for key in OWN_ARRAYS if key in self._target.keys and self._has(key)]
        slots = [key for key in self._target.keys if key not in OWN_ARRAYS]
        return [] if self.wrong_shape else own if self.misfit else slots + own

    def dropped(self) -> list[str]:
        """What the snapshot has beside the rule's slots, and the target has no place for."""
        offered = {key for record in self._records for key in record.by_weight}
        return [_CALLED[key] for key in OWN_ARRAYS if key in offered and key not in self.keys]

    def lacking(self) -> list[str]:
        """What the target has beside its rule's slots, and the snapshot does not."""
        return [
            _CALLED[key] for key in ("mask", AVERAGE) if key in {*self._target.keys} - {*self.keys}
        ]

    @property
    def restarts_average(self) -> bool:
        """Until its first update, a parameter is its own average."""
        return bool(self.misfit and AVERAGE in self.keys and self._records[0].count)

    @property
    def is_refactored(self) -> bool:
        """Whether Adafactor's second moment is factored along other axes than it was."""
        ours = statistics.factored_sizes(self._target)
        changed = any(statistics.factored_sizes(x) != ours for x in self._records)
        return changed and not self.misfit

    def array(self, key: str) -> np.ndarray:
        """One of the `keys`, in the target's own axes, and in C order."""
        x = self._array(key)
        return np.asarray(
            x, work_dtype(self._target.dtype) if x.dtype.kind == "f" else None, order="C"
        )

    def _array(self, key: str) -> np.ndarray:
        target = self._target
        if key in target.by_weight:
            return self._by_weight(key)
        if statistics.are_alike(self._sources, target):
            return self._read(self._records[0], key)
        if statistics.is_factored(target):
            return statistics.factor(target, key, self._by_weight("v"))
        slot = target.slot_of(key)
        stacks = {target.key_of(slot, i): blocks for i, blocks in enumerate(self._blocks or ())}
        return statistics.gather(stacks[key], slot, self._read)

    def _by_weight(self, key: str) -> np.ndarray:
        parts = [self._part(key, record, span) for record, span, _ in self._sources]
        return self._target.from_canonical(np.concatenate(parts) if parts[1:] else parts[0])

    def _part(self, key: str, record: Record, span: range) -> np.ndarray:
        if key not in record.by_weight:
            return statistics.second_moment(record, self._read)[span.start : span.stop]
        x = contents.read_span(self._snapshot, record, key, span)
        if key == "m" and (factor := self._momentum_factor(record)) != 1:
            x *= factor
        return x

    def _has(self, key: str) -> bool:
        """A carry is what one type of weight has lost, so it means nothing beside another."""
        is_meant = key != "carry" or all(x.dtype == self._target.dtype for x in self._records)
        return is_meant and all(key in record.by_weight for record in self._records)

    @functools.cached_property
    def _blocks(self) -> list[list[statistics.Block]] | None:
        return statistics.find_blocks(self._sources, self._target)

    def _variants(self, record: Record) -> tuple[str, str]:
        """The snapshot's and the target's. Where a state does not show it, see `import_state`."""
        theirs, has_recipe = record.variant or "", self._snapshot._contents.recipe is not None
        ours = self._target.variant
        return theirs, (theirs if has_recipe else "") if ours is None else ours

    def _momentum_factor(self, record: Record) -> float | None:
        """What makes the next step the same with a momentum of the other variant, if anything."""
        theirs, ours = (x == RATE_IN_MOMENTUM for x in self._variants(record))
        if theirs == ours or not record.count:
            return 1.0
        return self._target.rate if ours else 1 / record.rate if record.rate else None

    def _misfits(self) -> Iterator[str]:
        target, first = self._target, self._records[0]
        for record in self._records:
            if "" not in (record.rule, target.rule) and family(record.rule) != family(target.rule):
                yield f"its rule was {record.rule} and is now {target.rule}"
            if (theirs := _slots(record)) != (ours := _slots(target)):
                yield f"it had the slots {sorted(theirs)}, and now has {sorted(ours)}"
            if record.count != first.count:
                yield f"the counts of {first.name} and {record.name} differ"
            if self._variants(record).count(CORRECTED_MAXIMUM) == 1:
                yield f"only one of the two has {CORRECTED_MAXIMUM}, which is optax's AMSGrad"
            if "m" in ours and self._momentum_factor(record) is None:
                yield "only one of the two has rate_in_momentum, and the rate is 0 or unknown"
        if not (
            not target.statistics
            or statistics.are_alike(self._sources, target)
            or statistics.is_factored(target)
            or self._blocks
        ):
            yield (
                f"its statistics are for the blocks {_stacks(first)}, and it now has "
                f"{_stacks(target)}; block_size, split and layouts decide those"
            )


def _slots(record: Record) -> set[str]:
    return record.slots - {*FACTORS} | {"v"} if statistics.is_factored(record) else record.slots


def _stacks(record: Record) -> str:
    shapes = record.view.stacks if record.view else [record.layout.shape]
    return " and ".join("×".join(map(str, shape)) for shape in shapes)


def _wrong_shape(source: Record, theirs: Piece, target: Record, ours: Piece) -> str | None:
    """Attention's heads may have an axis in only one of them, so the outputs and inputs count."""
    a, b = theirs.dims(source), ours.dims(target)
    if all(sorted(x)[1] == 1 for x in (a, b)):  # either has a single row, column or batch
        a, b = (max(a), 1, 1), (max(b), 1, 1)
    if a == b and (source.window == target.window or not (source.window and target.window)):
        return None
    return (
        f"it has shape {target.layout.shape} with the axes {target.layout.axes!r}, and the "
        f"snapshot's {source.name} {source.layout.shape} with {source.layout.axes!r}"
    )
